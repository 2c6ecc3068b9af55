"""What any backend must do. Each check is a program, named for the group of operations that it needs."""

from __future__ import annotations

import errno
import os
import socket
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from random import Random
from typing import Any

from taktio import Backend, Completion, Exec, Op, TaskGroup, Token, gather, ops, race, subscribe, timeout

Check = Callable[[], Awaitable[None]]

_checks: dict[str, Check] = {}
_PAYLOAD = Random(0).randbytes(300_000)


def check_backend(
    make_backend: Callable[[], Backend], *, only: Iterable[str] | None = None, seconds: float = 30.0
) -> None:
    """Run each check of the backend contract, and raise `AssertionError` for the first that fails.

    Args:
        make_backend: Gives a new backend, for each check.
        only: Names from `CHECKS`, or the groups before their dots: core, files, sockets, pipes, threads.
        seconds: How long each check may take, on the backend's clock.
    """
    for wanted in CHECKS if only is None else only:
        names = [name for name in CHECKS if wanted in (name, name.partition(".")[0])]
        if not names:
            raise ValueError(f"there is no check or group {wanted!r}; see taktio.testing.CHECKS")
        for name in names:
            try:
                with StrictBackend(make_backend(), seconds=seconds) as strict:
                    Exec(_checks[name](), backend=strict)
                    _same(strict.unsettled, set())
                strict.close()
            except Exception as error:
                raise AssertionError(f"{name} failed: {error}") from error


class StrictBackend(Backend):
    """Passes everything on to another backend, and objects when that one breaks the contract.

    A loop would forgive a stale completion, and wait for ever for a missing one.
    """

    def __init__(self, inner: Backend, *, seconds: float) -> None:
        self.inner = inner
        self.unsettled: set[Token] = set()
        self._seconds = seconds
        self._deadline = inner.monotonic() + seconds

    def submit(self, token: Token) -> None:
        self.inner.submit(token)
        self.unsettled.add(token)

    def poll(self, timeout: float | None) -> list[Completion]:
        left = self._deadline - self.inner.monotonic()
        if left <= 0:
            raise AssertionError(
                f"after {self._seconds:g} s, {len(self.unsettled)} tokens have no last completion"
            )
        completions = self.inner.poll(left if timeout is None else min(timeout, left))
        for completion in completions:
            if completion.token not in self.unsettled:
                raise AssertionError(f"{completion!r} came after that token's last completion")
            if not completion.more:
                self.unsettled.remove(completion.token)
        return completions

    def cancel(self, token: Token) -> None:
        self.inner.cancel(token)

    def close(self) -> None:
        self.inner.close()

    def wakeup_fd(self) -> int | None:
        return self.inner.wakeup_fd()

    def monotonic(self) -> float:
        return self.inner.monotonic()

    def time(self) -> float:
        return self.inner.time()


def _check(function: Check) -> Check:
    _checks[function.__name__.replace("_", ".", 1)] = function
    return function


def _same(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"expected {expected!r:.200}, found {found!r:.200}")


async def _failure(program: Awaitable[Any]) -> Any:
    try:
        result = await program
    except Exception as error:
        return error
    raise AssertionError(f"expected an error, found {result!r:.200}")


async def _read_all(op: Op[bytes]) -> bytes:
    return b"".join([chunk async for chunk in subscribe(op)])


async def _send_and_close(sock: socket.socket) -> None:
    _same(await ops.Send(sock, _PAYLOAD), len(_PAYLOAD))
    await ops.Close(sock)


@_check
async def core_completes_more_than_a_queue_holds() -> None:
    _same(await gather(*[ops.Nop()] * 10_000), [None] * 10_000)


@_check
async def core_poll_waits_and_returns() -> None:
    start = await ops.Now(monotonic=True)
    await ops.Sleep(0.01)
    _same(await ops.Now(monotonic=True) - start >= 0.0099, True)


@_check
async def core_settles_what_is_cancelled_at_once() -> None:
    for _ in range(100):
        await race(ops.Now(), ops.Nop())


@_check
async def core_refuses_an_unknown_operation() -> None:
    class Unknown(Op[None]):
        pass

    await _failure(Unknown())
    await ops.Nop()


@_check
async def files_round_trip() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "file")
        await ops.WriteFile(path, _PAYLOAD)
        _same(await ops.ReadFile(path), _PAYLOAD)
        fd = await ops.Open(path)
        _same(await ops.Read(fd, 1, 1000), _PAYLOAD[1000:1001])
        _same(await ops.Read(fd, 1), _PAYLOAD[:1])
        await ops.Close(fd)


@_check
async def files_fail_as_python_does() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _same(type(await _failure(ops.Open(os.path.join(folder, "missing")))), FileNotFoundError)
        _same(type(await _failure(ops.ReadFile(folder))), IsADirectoryError)
    _same((await _failure(ops.Read(-1, 1, 0))).errno, errno.EBADF)


@_check
async def sockets_accept_and_send_everything() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
        await ops.Connect(client, listener.getsockname())
        server, address = await ops.Accept(listener)
        with server:
            _same(address, client.getsockname())
            received: list[Any] = await gather(_read_all(ops.Recv(server, 65536)), _send_and_close(client))
            _same(received[0], _PAYLOAD)


@_check
async def sockets_lose_nothing_to_a_cancellation() -> None:
    near, far = socket.socketpair()
    with near, far:
        received = bytearray()
        async with TaskGroup() as group:
            group.create_task(_send_and_close(far))
            while len(received) < len(_PAYLOAD):
                raced: bytes | None = await race(ops.Nop(), ops.Recv(near, 4096))
                received += raced or await ops.Recv(near, 4096)
        _same(received, _PAYLOAD)


@_check
async def sockets_stream_in_order() -> None:
    near, far = socket.socketpair()
    with near, far:
        async with TaskGroup() as group, subscribe(ops.Recv(near, 65536), limit=2) as chunks:
            group.create_task(_send_and_close(far))
            _same(b"".join([chunk async for chunk in chunks]), _PAYLOAD)


@_check
async def sockets_close_ends_a_receive() -> None:
    near, far = socket.socketpair()
    with near, far:
        async with TaskGroup() as group:
            waiting = group.create_task(_failure(ops.Recv(near, 1)))
            await ops.Sleep(0.005)
            await ops.Close(near)
        _same(waiting.result().errno, errno.EBADF)
        _same(await ops.Recv(far, 1), b"")


@_check
async def pipes_cancel_a_waiting_read() -> None:
    reader, writer = os.pipe()
    try:
        with suppress(TimeoutError):
            async with timeout(0.005):
                await ops.Read(reader, 1)
        await ops.Write(writer, b"x")
        _same(await ops.Read(reader, 1), b"x")
    finally:
        os.close(reader)
        os.close(writer)


@_check
async def pipes_carry_a_process() -> None:
    _same((await ops.Run(["cat"], input=_PAYLOAD)).stdout, _PAYLOAD)


@_check
async def threads_deliver_results_and_errors() -> None:
    _same(await ops.Call(len, "four"), 4)
    _same(type(await _failure(ops.Call(int, "four"))), ValueError)


CHECKS = tuple(_checks)
"""The name of each check that `check_backend` can run, as `group.name`."""
