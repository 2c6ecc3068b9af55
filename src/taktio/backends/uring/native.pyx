"""A ring on the kernel's ABI. `ring.py` documents the methods.

Kernel quirks that shape it:

- Under DEFER_TASKRUN, finished I/O waits until we enter, and is posted about 20 at a time. The
  SQ_TASKRUN flag says that more is waiting, so `advance` enters again while it is up.
- Another CPU can raise that flag after its work has run, and entering with no work leaves it up. So
  `advance` lowers it before entering, as the kernel would. The kernel raises it again if work is left.
- Completions that overflow the queue are kept (NODROP), and flushed by entering.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EBUSY, EINTR, EINVAL, ETIME, errno
from libc.stdint cimport int32_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset
from posix cimport unistd
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap,
)

from taktio.backends.uring cimport abi
from taktio.backends.uring.ring cimport Ring, Tag

import os

from taktio.backends.uring.ring import TOO_OLD
from taktio.core.backend import BackendError

cdef extern from "<poll.h>":
    enum: POLLIN, POLLOUT

cdef extern from "<sys/socket.h>":
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, SOCK_CLOEXEC

cdef enum:
    SUBMISSIONS = 512
    COMPLETIONS = 4096
    BUFFERS = 128
    BUFFER_BYTES = 16384
    BUFFER_TABLE_BYTES = 65536  # A whole page at any page size.
    POOL_BYTES = BUFFER_TABLE_BYTES + BUFFERS * BUFFER_BYTES
    MOST_SPARE_BYTES = 8 << 20
    MOST_BYTES = 0x7FFFF000
    MOST_REENTRIES = 64  # Bounds a tick.
    DEFERRED = abi.SETUP_SINGLE_ISSUER | abi.SETUP_DEFER_TASKRUN | abi.SETUP_TASKRUN_FLAG


cdef object last_error():
    cdef int code = errno
    return OSError(code, os.strerror(code))


cdef int set_up(abi.Params *params, uint32_t flags) noexcept:
    memset(params, 0, sizeof(abi.Params))
    params.flags = flags | DEFERRED | abi.SETUP_COOP_TASKRUN | abi.SETUP_CQSIZE | abi.SETUP_SUBMIT_ALL
    params.cq_entries = COMPLETIONS
    return abi.ring_setup(SUBMISSIONS, params)


@cython.final
cdef class NativeRing(Ring):
    cdef int fd, reentries
    cdef char *queues
    cdef size_t queues_bytes
    cdef abi.Sqe *sqes
    cdef abi.Cqe *cqes
    cdef uint32_t *sq_head
    cdef uint32_t *sq_tail
    cdef uint32_t *sq_flags
    cdef uint32_t *cq_head
    cdef uint32_t *cq_tail
    cdef uint32_t queued_tail
    cdef uint32_t reaped_tail  # Where `advance` stops, or a busy multishot receive would never let it.
    cdef char *pool
    cdef uint16_t pool_tail
    cdef bytes chunk  # What the present completion brought in a provided buffer.
    cdef list spares  # Buffers that were not filled, and so were copied from and never given away.
    cdef Py_ssize_t spare_bytes

    def __cinit__(self):
        self.fd = -1

    def __init__(self, *, oldest=False):
        """With `oldest`, do without what Linux 6.1 lacks, so that those paths are tested on any kernel."""
        Ring.__init__(self, "native")
        self.spares = []
        cdef abi.Params params
        self.fd = set_up(&params, 0 if oldest else abi.SETUP_NO_SQARRAY)
        if self.fd < 0 and errno == EINVAL:  # That flag is 6.6's.
            self.fd = set_up(&params, 0)
        if self.fd < 0:
            raise OSError(EINVAL, TOO_OLD) if errno == EINVAL else last_error()
        try:
            self.map_queues(&params)
        except OSError:
            self.close()
            raise
        if not oldest:
            self.multishot_recv_bytes = BUFFER_BYTES
            # Until late in 6.8 it could give a false descriptor (liburing issue 1062). This opcode is 6.9's.
            self.multishot_accept = self.supports(abi.OP_FTRUNCATE)

    def check(self):
        if self.call(0, NULL, abi.ENTER_GETEVENTS) < 0:
            raise last_error()

    cdef map_queues(self, abi.Params *params):
        self.queues_bytes = max(
            params.sq_off.array + SUBMISSIONS * sizeof(uint32_t),
            params.cq_off.cqes + COMPLETIONS * sizeof(abi.Cqe),
        )
        self.queues = <char *>self.map(self.queues_bytes, 0)
        self.sqes = <abi.Sqe *>self.map(SUBMISSIONS * sizeof(abi.Sqe), abi.OFFSET_SQES)
        self.cqes = <abi.Cqe *>(self.queues + params.cq_off.cqes)
        self.sq_head = <uint32_t *>(self.queues + params.sq_off.head)
        self.sq_tail = <uint32_t *>(self.queues + params.sq_off.tail)
        self.sq_flags = <uint32_t *>(self.queues + params.sq_off.flags)
        self.cq_head = <uint32_t *>(self.queues + params.cq_off.head)
        self.cq_tail = <uint32_t *>(self.queues + params.cq_off.tail)
        cdef uint32_t slot
        if not params.flags & abi.SETUP_NO_SQARRAY:
            for slot in range(params.sq_entries):
                (<uint32_t *>(self.queues + params.sq_off.array))[slot] = slot

    cdef void *map(self, size_t size, long offset) except NULL:
        cdef void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, self.fd, offset)
        if address == MAP_FAILED:
            raise last_error()
        return address

    cdef bint supports(self, int opcode) noexcept:
        cdef abi.Probe probe
        memset(&probe, 0, sizeof(probe))
        abi.ring_register(self.fd, abi.REGISTER_PROBE, &probe, 256)
        return probe.ops[opcode].flags & 1

    cdef inline uint32_t queued(self) noexcept:
        return self.queued_tail - abi.load_acquire(self.sq_head)

    cdef inline bint posted(self) noexcept:
        return self.cq_head[0] != abi.load_acquire(self.cq_tail)

    cdef inline bint withheld(self) noexcept:
        return abi.load_acquire(self.sq_flags) & (abi.SQ_TASKRUN | abi.SQ_CQ_OVERFLOW)

    cdef int call(self, unsigned wait, abi.Timespec *limit, unsigned flags) noexcept:
        cdef abi.WaitArgument argument
        cdef uint32_t count = self.queued()
        cdef int result
        memset(&argument, 0, sizeof(argument))
        argument.timespec = <uint64_t>limit
        abi.store_release(self.sq_tail, self.queued_tail)
        self.entries += 1
        with nogil:  # Taking the GIL back preserves errno.
            result = abi.ring_enter(self.fd, count, wait, flags | abi.ENTER_EXT_ARG, &argument)
        return result

    cdef int checked_call(
        self, unsigned wait, abi.Timespec *limit, unsigned flags=abi.ENTER_GETEVENTS
    ) except -1:
        if self.call(wait, limit, flags) < 0 and errno not in (EINTR, ETIME, EBUSY, EAGAIN):
            raise BackendError(f"io_uring_enter failed: {last_error()}")
        return 0

    cdef abi.Sqe *entry(self, int opcode, Tag tag, int fd) except NULL:
        if self.fd < 0:
            raise BackendError("the ring has been closed")
        while self.queued() == SUBMISSIONS:
            self.checked_call(0, NULL, 0)  # Only submit: a deferred receive's cancel may be still to come.
        cdef abi.Sqe *sqe = &self.sqes[self.queued_tail % SUBMISSIONS]
        self.queued_tail += 1
        memset(sqe, 0, sizeof(abi.Sqe))
        sqe.opcode = opcode
        sqe.user_data = tag
        sqe.fd = fd
        return sqe

    cdef abi.Sqe *transfer(self, int opcode, Tag tag, int fd, bytes data, Py_ssize_t start) except NULL:
        cdef abi.Sqe *sqe = self.entry(opcode, tag, fd)
        sqe.addr = <uint64_t>(PyBytes_AS_STRING(data) + start)
        sqe.len = min(len(data) - start, <Py_ssize_t>MOST_BYTES)
        return sqe

    cpdef nop(self, Tag tag):
        self.entry(abi.OP_NOP, tag, -1)

    cdef bytes room_for(self, Py_ssize_t size):
        """A stream seldom fills its buffer, and freeing hundreds a tick has malloc fault them in anew."""
        cdef bytes spare
        if self.spares:
            spare = self.spares.pop()
            self.spare_bytes -= len(spare)
            if size <= len(spare) <= 4 * size:
                return spare
        return PyBytes_FromStringAndSize(NULL, size)

    cpdef bytes received(self, buffer, Py_ssize_t count):
        if buffer is None:
            return self.chunk or b""
        cdef Py_ssize_t size = len(<bytes>buffer)
        if count == size:
            return buffer
        if self.spare_bytes + size <= MOST_SPARE_BYTES:
            self.spares.append(buffer)
            self.spare_bytes += size
        return PyBytes_FromStringAndSize(PyBytes_AS_STRING(buffer), count)

    cpdef read(self, Tag tag, int fd, Py_ssize_t size, long long offset):
        cdef bytes buffer = PyBytes_FromStringAndSize(NULL, size)
        cdef abi.Sqe *sqe = self.transfer(abi.OP_READ, tag, fd, buffer, 0)
        sqe.off = offset
        sqe.op_flags = abi.RWF_NOWAIT
        return buffer

    cpdef recv(self, Tag tag, int fd, Py_ssize_t size):
        cdef bytes buffer = self.room_for(size)
        self.transfer(abi.OP_RECV, tag, fd, buffer, 0).len = size
        return buffer

    cpdef bint recv_many(self, Tag tag, int fd) except -1:
        if self.pool == NULL and not self.provide_buffers():
            self.multishot_recv_bytes = 0
            return False
        cdef abi.Sqe *sqe = self.entry(abi.OP_RECV, tag, fd)
        sqe.flags = abi.SQE_BUFFER_SELECT
        sqe.ioprio = abi.RECV_MULTISHOT
        return True

    cpdef send(self, Tag tag, int fd, bytes data, Py_ssize_t start):
        self.transfer(abi.OP_SEND, tag, fd, data, start).op_flags = MSG_NOSIGNAL
        return data

    cpdef send_now(self, Tag tag, int fd, size_t address, Py_ssize_t size):
        cdef abi.Sqe *sqe = self.entry(abi.OP_SEND, tag, fd)
        sqe.addr = address
        sqe.len = size
        sqe.op_flags = MSG_NOSIGNAL | MSG_DONTWAIT

    cpdef accept(self, Tag tag, int fd, bint many):
        cdef abi.Sqe *sqe = self.entry(abi.OP_ACCEPT, tag, fd)
        sqe.op_flags = SOCK_CLOEXEC
        sqe.ioprio = abi.ACCEPT_MULTISHOT if many else 0

    cpdef poll(self, Tag tag, int fd, bint writable):
        self.entry(abi.OP_POLL_ADD, tag, fd).op_flags = abi.poll_mask(POLLOUT if writable else POLLIN)

    cpdef cancel(self, Tag tag, Tag target):
        self.entry(abi.OP_ASYNC_CANCEL, tag, -1).addr = target

    cdef bint provide_buffers(self) noexcept:
        cdef void *pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if pool == MAP_FAILED:
            return False
        cdef abi.BufferRing ring
        memset(&ring, 0, sizeof(ring))
        ring.ring = <uint64_t>pool
        ring.entries = BUFFERS
        if abi.ring_register(self.fd, abi.REGISTER_PBUF_RING, &ring, 1) < 0:
            munmap(pool, POOL_BYTES)
            return False
        self.pool = <char *>pool
        cdef uint16_t buffer_id
        for buffer_id in range(BUFFERS):
            self.recycle(buffer_id)
        return True

    cdef inline char *buffer_at(self, uint16_t buffer_id) noexcept:
        return self.pool + BUFFER_TABLE_BYTES + <size_t>buffer_id * BUFFER_BYTES

    cdef void recycle(self, uint16_t buffer_id) noexcept:
        cdef abi.Buffer *table = <abi.Buffer *>self.pool
        cdef abi.Buffer *buffer = &table[self.pool_tail % BUFFERS]
        buffer.addr = <uint64_t>self.buffer_at(buffer_id)
        buffer.len = BUFFER_BYTES
        buffer.id = buffer_id
        self.pool_tail += 1
        abi.store_release(&table.tail, self.pool_tail)

    cpdef enter(self, timeout):
        cdef abi.Timespec limit
        cdef double seconds = -1 if timeout is None else timeout
        if seconds == 0 or self.posted():
            if self.queued() or self.withheld():
                self.checked_call(0, NULL)
        else:
            limit.seconds = <long long>seconds
            limit.nanoseconds = min(<long long>((seconds - limit.seconds) * 1e9) + 1, 999999999)
            self.checked_call(1, NULL if seconds < 0 else &limit)
        self.reaped_tail = abi.load_acquire(self.cq_tail)
        self.reentries = MOST_REENTRIES
        PyErr_CheckSignals()

    cpdef bint advance(self) except -1:
        while <int32_t>(self.reaped_tail - self.cq_head[0]) <= 0:
            if not (self.reentries and self.withheld()):
                return False
            self.reentries -= 1
            abi.clear_bits(self.sq_flags, abi.SQ_TASKRUN)
            self.checked_call(0, NULL)
            self.reaped_tail = abi.load_acquire(self.cq_tail)
        self.take_completion()
        return True

    cdef inline int take_completion(self) except -1:
        cdef abi.Cqe *cqe = &self.cqes[self.cq_head[0] % COMPLETIONS]
        cdef uint16_t buffer_id
        self.tag = cqe.user_data
        self.result = cqe.res
        self.more = cqe.flags & abi.CQE_MORE
        self.chunk = None
        if cqe.flags & abi.CQE_BUFFER:
            buffer_id = cqe.flags >> abi.CQE_BUFFER_SHIFT
            self.chunk = PyBytes_FromStringAndSize(self.buffer_at(buffer_id), max(cqe.res, 0))
            self.recycle(buffer_id)
        abi.store_release(self.cq_head, self.cq_head[0] + 1)
        return 0

    cpdef bint backlog(self) except -1:
        return self.queued() or self.posted() or self.withheld()

    def close(self):
        if self.queues != NULL:
            munmap(self.queues, self.queues_bytes)
        if self.sqes != NULL:
            munmap(self.sqes, SUBMISSIONS * sizeof(abi.Sqe))
        if self.fd >= 0:
            unistd.close(self.fd)
        if self.pool != NULL:
            munmap(self.pool, POOL_BYTES)
        self.queues = self.pool = NULL
        self.sqes = NULL
        self.fd = -1
        # A fork in a signal's handler closes the child's ring in mid-wait, so leave it empty queues.
        self.queued_tail = self.reaped_tail = 0
        self.sq_head = self.sq_tail = self.sq_flags = self.cq_head = self.cq_tail = &self.queued_tail
