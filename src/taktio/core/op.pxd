from taktio.core.fiber cimport lookup
from taktio.core.host cimport current_host


cdef class Op:
    cdef _unhandled(self)

cdef class Primitive(Op):
    cdef _unhandled(self)

cdef object _HANDLERS
