cimport cython

from taktio.core.scheduler cimport TaskToken
from taktio.durable.run.replay cimport Replay


@cython.final
cdef class Machine:
    cdef readonly Replay replay
    cdef readonly object spending
    cdef readonly dict doubts
    cdef public dict queued
    cdef public object halt, on_adoption
    cdef object _host, _outcomes
    cdef tuple _salt
    cdef dict _spares, _caught

    @cython.locals(replay=Replay)
    cpdef advance(self)
    cpdef key(self, entry)
    cpdef admit(self, entry)
    cpdef conclude(self, entry, outcome, value=*, error=*)
    cdef _accept(self, TaskToken token)

cpdef tuple encode_outcome(encode, number, label, value, error)
