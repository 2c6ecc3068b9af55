cimport cython

from taktio.backends.job cimport Job
from taktio.core.inline cimport put


@cython.final
cdef class Lanes:
    cdef list _heads
    cdef Py_ssize_t busy
    cdef bint _traffic
    cdef double _sweep_at, _sweep_seconds

    cdef Job head(self, Py_ssize_t lane)
    @cython.locals(head=Job)
    cdef bint join(self, Job job) except -1
    @cython.locals(head=Job, successor=Job)
    cdef Job leave(self, Job job)
    cdef list heads(self)
    cdef list clear(self, Py_ssize_t lane)
    cdef double until_sweep(self) except -1
    cdef list sweep(self)
