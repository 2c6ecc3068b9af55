"""What every message on a stream transport goes through. `transports.py` has the rest of a transport.

A stream reads in one of two ways. Usually one multishot receive stays armed, and brings its bytes in the
ring's buffers. Otherwise it polls and then calls recv(): for large messages, which would drain those
buffers, and wherever reading ahead is not safe.

Invariants:

- Only `Streams.submit` queues entries, just before the kernel is entered, and cancels go first. The ring
  defers its work until then, so nothing is read from a stream after it was paused or given up.
- A send never waits in the kernel. What does not fit goes to the transport's backlog.
- A descriptor's number is read from only after checking that it still names the same socket.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_RawFree, PyMem_RawMalloc
from libc.errno cimport EAGAIN, EINTR, ENOBUFS, errno
from libc.string cimport memcpy
from posix.uio cimport iovec, readv

from ssl import SSLObject, SSLSyscallError, SSLWantReadError
from asyncio.sslproto import SSLProtocolState

cdef extern from "Python.h":
    int PyContext_Enter(object context) except -1
    int PyContext_Exit(object context) except -1
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef extern from "<poll.h>":
    enum: POLLHUP

cdef extern from "<errno.h>":
    enum: ECANCELED

cdef extern from "<sys/socket.h>":
    enum: MSG_DONTWAIT, MSG_NOSIGNAL
    Py_ssize_t send(int fd, const char *data, size_t size, int flags)
    Py_ssize_t recv(int fd, void *room, size_t size, int flags)

cdef enum:
    IGNORED = 0  # The backend's tag for a completion that nobody wants.
    READ_BYTES = 256 << 10
    LARGE_BYTES = 16 << 10
    SMALL_READS_TO_REARM = 8
    MOST_READS_IN_TICK = 32
    RECORD_BYTES = 16 << 10  # The most that TLS puts in one.

cdef object WRAPPED = SSLProtocolState.WRAPPED
cdef tuple TLS_MUST_WAIT = (SSLWantReadError, SSLSyscallError)


def call_in(context, function):
    """Call `function` in `context`, or where we stand if that is entered already."""
    try:
        PyContext_Enter(context)
    except RuntimeError:
        context = None
    try:
        function()
    finally:
        if context is not None:
            PyContext_Exit(context)


@cython.final
cdef class Streams(Requester):
    """An event loop's streams, and its selector, as one user of the ring."""

    def __init__(self, int selector_fd):
        self.selector_fd = selector_fd
        self.changed, self.due, self.senders = [], [], []
        self.outbox = <Outbox *>PyMem_RawMalloc(sizeof(Outbox) + READ_BYTES)
        if self.outbox == NULL:
            raise MemoryError
        self.scratch = <char *>(self.outbox + 1)
        outbox_init(self.outbox)

    def __dealloc__(self):
        if self.outbox != NULL:
            outbox_stop_watching(self.outbox)
            PyMem_RawFree(self.outbox)

    def join(self, UringBackend backend):
        self.backend, self.ring = backend, backend.ring
        self.leaving = False

    def start_leaving(self):
        """From now on `submit` only cancels, and writes are not held."""
        self.holding, self.leaving = False, True
        outbox_stop_watching(self.outbox)
        self.withdraw(self.ring)

    def leave(self):
        self.holding = False
        outbox_stop_watching(self.outbox)  # It still runs if the backend failed.
        self.flush()
        self.backend = self.ring = None

    def forget(self):
        """Drop all streams and held writes, without a system call: the loop is closed, or a parent's."""
        outbox_init(self.outbox)
        for stream in self.senders:
            (<Stream>stream).parcel = -1
        self.changed, self.due, self.senders = [], [], []
        self.holding = False
        self.in_flight = self.sending = self.selector_tag = 0

    cdef Tag enlist(self, Requester requester) except 0:
        self.in_flight += 1
        return self.backend.enlist(requester)

    cdef completed(self, Ring ring):
        self.in_flight -= 1
        self.selector_tag = 0
        self.selector_ready = ring.result > 0

    cpdef withdraw(self, Ring ring):
        if self.selector_tag:
            ring.cancel(IGNORED, self.selector_tag)

    cpdef submit(self):
        cdef Stream stream
        cdef Parcel *parcel
        cdef Py_ssize_t index
        cdef list changed = None
        self.holding = self.outbox.tick_has_write = False
        if self.changed:
            changed, self.changed = self.changed, []
            for stream in changed:
                stream.changed = False
                stream.disarm()
        if self.senders and not self.sending:
            for index in range(outbox_claim(self.outbox), len(self.senders)):
                parcel = &self.outbox.parcels[index]
                self.ring.send_now(
                    self.enlist(<Stream>self.senders[index]),
                    parcel_fd(parcel),
                    <size_t>(self.outbox.bytes + parcel.start),
                    parcel.end - parcel.start,
                )
                self.sending += 1
            self.settle()
        if self.leaving:
            return
        if changed is not None:
            for stream in changed:
                stream.arm()
        if not (self.selector_tag or self.selector_ready):
            self.selector_tag = self.enlist(self)
            self.ring.poll(self.selector_tag, self.selector_fd, False)

    cdef settle(self):
        """Empty the outbox, if the kernel has answered for all of it."""
        cdef Stream stream
        cdef Parcel *parcel
        cdef list senders = self.senders, failures = None
        if self.sending or not senders:
            return
        cdef bint collecting = PyGC_Disable()  # A finaliser may close a transport whose bytes are in between.
        try:
            for stream in senders:
                parcel = &self.outbox.parcels[stream.parcel]
                stream.parcel = -1
                if parcel.start < parcel.end:
                    failures = failures or []
                    failures.append((stream, self.outbox.bytes[parcel.start:parcel.end], parcel.error))
                    stream.diverted = True
            outbox_empty(self.outbox)
            self.senders = []
            if failures is not None:
                for stream, rest, code in failures:
                    if stream.transport is not None:
                        stream.transport._returned_unsent(rest, code)
        finally:
            if collecting:
                PyGC_Enable()

    cpdef flush(self):
        """Send every held write now."""
        if self.senders and not self.sending:
            outbox_send(self.outbox)
            self.settle()

    cdef deliver(self, run_timed):
        cdef Stream stream
        cdef Py_ssize_t index = 0
        cdef list due = self.due
        self.due = []
        try:
            for index in range(len(due)):
                stream = <Stream>due[index]
                stream.due = False
                if run_timed is None:
                    stream.attend()
                elif stream.transport is not None:
                    run_timed(stream.attend, stream.transport)
        except BaseException:
            self.due[:0] = due[index + 1:]
            raise


@cython.final
cdef class Stream(Requester):
    """One connected socket. Its transport sets the public fields, and then calls `update`."""

    cdef Streams streams
    cdef public object transport, receiver
    cdef readonly object context
    cdef bytes unread  # Taken from the kernel, and not yet given to the receiver.
    cdef list more_unread
    cdef uint64_t cookie
    cdef Tag read_tag, write_tag
    cdef readonly int fd
    cdef public int most_held  # The most bytes that may wait in the outbox.
    cdef int parcel, error, unread_bytes, last_read_bytes, large_reads
    cdef public bint buffered  # Whether the receiver is a BufferedProtocol.
    cdef bint roomy  # Whether its last buffer was large. A small one may be meant to leave the rest unread.
    cdef public bint reading, writing  # What the transport waits for.
    cdef public bint diverted  # Whether writes go to the transport: it has a backlog, or refuses them.
    cdef public bint must_poll, must_check
    cdef bint draining  # Whether to read until the socket is empty: the peer hung up, or a buffer filled.
    cdef bint polling, cancelling, readable, writable, changed, due

    def __init__(self, Streams streams, transport, int fd, context):
        self.streams, self.transport, self.fd, self.context = streams, transport, fd, context
        self.cookie = socket_cookie(fd)
        self.parcel = -1

    cpdef bint intact(self) noexcept:
        """Whether the descriptor still names this socket."""
        return self.fd >= 0 and socket_cookie(self.fd) == self.cookie

    def give_up(self):
        """Never use the descriptor again."""
        self.fd = -1
        self.reading = self.writing = False
        self.diverted = True
        self.update()

    cpdef update(self):
        """Bring the ring's entries into line with the fields, before the loop next waits."""
        if not self.changed:
            self.changed = True
            self.streams.changed.append(self)

    def flush(self):
        """Send what is held. False if the ring has yet to answer for it, as a signal's handler may find."""
        if self.parcel >= 0:
            self.streams.flush()
        return self.parcel < 0

    cpdef bytes take_unread(self):
        cdef bytes data = self.unread
        if self.more_unread is not None:
            data = b"".join(self.more_unread)
        self.unread = self.more_unread = None
        self.unread_bytes = 0
        return data

    cpdef put_back(self, bytes data):
        self.unread = data
        self.unread_bytes = len(data)

    # The ring's side.

    cdef inline bint may_read_ahead(self) noexcept:
        if self.buffered and not self.roomy:
            return False
        return self.streams.ring.multishot_recv_bytes and not (self.must_poll or self.large_reads)

    cdef disarm(self):
        cdef bint leaving = self.streams.leaving
        if self.read_tag and not self.cancelling:
            if leaving or not self.reading or not (self.polling or self.may_read_ahead()):
                self.cancelling = True
                self.streams.ring.cancel(IGNORED, self.read_tag)
        if self.write_tag and (leaving or not self.writing):
            self.streams.ring.cancel(IGNORED, self.write_tag)

    cdef arm(self):
        cdef Ring ring = self.streams.ring
        if self.writing and not self.write_tag:
            self.write_tag = self.streams.enlist(self)
            ring.poll(self.write_tag, self.fd, True)
        if not self.reading:
            return
        if self.unread is not None or self.readable or self.error:
            self.make_due()
        elif not self.read_tag:
            self.polling = not self.may_read_ahead()
            if not self.polling and not self.intact():
                self.transport._lose_socket()
                return
            self.read_tag = self.streams.enlist(self)
            if self.polling or not ring.recv_many(self.read_tag, self.fd):
                self.polling = True
                ring.poll(self.read_tag, self.fd, False)

    cpdef withdraw(self, Ring ring):
        for tag in (self.read_tag, self.write_tag):
            if tag:
                ring.cancel(IGNORED, tag)

    cdef completed(self, Ring ring):
        cdef int result = ring.result
        if not ring.more:
            self.streams.in_flight -= 1
        if ring.tag == self.read_tag:
            if not ring.more:
                self.read_tag = 0
                self.cancelling = False
                self.update()
            if result == -ECANCELED or result == -EINTR:
                return
            if self.polling or result == 0 or result == -ENOBUFS:
                self.readable = True
                self.draining = self.polling and result > 0 and result & POLLHUP
            elif result < 0:
                self.error = -result
            else:
                self.keep(ring.received(None, result))
            self.make_due()
        elif ring.tag == self.write_tag:
            self.write_tag = 0
            self.writable = result != -ECANCELED
            self.update()
            self.make_due()
        else:
            self.streams.sending -= 1
            parcel_sent(&self.streams.outbox.parcels[self.parcel], result)

    cdef inline keep(self, bytes chunk):
        if self.unread is None:
            self.unread = chunk
        elif self.more_unread is None:
            self.more_unread = [self.unread, chunk]
        else:
            self.more_unread.append(chunk)
        self.unread_bytes += len(chunk)
        if self.unread_bytes >= LARGE_BYTES:
            self.large_reads = SMALL_READS_TO_REARM
            self.disarm()  # At once: the backend may enter again in this tick, and a fast peer never stops.

    cdef inline make_due(self):
        if not self.due:
            self.due = True
            self.streams.due.append(self)

    # The protocol's side.

    cpdef attend(self):
        cdef int reads = 1
        transport = self.transport
        if transport is None:
            return
        PyContext_Enter(self.context)
        try:
            if self.writable:
                self.writable = False
                if self.writing:
                    transport._send_backlog()
            if self.reading:
                self.read()
            while self.reading and self.draining and self.readable and reads < MOST_READS_IN_TICK:
                reads += 1
                self.read()
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            transport._protocol_failed(error, "buffer_updated" if self.buffered else "data_received")
        finally:
            PyContext_Exit(self.context)

    cdef inline read(self):
        if not self.read_tag:
            self.update()
        if (self.must_check or self.readable) and not self.intact():
            self.transport._lose_socket()
        elif self.unread is not None:
            if self.buffered:
                self.fill_buffers()
            else:
                self.receiver.data_received(self.take_unread())
        elif self.error:
            self.transport._failed(self.error, "read")
        elif self.readable:
            self.readable = False
            if self.buffered:
                self.fill_buffer(NULL, 0)
            else:
                self.read_bytes()

    cdef read_bytes(self):
        """Large messages tend to repeat their size, and one that does is not copied."""
        cdef char *scratch = self.streams.scratch
        cdef Py_ssize_t count, guess = self.last_read_bytes if self.last_read_bytes >= LARGE_BYTES else 0
        cdef bytes whole, data = PyBytes_FromStringAndSize(NULL, guess)
        cdef iovec[2] parts
        if guess:
            parts[0].iov_base, parts[0].iov_len = PyBytes_AS_STRING(data), guess
            parts[1].iov_base, parts[1].iov_len = scratch, READ_BYTES - guess
            count = readv(self.fd, parts, 2)
        else:
            count = recv(self.fd, scratch, READ_BYTES, MSG_DONTWAIT)
        if not self.brought_bytes(count, errno):
            return
        if count != guess:
            whole = PyBytes_FromStringAndSize(NULL, count)
            memcpy(PyBytes_AS_STRING(whole), PyBytes_AS_STRING(data), min(count, guess))
            memcpy(PyBytes_AS_STRING(whole) + min(count, guess), scratch, max(count - guess, 0))
            data = whole
        self.receiver.data_received(data)

    cdef fill_buffers(self):
        cdef bytes data = self.take_unread()
        cdef Py_ssize_t start = 0
        try:
            while start < len(data) and self.reading and self.buffered:
                self.fill_buffer(PyBytes_AS_STRING(data) + start, len(data) - start, &start)
        finally:
            if start < len(data):
                self.put_back(data[start:])
                self.update()

    cdef fill_buffer(self, char *source, Py_ssize_t count, Py_ssize_t *taken=NULL):
        """From `source` or, if that is NULL, from the socket."""
        cdef Py_buffer view
        cdef int code = 0
        receiver = self.receiver
        try:
            room = receiver.get_buffer(-1)
            if not len(room):
                raise RuntimeError("get_buffer() returned an empty buffer")
            PyObject_GetBuffer(room, &view, PyBUF_WRITABLE)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.transport._protocol_failed(error, "get_buffer")
            return
        if self.roomy != (view.len >= LARGE_BYTES):
            self.roomy = not self.roomy
            self.update()
        if source == NULL:
            count = recv(self.fd, view.buf, view.len, MSG_DONTWAIT)
            code = errno
            self.draining |= count == view.len
        else:
            count = min(count, view.len)
            memcpy(view.buf, source, count)
            taken[0] += count
        PyBuffer_Release(&view)
        if source != NULL or self.brought_bytes(count, code):
            receiver.buffer_updated(count)

    cdef bint brought_bytes(self, Py_ssize_t count, int code) except -1:
        if count > 0:
            self.readable = self.draining
            self.last_read_bytes = min(count, <Py_ssize_t>READ_BYTES)
            self.large_reads = SMALL_READS_TO_REARM if count >= LARGE_BYTES else max(self.large_reads - 1, 0)
        elif count == 0:
            self.transport._peer_finished()
        elif code != EAGAIN and code != EINTR:
            self.transport._failed(code, "read")
        return count > 0

    cpdef write(self, data):
        """Send bytes without blocking. What the socket will not take yet is kept, and sent in order."""
        cdef Py_buffer view
        if type(data) is bytes:
            self.write_from(data, PyBytes_AS_STRING(data), len(<bytes>data))
        elif isinstance(data, bytearray) or (isinstance(data, memoryview) and data.c_contiguous):
            PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
            try:
                self.write_from(data, <char *>view.buf, view.len)
            finally:
                PyBuffer_Release(&view)
        elif isinstance(data, (bytes, memoryview)):
            self.write(memoryview(data).tobytes())
        else:
            raise TypeError(f"data argument must be a bytes-like object, not {type(data).__name__!r}")

    cdef inline write_from(self, data, char *start, Py_ssize_t size):
        cdef Streams streams = self.streams
        cdef Py_ssize_t sent = 0
        cdef uint64_t cookie = self.cookie if self.must_check else 0
        cdef int verdict
        while streams.holding and not self.diverted and 0 < size <= self.most_held:
            verdict = outbox_add(streams.outbox, self.parcel, self.fd, cookie, start, size, self.most_held)
            if verdict == OUTBOX_ADDED:
                self.parcel = len(streams.senders)
                streams.senders.append(self)
            if verdict == OUTBOX_ADDED or verdict == OUTBOX_JOINED:
                return
            if verdict != OUTBOX_DUE:
                break
            streams.flush()
        if self.parcel >= 0:
            streams.flush()
        if not self.diverted and self.parcel < 0:
            if self.must_check and not self.intact():
                self.transport._lose_socket()
                return
            sent = send(self.fd, start, size, MSG_NOSIGNAL | MSG_DONTWAIT) if size else 0
            if sent == size:
                return
            if sent < 0 and errno != EAGAIN and errno != EINTR:
                self.transport._failed(errno, "write")
                return
            sent = max(sent, 0)
        if self.transport is not None:  # The caller may change any other buffer once we return.
            self.transport._queue(memoryview(data)[sent:] if type(data) is bytes else start[sent:size])


@cython.final
cdef class TlsShortcut:
    """Moves an open TLS connection's bytes for asyncio's `SSLProtocol`, which still does all else."""

    cdef Stream stream
    cdef object tls, backlog, incoming, outgoing, feed, decrypt, encrypt, drain

    def __init__(self, Stream stream, tls):
        self.stream, self.tls, self.backlog = stream, tls, tls._write_backlog
        self.incoming, self.outgoing = tls._incoming, tls._outgoing
        self.feed, self.drain = self.incoming.write, self.outgoing.read
        session = tls._sslobj._sslobj if type(tls._sslobj) is SSLObject else tls._sslobj
        self.decrypt, self.encrypt = session.read, session.write

    def data_received(self, bytes data):
        cdef list chunks = None
        cdef bytes chunk = None, plain = None
        cdef Py_ssize_t size = min(len(data), <Py_ssize_t>RECORD_BYTES)
        tls = self.tls
        self.feed(data)
        if (
            tls._state is not WRAPPED or self.backlog or tls._app_protocol_is_buffer
            or tls._withholding or tls._app_reading_paused or tls._ssl_reading_paused
        ):
            tls.buffer_updated(0)
            return
        try:
            try:
                while True:
                    chunk = self.decrypt(size)
                    if not chunk:
                        break
                    if plain is None:
                        plain = chunk
                    elif chunks is None:
                        chunks = [plain, chunk]
                    else:
                        chunks.append(chunk)
                    if len(chunk) < size and not self.incoming.pending:  # Saves raising an exception.
                        break
                    size = RECORD_BYTES
            except TLS_MUST_WAIT:
                pass
            if plain is not None:
                tls._app_protocol.data_received(plain if chunks is None else b"".join(chunks))
            if chunk is not None and not chunk:
                tls._call_eof_received()
                tls._start_shutdown()
            if self.backlog or self.outgoing.pending:
                tls._do_write()
        except Exception as error:
            tls._fatal_error(error, "Fatal error on SSL protocol")

    def write(self, data):
        if type(data) is not bytes:
            if not isinstance(data, (bytes, bytearray, memoryview)):
                raise TypeError(f"data: expecting a bytes-like instance, got {type(data).__name__}")
            data = memoryview(data).tobytes()
        if not data:
            return
        tls = self.tls
        if tls._state is WRAPPED and not (self.backlog or tls._ssl_writing_paused or tls._app_writing_paused):
            try:
                count = self.encrypt(data)
            except TLS_MUST_WAIT:
                count = 0
            except Exception as error:
                tls._fatal_error(error, "Fatal error on SSL protocol")
                return
            if count == len(<bytes>data):
                self.stream.write(self.drain())
                return
            data = memoryview(data)[count:]
        tls._write_appdata((data,))
