"""From a completion to a parsed response or event, waking the reader once. This is the hot path.

A receiver keeps its own tokens on the loop. Each completion is decrypted and parsed where it is reaped,
and the reader is woken only when there is something for it: a head, some body, a whole event, or the end.

A reader that comes straight back for more gets one multishot receive, which stays armed between its
waits. The first time that it does not, the receive is withdrawn: so a slow reader leaves the surplus
in the kernel, and a stream that nobody reads belongs to no loop. `Exec` never gets one, since it may
return before the kernel has seen the withdrawal.
"""

from __future__ import annotations

import ssl
from asyncio import CancelledError
from collections.abc import Awaitable, Generator
from socket import socket
from threading import get_ident
from typing import Any

from taktio.core.loop import Proactor
from taktio.core.op import HANDLERS, Host, current_host, is_handled
from taktio.core.timers import Sleep
from taktio.core.token import Token
from taktio.http.parsing import ResponseParser
from taktio.ops.primitives import Nop, Recv, Send

# Each waiting read holds a buffer, so it starts small and grows only while the socket keeps filling it.
_LEAST_READ_BYTES = 1 << 12
_MOST_READ_BYTES = 1 << 18
_MULTISHOT_BYTES = 1 << 14  # The size of the ring's shared buffers. A smaller receive completes once.
_READS_BEFORE_RETRY = 64  # After the backend has completed a multishot receive only once.
_RECORD_BYTES = 16384
_NEVER = float("inf")
_WAIT = Nop()  # What the reader's token stands for. It can be taken back: the parser keeps what came.


class TlsLayer:
    """TLS in memory. The socket beneath stays a plain one, which any backend can serve."""

    def __init__(self, context: ssl.SSLContext, name: str) -> None:
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self._incoming, self.outgoing, server_hostname=name.rstrip("."))
        self.ended = False  # Whether the peer has said goodbye.

    def handshake(self, data: bytes) -> bool:
        """Advance the handshake, and say whether it is over. Either way, `outgoing` must be sent."""
        self._incoming.write(data)
        try:
            self.session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self.session.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """All that can be read now: nothing, if `data` does not complete a record."""
        incoming, read = self._incoming, self.session.read
        incoming.write(data)
        records = []
        try:
            while incoming.pending:  # Each read takes one whole record, so none is left inside the session.
                record = read(_RECORD_BYTES)
                if not record:
                    self.ended = True
                    break
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return records[0] if len(records) == 1 else b"".join(records)


class _Transfer(Token):
    """A send, a receive or a timer that reports to a receiver, and not to a task."""

    __slots__ = ("receiver",)
    receiver: Receiver

    @property
    def waiter(self) -> Token | None:
        """For a host that must end its tasks' waits."""
        return self.receiver._reader

    def _progress(self, value: Any, error: BaseException | None) -> None:
        self.receiver._progressed(value)

    def _wake(self) -> None:
        self.receiver._completed(self)

    def _resume(self) -> None:
        self.receiver._after_reader()


class Receiver:
    """The reading side of a connection. Failures go to `parser.error`; only a timeout is raised."""

    def __init__(self, sock: socket, blocks: bool) -> None:
        self.sock = sock
        self._blocks = blocks  # Whether it waits in system calls, with no loop.
        self.layers: list[TlsLayer] = []  # The one nearest the socket comes first.
        self.parser = ResponseParser(b"")
        self.must_close = False  # Whether our side of the exchange rules out another.
        self.next_read = Recv(sock, _LEAST_READ_BYTES)
        self._host: Host = None  # type: ignore[assignment]
        self._loop: Proactor = None  # type: ignore[assignment]
        self._thread = 0
        self._hosted = False
        self._sending: _Transfer | None = None
        self._receiving: _Transfer | None = None
        self._withdrawn = False  # Whether `_receiving` has been asked to end.
        self._repeated = False  # Whether it has completed without ending.
        self._prompt_reads = 0  # A multishot receive is worth arming once this is above zero.
        self._reader: Token | None = None
        self._due = False  # Whether the reader's wait is over, once the kernel has let go.
        self._failure: BaseException | None = None
        self._seconds = self._deadline = self._alarm_at = _NEVER
        self._alarm: _Transfer | None = None
        self._sleep = Sleep(0)  # The last alarm's, since most are for the same time.

    def wait(self, seconds: float | None) -> Awaitable[None]:
        """Wait for the parser to have news, or for less. `seconds` limits each silence."""
        return self.send_and_wait(b"", seconds)

    def send_and_wait(self, request: bytes, seconds: float | None) -> Awaitable[None]:
        """The same, having sent a request that fits in the socket's buffer."""
        if self._blocks:
            return self.wait_by_operations(seconds, request)
        host = current_host()
        if (self._receiving is None or host is not self._host) and not self._attach(host):
            return self.wait_by_operations(seconds, request)
        self._due = self.parser.ended()
        self._failure = None
        self._seconds = _NEVER if seconds is None else seconds
        if self.layers:
            request = self.encrypt(request)  # With any answer that TLS itself owes.
        if request:
            self._sending = self._new_transfer(Send(self.sock, request))
            self._loop.begin(self._sending)
        if self._due:
            self._stop_receiving()
        elif self._receiving is None:
            self._arm()
        self._extend_deadline()
        return self

    def wait_by_operations(self, seconds: float | None, request: bytes) -> Awaitable[None]:
        """`wait`, for a program whose operations a handler or a journal must see."""
        raise NotImplementedError

    def busy(self) -> bool:
        """Whether the kernel has an operation of ours."""
        return self._receiving is not None or self._sending is not None

    def expect(self, parser: ResponseParser) -> None:
        """Begin another exchange."""
        self.parser = parser
        self._prompt_reads = 0

    def detach(self) -> None:
        """An idle connection holds on to no loop and no response."""
        self._host = self._loop = self.parser = None  # type: ignore[assignment]

    def encrypt(self, data: bytes) -> bytes:
        for layer in reversed(self.layers):
            data = layer.encrypt(data)
        return data

    def decrypt(self, data: bytes) -> bytes:
        for layer in self.layers:
            data = layer.decrypt(data)
        return data

    def feed(self, data: bytes) -> None:
        """Take bytes from the socket, or none at its end."""
        self._feed(data)

    def _feed(self, data: bytes) -> bool:
        """Says whether the reader has news."""
        parser = self.parser
        status = parser.status
        if not (data and self.layers):
            parser.feed(data)
        else:
            try:
                data = self.decrypt(data)
            except OSError as error:
                self.fail(error)
                return True
            layer = self.layers[len(self.layers) - 1]
            if data:
                parser.feed(data)
            if layer.ended:
                parser.feed(b"")
            if not data and layer.outgoing.pending:  # The server is renegotiating, and waits for us.
                return True
        return parser.status != status or parser.ended() or parser.has_output()

    def fail(self, error: BaseException) -> None:
        self.must_close = True
        if not self.parser.ended():
            self.parser.error = error

    def resize_reads(self, last: int) -> None:
        """`last` is how many bytes the last read brought."""
        size = self.next_read.size
        if last >= size and size < _MOST_READ_BYTES:
            self.next_read = Recv(self.sock, 4 * size)
        elif last < _LEAST_READ_BYTES < size:
            self.next_read = Recv(self.sock, _LEAST_READ_BYTES)

    def withdraw(self, token: Token) -> None:
        """The reader was cancelled."""
        self._give_up(CancelledError())

    def __await__(self) -> Generator[Any, Any, None]:
        if not self.busy():  # The loop refused them at once.
            return iter(())  # type: ignore[return-value]
        token = self._reader = self._host.token(_WAIT)
        token.owner = self
        return token.wait()  # type: ignore[no-any-return]

    def _attach(self, host: Host) -> bool:
        """Get ready to put tokens on the host's loop. False if operations must be awaited instead."""
        if self._receiving is not None:
            self._leave_loop(host)
        elif HANDLERS.get() is not None and self._is_watched():
            return False
        if host is not self._host:
            self._host, self._loop, self._thread = host, host.io_loop(), get_ident()
            self._hosted = not isinstance(host, Proactor)
        return True

    def _is_watched(self) -> bool:
        return is_handled(self.next_read) or is_handled(Send(self.sock, b"")) or is_handled(Sleep(0))

    def _leave_loop(self, host: Host) -> None:
        """The event loop that last read this stopped in the tick before the receive was withdrawn."""
        if self._thread != get_ident():
            raise RuntimeError("another thread's event loop is still reading this response")
        if host.io_loop() is not self._loop:
            self._stop_receiving()
            while self._receiving is not None:
                self._loop.tick(0.001)

    def _new_transfer(self, op: Any) -> _Transfer:
        token = _Transfer.__new__(_Transfer)
        token._bind(op)
        token.receiver = self
        self._host.request_tick()
        return token

    def _arm(self) -> None:
        many = self._hosted and self._prompt_reads > 0 and self.next_read.size == _LEAST_READ_BYTES
        token = self._receiving = self._new_transfer(
            Recv(self.sock, _MULTISHOT_BYTES) if many else self.next_read
        )
        token.repeats = many
        self._withdrawn = self._repeated = False
        self._loop.begin(token)

    def _stop_receiving(self) -> None:
        if self._receiving is not None and not self._withdrawn:
            self._withdrawn = True
            self._loop.withdraw(self._receiving)
            self._host.request_tick()

    def _give_up(self, failure: BaseException) -> None:
        self._due, self._failure = True, failure
        self._stop_receiving()
        if self._sending is not None:
            self._loop.withdraw(self._sending)
            self._host.request_tick()

    def _progressed(self, data: bytes) -> None:
        self._repeated = True
        if self._feed(data):
            self._due = True
        if self.parser.ended() or len(data) >= _MULTISHOT_BYTES:  # A download is faster in larger reads.
            self._prompt_reads = 0
            self._stop_receiving()
        self._advance(self._receiving)

    def _completed(self, token: _Transfer) -> None:
        error = token.error
        if type(token.op) is Sleep:
            if token is self._alarm:
                self._alarmed(error)
            return
        if token is self._sending:
            self._sending = None
            if error is not None:  # The server may have said why, so the receive goes on.
                self.must_close = True
        else:
            self._receiving = None
            if error is None:
                if token.repeats and not self._repeated:
                    self._prompt_reads = -_READS_BEFORE_RETRY
                self.resize_reads(len(token.value))
                if self._feed(token.value):
                    self._due = True
            elif isinstance(error, OSError) or not self._withdrawn:
                self.fail(error)
                self._due = True
        self._advance(token)

    def _advance(self, token: Any) -> None:
        """After each completion: wake the reader, or go on waiting."""
        reader = self._reader
        if reader is not None:
            if not self._due:
                if self._receiving is None:
                    self._arm()
                self._extend_deadline()
            elif self._sending is None and (self._receiving is None or not self._withdrawn):
                self._reader = None
                reader.settle(None, self._failure)
                if self._hosted and not self.parser.ended():
                    self._loop.ready.append(token)  # Right behind the reader.
        if self._alarm is not None and not self.busy():
            self._drop_alarm()

    def _after_reader(self) -> None:
        if self._reader is None:
            self._prompt_reads = min(self._prompt_reads, 0)
            self._stop_receiving()
        elif self._prompt_reads <= 0 and self.parser.length < 0:  # A body of known length is not a stream.
            self._prompt_reads += 1

    def _extend_deadline(self) -> None:
        """One alarm serves many waits: it is left to go off early, and is then set again."""
        self._deadline = _NEVER if self._seconds == _NEVER else self._loop.backend.monotonic() + self._seconds
        if self._deadline < self._alarm_at and self.busy():
            self._set_alarm(self._seconds)

    def _set_alarm(self, seconds: float) -> None:
        self._drop_alarm()
        if self._sleep.seconds != seconds:
            self._sleep = Sleep(seconds)
        self._alarm, self._alarm_at = self._new_transfer(self._sleep), self._deadline
        self._loop.begin(self._alarm)

    def _drop_alarm(self) -> None:
        alarm = self._alarm
        self._alarm, self._alarm_at = None, _NEVER
        if alarm is not None:
            self._loop.withdraw(alarm)

    def _alarmed(self, failure: BaseException | None) -> None:
        self._drop_alarm()
        if self._reader is not None and not self._due and self._deadline != _NEVER:
            left = self._deadline - self._loop.backend.monotonic()
            if left > 0 and failure is None:
                self._set_alarm(left)
            else:
                self._give_up(failure or TimeoutError())
