cimport cython

from taktio.core.backend cimport Backend, Completion
from taktio.core.scheduler cimport Scheduler
from taktio.core.timers cimport Now, Sleep, Timers
from taktio.core.token cimport Token


cdef Py_ssize_t _NOWHERE, _TIMED

cdef class Loop(Scheduler):
    cdef readonly Backend backend
    cdef readonly object failed
    cdef list _in_flight
    cdef set _withdrawn
    cdef Timers _timers

    @cython.locals(sleep=Sleep)
    cpdef begin(self, Token token)
    cpdef withdraw(self, Token token)
    cpdef bint stalled(self)
    cpdef patience(self)
    cpdef tick(self, timeout)
    cdef _shorten(self, timeout)
    cdef _set_timer(self, Token token, double seconds)
    cdef _expire(self, double now)
    cdef _submit(self, Token token)
    cdef _reap(self, timeout)
    cdef _complete(self, Completion completion)
    @cython.locals(last=Token)
    cdef bint _retire(self, Token token) except -1
    @cython.locals(token=Token)
    cdef _fail(self, breach, cause)
