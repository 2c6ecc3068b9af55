cimport cython

from taktio.core.fiber cimport Ended, resume, running
from taktio.core.inline cimport put, unshared
from taktio.core.op cimport Host
from taktio.core.token cimport Token


@cython.trashcan(True)
cdef class Handle:
    cdef readonly Handle parent
    cdef object _observer, _value, _error, _joiners
    cdef readonly Py_ssize_t _children, _index
    cdef bint _done
    cdef object __weakref__

    cdef Py_ssize_t _count_child(self)
    cpdef _move_to(self, Handle parent)
    cpdef finish(self, value, error)

cdef class Scheduler
cdef class Task

cdef class TaskToken(Token):
    cdef Scheduler scheduler
    cdef readonly Task task

    cpdef _wake(self)
    cpdef _postpone(self)

cdef class Task(Handle):
    cdef readonly object coroutine, context
    cdef TaskToken token
    cdef bint started
    cdef int requests, owed, interrupting

    cdef inline _interrupt(self, TaskToken token)

cdef class Scheduler(Host):
    cdef readonly list ready
    cdef readonly Task current
    cdef Token spare
    cdef readonly Py_ssize_t tasks
    cdef public Py_ssize_t streak

    cpdef bint must_yield(self) except -1
    cpdef begin(self, Token token)
    cpdef Token token(self, op)
    @cython.locals(token=Token, index=Py_ssize_t)
    cpdef run_ready(self)
    cdef suspend(self, op)
    @cython.locals(token=TaskToken)
    cdef inline TaskToken _token_for(self, Task task, op)
    cdef inline int _requeue(self, Task task) except -1
    cdef inline int _step(self, Task task, error) except -1
    cdef int _stopped(self, Task task, yielded) except -1
    cdef _take_turn(self, Task task, cancellation)
    cdef inline _finish(self, Task task, value, error)

cdef object _TURN
