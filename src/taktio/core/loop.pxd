cimport cython

from taktio.core.backend cimport Backend, Completion
from taktio.core.inline cimport put
from taktio.core.scheduler cimport Scheduler, TaskToken
from taktio.core.timers cimport Now, Sleep, Timers
from taktio.core.token cimport Token


cdef Py_ssize_t _NOWHERE, _TIMED

@cython.final
cdef class Table:
    cdef list slots
    cdef Py_ssize_t cursor, live, mask

    @cython.locals(slot=Py_ssize_t)
    cdef inline Py_ssize_t add(self, item) except -1
    cdef void _grow(self) except *
    cdef inline void remove(self, Py_ssize_t slot) noexcept
    cdef list items(self)

cdef class Proactor(Scheduler):
    cdef readonly Backend backend
    cdef readonly object failed
    cdef Table _in_flight
    cdef Timers _timers

    cpdef begin(self, Token token)
    cdef _begin_unsubmitted(self, Token token)
    cpdef withdraw(self, Token token)
    cpdef bint stalled(self)
    cpdef patience(self)
    cpdef tick(self, timeout)
    cdef collect(self, timeout)
    cdef inline _shorten(self, timeout)
    cdef inline _set_timer(self, Token token, double seconds)
    cdef inline _expire(self, double now)
    cdef inline int _submit(self, Token token) except -1
    @cython.locals(completion=Completion)
    cdef inline _reap(self, timeout)
    @cython.locals(withdrawn=bint)
    cdef inline int _complete(self, Completion completion) except -1
    cdef inline int _succeed(self, Token token, value) except -1
    cdef inline void _retire(self, Token token) noexcept
    @cython.locals(token=Token)
    cdef inline _fail(self, breach, cause)
