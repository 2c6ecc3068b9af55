cimport cython

from taktio.core.backend cimport Completion
from taktio.core.inline cimport compiled, fileno, put
from taktio.core.token cimport Token
from taktio.ops.leftovers cimport identify, identify_socket
from taktio.ops.primitives cimport Accept, Close, Fsync, Nop, Offload, Open, Read, Ready, Recv, Send, Write


cdef Py_ssize_t _STREAM_CHUNK_BYTES

@cython.final
@cython.no_gc
cdef class Job(Completion):
    cdef public object op, stopping, stop, sock, identity, followers, in_use
    cdef public bytes data
    cdef public bint started, finished, streamed, filelike, pipe, writes, polling
    cdef public int fd
    cdef public Py_ssize_t lane, size, moved
    cdef public long long offset

    cdef int describe(self, Token token) except -1
    @cython.locals(read=Read)
    cdef _aim(self, op)
    cdef _on_descriptor(self, int fd, offset, bint writes)
    cdef inline int _on_socket(self, sock, bint writes) except -1
    cdef _on_stream(self, int fd, bint writes)
    cdef inline void _take_lane(self, bint writes) noexcept
    cpdef bint orphaned(self) except -1

@cython.final
cdef class Lanes:
    cdef list _heads
    cdef Py_ssize_t busy
    cdef bint _traffic
    cdef double _sweep_at, _sweep_seconds

    cdef inline Job head(self, Py_ssize_t lane)
    @cython.locals(ours=Job, other=Job)
    cdef bint has_strangers(self, Job job) except -1
    @cython.locals(head=Job)
    cdef bint join(self, Job job) except -1
    @cython.locals(head=Job, successor=Job)
    cdef Job leave(self, Job job)
    cdef list heads(self)
    cdef list clear(self, Py_ssize_t lane)
    cdef double until_sweep(self) except -1
    cdef list sweep(self)
