cimport cython

from taktio.core.fiber cimport wake
from taktio.core.inline cimport compiled, lookup
from taktio.core.op cimport Host, note_hosted_wait
from taktio.core.loop cimport Proactor
from taktio.core.token cimport Token
from taktio.hosts.hosted cimport HostedTask


cdef class AsyncioHost

cdef class FutureToken(Token):
    cdef public bint _asyncio_future_blocking
    cdef readonly AsyncioHost _host
    cdef object _callback, _context
    cdef int _cancels

    cdef inline void _attach(self, AsyncioHost host) noexcept
    cpdef add_done_callback(self, callback, context)
    cpdef _wake(self)
    cpdef _resume(self)
    cpdef _postpone(self)

cdef class AsyncioTask(HostedTask):
    cdef object _task

    cpdef start(self, event_loop)

cdef class AsyncioHost(Host):
    cdef readonly object event_loop
    cdef readonly Proactor loop
    cdef bint ticking, _due
    cdef public object choice
    cdef object _done, _timer, _context, _thread
    cdef double _timer_at
    cdef int _fd

    cpdef Token token(self, op)
    @cython.locals(token=FutureToken)
    cdef suspend(self, op)
    cdef bint _is_chosen(self) except -1
    cpdef request_tick(self)
    cpdef bint attached(self)
    cdef inline _tick(self)
    cdef inline _plan(self, patience)

cdef object CHOSEN, thread

@cython.locals(host=AsyncioHost)
cpdef find_host()
