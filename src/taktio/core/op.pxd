from taktio.core.fiber cimport lookup, running
from taktio.core.host cimport current_host


cdef class Op:
    cdef _offer_to(self, handlers)
    cdef _unhandled(self)

cdef class Primitive(Op):
    cdef _unhandled(self)

cdef object _HANDLERS
