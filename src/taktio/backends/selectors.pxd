from taktio.backends.job cimport Job
from taktio.backends.system cimport SystemBackend
from taktio.ops.primitives cimport Nop, Ready


cdef class SelectorBackend(SystemBackend):
    cdef bint _has_stale_entries
    cdef object _selector, _outer
    cdef dict _watchers

    cpdef bint backlog(self) except -1
    cpdef start(self, Job job)
    cpdef abort(self, Job job)
    cpdef wait(self, timeout)
    cpdef watch(self, Job job)
    cdef inline _register(self, Job job)
    cdef inline _unwatch(self, Job job)
