cimport cython

from taktio.core.op cimport Host, Primitive, current_host
from taktio.core.scheduler cimport Scheduler
from taktio.core.token cimport Token


cpdef double duration(seconds, name) except -1

@cython.no_gc
cdef class Sleep(Primitive):
    cdef readonly double seconds

@cython.no_gc
cdef class Now(Primitive):
    cdef readonly bint monotonic

@cython.final
cdef class Timers:
    cdef list heap
    cdef Py_ssize_t live, serial

    cdef add(self, double deadline, Token token)
    cdef dropped(self)
    @cython.locals(token=Token)
    cdef double earliest(self) except? -1
    cdef Token pop_due(self, double now)

cdef class Alarm(Token):
    cdef Scheduler _loop
    cdef object _callback

    cpdef _wake(self)
    cpdef _resume(self)

cdef class timeout:
    cdef Sleep _sleep
    cdef object _scope, _timer, _failure
