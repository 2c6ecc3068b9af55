"""A JSON Lines log of every operation's submission, and of its completion or cancellation."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Awaitable
from itertools import count
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from taktio import Handle, shield
from taktio.core.lowlevel import Stepper, Submission, check_program, current_branch, running
from taktio.observe.describing import Attributes, is_cancellation
from taktio.observe.observers import observed
from taktio.ops.lowlevel import InThread

T = TypeVar("T")

BACKLOG_EVENTS_MAX = 100_000
FLUSH_SECONDS_MAX = 2.0
_BATCH_SECONDS = 0.02


async def logged(program: Awaitable[T], path: str | os.PathLike[str]) -> T:
    """Run `program`, appending a line to `path` as each of its operations starts and ends.

    A disk that is slow or full costs lines, and a warning; it never fails or holds up the program.
    """
    check_program(program)
    log = _TokenLog(os.path.abspath(path))
    try:
        return await observed(program, log)
    except GeneratorExit:
        log.abandoned = True
        raise
    finally:
        await log.close()


class _Branches:
    """Names branches by their paths. A plain asyncio or trio task's children have none, and get numbers."""

    def __init__(self) -> None:
        self._numbers = count()
        self._prefixes: WeakKeyDictionary[Handle[Any], tuple[int, ...]] = WeakKeyDictionary()
        if (branch := current_branch()) is not None:
            self._prefixes[_first_ancestor(branch)] = ()

    def current(self) -> str:
        if (branch := current_branch()) is None:
            return ""
        if (root := _first_ancestor(branch)) not in self._prefixes:
            self._prefixes[root] = (next(self._numbers),)
        return ".".join(map(str, self._prefixes[root] + branch.path))


def _first_ancestor(branch: Handle[Any]) -> Handle[Any]:
    while branch.parent is not None:
        branch = branch.parent
    return branch


class _TokenLog:
    """Events go from the program's thread to the writer's through a queue. None is the last."""

    def __init__(self, path: str) -> None:
        self.abandoned = False  # The coroutine is being closed, and may not wait.
        self._path = path
        self._program = os.urandom(4).hex()  # Tells apart programs that share a file.
        self._tokens = count(1)
        self._branches = _Branches()
        self._waits: set[int] = set()
        self._events: SimpleQueue[Attributes | None] = SimpleQueue()
        self._closing = threading.Event()
        self._refused = 0  # Only the program's thread adds to this, and only the writer to the next two.
        self._unwritten = 0
        self._reported = 0
        self._fd: int | None = None
        self._torn = False
        self._warned = False
        self._writer = threading.Thread(target=self._write_until_closed, name="taktio-log", daemon=True)
        self._writer.start()

    def begin(self, about: Attributes, parent: int | None) -> int:
        token = next(self._tokens)
        where = {"token": token, "parent": parent, "branch": self._branches.current()}
        self._put(self._event("submit") | where, about)
        if about.get("kind") == "wait":
            self._waits.add(token)
        return token

    def end(self, token: int, outcome: Attributes, error: BaseException | None) -> None:
        self._waits.discard(token)
        self._put(self._event("cancel" if is_cancellation(error) else "complete") | {"token": token}, outcome)

    def rejoin(self, token: int) -> None:
        pass  # Each line names its parent.

    async def close(self) -> None:
        for token in sorted(self._waits):  # A `timeout` cancels its timer, and does not wait for it.
            self._put(self._event("cancel") | {"token": token}, {})
        self._events.put(None)
        self._closing.set()
        if self.abandoned:
            return
        if isinstance(running(), Stepper):  # It has no threads, and its journal must not see this wait.
            self._writer.join(FLUSH_SECONDS_MAX)
        else:
            await shield(Submission(InThread(self._writer.join, FLUSH_SECONDS_MAX)))
        if self._writer.is_alive():
            self._warn(f"it took no more in {FLUSH_SECONDS_MAX:g} s")

    def _event(self, name: str) -> Attributes:
        return {"time": round(time.time(), 6), "event": name, "program": self._program}

    def _put(self, event: Attributes, attributes: Attributes) -> None:
        if self._closing.is_set():
            return
        if self._events.qsize() < BACKLOG_EVENTS_MAX:
            self._events.put({**event, **attributes, **event})  # The log's own fields come first, and win.
        else:
            self._refused += 1

    def _write_until_closed(self) -> None:
        batch: list[Attributes | None] = []
        while None not in batch:
            batch = [self._events.get()]
            self._closing.wait(_BATCH_SECONDS)
            batch += [self._events.get() for _ in range(self._events.qsize())]
            self._write([event for event in batch if event is not None])
        if self._fd is not None:
            os.close(self._fd)

    def _write(self, events: list[Any]) -> None:
        lost = self._refused + self._unwritten - self._reported
        notice = [self._event("lost") | {"count": lost}] if lost else []
        try:
            self._append(msgspec.json.Encoder().encode_lines(notice + events))
        except OSError as error:
            self._unwritten += len(events)
            self._warn(error.strerror)
        else:
            self._reported += lost
            if lost:
                self._warn("the disk does not keep up")

    def _append(self, lines: bytes) -> None:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        rest = memoryview(b"\n" + lines if self._torn else lines)
        while rest:
            rest = rest[os.write(self._fd, rest) :]
            self._torn = bool(rest)

    def _warn(self, cause: str | None) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("taktio").warning("the token log %s is missing lines: %s", self._path, cause)
