cimport cython

from taktio.backends.calls cimport call_now, call_on_thread
from taktio.backends.job cimport Job, Lanes
from taktio.core.backend cimport Backend, Completion
from taktio.core.inline cimport getenv
from taktio.core.loop cimport Proactor
from taktio.core.token cimport Token
from taktio.ops.primitives cimport Accept, Close, Offload, Ready


cdef dict _leftovers
cdef list _put_backs, _NOTHING
cdef Py_ssize_t _MOST_BYTES

cdef class SystemBackend(Backend):
    cdef readonly object wakeups
    cdef public str reason
    cdef readonly Py_ssize_t operations, kernel_entries, on_threads
    cdef readonly bint closed
    cdef bint _inherited
    cdef list _waiting, _closing, _done
    cdef Lanes _lanes
    cdef Proactor _loop
    cdef dict _on_files, _closing_later, _overdue
    cdef object _leftovers_seen
    cdef object __weakref__

    cpdef start(self, Job job)
    cpdef watch(self, Job job)
    cpdef abort(self, Job job)
    cpdef wait(self, timeout)
    cpdef bint backlog(self) except -1
    @cython.locals(job=Job)
    cpdef submit(self, Token token)
    @cython.locals(job=Job)
    cpdef cancel(self, Token token)
    cpdef poll(self, timeout)
    cdef _poll_for(self, loop, timeout)
    cpdef patience(self)
    cpdef finish(self, Job job, value, error)
    cpdef returned(self, Job job, value, error)
    cdef int wrote(self, Job job, Py_ssize_t count) except -1
    @cython.locals(completion=Completion)
    cdef progress(self, Job job, value)
    cpdef again(self, Job job)
    cpdef perform(self, Job job)
    cpdef resume(self, Job job)
    cpdef Py_ssize_t allowance(self, Job job) except -1
    cdef inline _attempt(self, Job job, bint ready)
    @cython.locals(job=Job, writes=bint)
    cdef _start_waiting(self)
    cdef inline int _start(self, Job job) except -1
    cdef inline bint _read_without_system(self, Job job) except -1
    cdef inline _stop(self, Job job, reason)
    @cython.locals(lane=Py_ssize_t)
    cdef _evict_orphans(self, Py_ssize_t fd)
