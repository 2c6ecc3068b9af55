cimport cython

from taktio.core.fiber cimport running


@cython.trashcan(True)
cdef class Handle:
    cdef readonly Handle parent
    cdef object _observer, _value, _error, _joiners
    cdef readonly Py_ssize_t _children, _index
    cdef bint _done
    cdef object __weakref__

    cdef Py_ssize_t _count_child(self)
    cpdef _move_to(self, Handle parent)
    cpdef finish(self, value, error)
