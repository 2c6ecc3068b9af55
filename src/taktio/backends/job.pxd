cimport cython

from taktio.core.backend cimport Completion
from taktio.core.inline cimport compiled, put
from taktio.core.token cimport Token
from taktio.ops.primitives cimport Accept, Close, Fsync, Nop, Offload, Open, Read, Ready, Recv, Send, Write


cdef Py_ssize_t _STREAM_CHUNK_BYTES

@cython.final
@cython.no_gc
cdef class Job(Completion):
    cdef public object op, stopping, stop, sock, identity, followers, data, in_use
    cdef public bint started, finished, streamed, filelike, pipe, writes, polling
    cdef public int fd
    cdef public Py_ssize_t lane, size, moved
    cdef public long long offset

    cdef describe(self, Token token)
    @cython.locals(recv=Recv, send=Send, read=Read)
    cdef _aim(self, op)
    cdef _on_descriptor(self, int fd, offset, bint writes)
    cdef _on_stream(self, target, bint writes)
    cpdef bint orphaned(self) except -1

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
