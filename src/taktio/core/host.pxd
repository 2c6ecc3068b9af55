from taktio.core.fiber cimport Runner, running
from taktio.core.token cimport Token


cdef class Host(Runner):
    cpdef Token token(self, op)
    cdef suspend(self, op)
    cpdef nudge(self)

cdef list _finders

cpdef Host current_host()
