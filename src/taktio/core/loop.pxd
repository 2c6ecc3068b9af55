cimport cython

from taktio.core.backend cimport Backend, Completion
from taktio.core.scheduler cimport Scheduler, TaskToken
from taktio.core.table cimport Table
from taktio.core.timers cimport Now, Sleep, Timers
from taktio.core.token cimport Token


cdef Py_ssize_t _NOWHERE, _TIMED

cdef class Loop(Scheduler):
    cdef readonly Backend backend
    cdef readonly object failed
    cdef Table _in_flight
    cdef set _withdrawn
    cdef Timers _timers

    @cython.locals(sleep=Sleep)
    cpdef begin(self, Token token)
    cpdef withdraw(self, Token token)
    cpdef bint stalled(self)
    cpdef patience(self)
    cpdef tick(self, timeout)
    cdef inline _shorten(self, timeout)
    cdef inline _set_timer(self, Token token, double seconds)
    cdef inline _expire(self, double now)
    cdef inline _submit(self, Token token)
    cdef inline _reap(self, timeout)
    cdef inline _complete(self, Completion completion)
    cdef int _succeed(self, Token token, value) except -1
    cdef inline bint _retire(self, Token token) except -1
    @cython.locals(token=Token)
    cdef inline _fail(self, breach, cause)
