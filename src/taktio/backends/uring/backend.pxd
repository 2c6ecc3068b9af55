cimport cython

from taktio.backends.job cimport Job
from taktio.backends.system cimport SystemBackend
from taktio.backends.uring.ring cimport Requester, Ring, Tag
from taktio.backends.uring.watcher cimport RingWatcher
from taktio.core.backend cimport Completion
from taktio.core.loop cimport Table
from taktio.core.token cimport Token
from taktio.ops.primitives cimport Accept, Nop, Read, Recv


cdef Tag _IGNORED, _WAKEUP, _SLOT_BITS, _SLOT_MASK, _SERIAL_MASK, _JOB, _SHORTCUT
cdef Py_ssize_t _SHORTCUT_BYTES

cdef class UringBackend(SystemBackend):
    cdef readonly Ring ring
    cdef Table _table
    cdef Tag _serial
    cdef bint _polling_wakeups
    cdef public bint movable
    cdef object _kind, _pool
    cdef RingWatcher _watcher
    cdef Py_ssize_t _reads
    cdef set _seekable

    cpdef bint backlog(self) except -1
    cpdef submit(self, Token token)
    cdef bint _read_cached(self, Token token, Read read) except -1
    cpdef cancel(self, Token token)
    cpdef start(self, Job job)
    cpdef watch(self, Job job)
    cdef inline int _give_to_ring(self, Job job) except -1
    cpdef patience(self)
    cpdef abort(self, Job job)
    @cython.locals(token=Token, ring=Ring, watcher=RingWatcher, idle=bint)
    cpdef wait(self, timeout)
    cdef _wait_in_epoll(self, RingWatcher watcher, timeout)
    @cython.locals(slot=Tag)
    cdef inline Tag enlist(self, occupant) except 0
    cdef inline Tag _occupy(self, Token token, occupant, Tag kind) except 0
    @cython.locals(ring=Ring, many=bint)
    cdef inline int _queue(self, Job job, Tag tag) except -1
    cdef inline int _complete(self, Job job, int result) except -1
    cdef int _complete_read(self, Token token, Read read, int result) except -1
    cdef inline int _hand_over(self, Token token, value, int result) except -1
    cdef inline int _deliver(self, Job job, value) except -1
    cdef _fail(self, Job job, int code)
