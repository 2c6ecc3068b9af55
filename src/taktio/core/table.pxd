cimport cython


@cython.final
cdef class Table:
    cdef list slots
    cdef Py_ssize_t cursor, live, mask

    @cython.locals(slot=Py_ssize_t)
    cdef Py_ssize_t add(self, item) except -1
    cdef _grow(self)
    cdef void remove(self, Py_ssize_t slot) noexcept
    cdef list items(self)
