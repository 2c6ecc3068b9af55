cimport cython

from taktio.backends.job cimport Job, Lanes


cdef long _IN, _OUT, _EDGE

@cython.final
cdef class RingWatcher:
    cdef object epoll
    cdef list started, _reported
    cdef Lanes _lanes
    cdef dict _sockets

    cdef wait(self, timeout)
    @cython.locals(job=Job, head=Job)
    cdef update(self)
    @cython.locals(events=long, other=Job, known=tuple)
    cdef _add(self, Job job, bint afresh)

cdef bint _is_waiting(Job job) noexcept
