cimport cython

from taktio.core.inline cimport put


@cython.final
cdef class Table:
    cdef list slots
    cdef Py_ssize_t cursor, live, mask

    @cython.locals(slot=Py_ssize_t)
    cdef Py_ssize_t add(self, item) except -1
    cdef void _grow(self) except *
    cdef void remove(self, Py_ssize_t slot) noexcept
    cdef list items(self)
