cimport cython

from taktio.core.fiber cimport Returned, resume
from taktio.core.handle cimport Handle, as_coroutine
from taktio.core.host cimport Host
from taktio.core.token cimport Token


cdef class Scheduler
cdef class Task

@cython.final
cdef class TaskToken(Token):
    cdef Scheduler scheduler
    cdef readonly Task task

    cpdef _wake(self)
    cpdef _resume(self)
    cpdef _postpone(self)
    cdef _attach(self, Scheduler scheduler, Task task)

@cython.final
cdef class Task(Handle):
    cdef readonly object coroutine, context
    cdef TaskToken token
    cdef bint started
    cdef int requests, owed, interrupting

    cdef _interrupt(self, TaskToken token)

cdef class Scheduler(Host):
    cdef readonly list ready
    cdef readonly Task current
    cdef readonly Py_ssize_t tasks

    cpdef begin(self, Token token)
    cpdef Token token(self, op)
    @cython.locals(token=Token, done=Py_ssize_t)
    cpdef run_ready(self)
    @cython.locals(token=TaskToken)
    cdef TaskToken _token_for(self, Task task, op)
    cdef _requeue(self, Task task)
    @cython.locals(token=TaskToken, returned=Returned)
    cdef _step(self, Task task)
    cdef _finish(self, Task task, value, error)

cdef _reason_not_to_start(Task task)
cdef object _TURN
