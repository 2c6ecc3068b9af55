from taktio.backends.job cimport Job
from taktio.backends.system cimport SystemBackend
from taktio.ops.primitives cimport Accept, Fsync, Nop, Open, Read, Ready, Recv, Send


cdef class SelectorBackend(SystemBackend):
    cdef readonly Py_ssize_t kernel_entries
    cdef bint _haunted
    cdef object _selector, _facade
    cdef dict _watchers

    cpdef bint backlog(self) except -1
    cpdef start(self, Job job)
    cpdef abort(self, Job job)
    cpdef wait(self, timeout)
    cpdef transfer(self, Job job, Py_ssize_t most)
    cdef inline _attempt(self, Job job)
    cdef inline _retry(self, Job job)
    cdef inline _watch_or_finish(self, Job job)
    cdef inline _watch(self, Job job)
    cdef inline _unwatch(self, Job job)
