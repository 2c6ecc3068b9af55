from taktio.core.fiber cimport Runner, lookup, running
from taktio.core.token cimport Token


cdef class Host(Runner):
    cpdef Token token(self, op)
    cdef suspend(self, op)
    cpdef request_tick(self)

cdef list _FINDERS

cpdef Host current_host()

cdef class Op:
    cdef _offer_to(self, handlers)
    cdef _unhandled(self)

cdef class Primitive(Op):
    cdef _unhandled(self)

cdef object _HANDLERS
