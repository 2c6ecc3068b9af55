"""Structured concurrency: no child outlives the await that started it."""

from __future__ import annotations

import logging
import threading
from asyncio import CancelledError
from collections import deque
from collections.abc import Awaitable, Generator, Sequence
from itertools import repeat
from types import TracebackType
from typing import Any, Self, TypeVar

from taktio.core.op import Op, Scope, current_host, must_yield, next_tick
from taktio.core.programs import check_program, discard
from taktio.core.scheduler import Handle, current_branch
from taktio.core.token import Token

T = TypeVar("T")


class _CancelQueue(threading.local):
    def __init__(self) -> None:
        self.pending: deque[Handle[Any]] = deque()


_cancel_queue = _CancelQueue()


class _ChildSet(Op[None]):
    """Awaiting this waits for every child. Cancelling that wait cancels them, and still waits."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.incomplete = False  # Whether cancellation kept some child from its result.
        self.stopping = False
        self.bare: dict[Handle[Any], Op[Any]] = {}  # Children that are single operations, in finishing order.
        self._host = current_host()
        self._running: dict[Handle[Any], None] = {}
        self._joiner: Token | None = None

    def start(self, program: Awaitable[T]) -> Handle[T]:
        return self._spawn([program])[0]

    def start_all(self, programs: Sequence[Awaitable[T]]) -> list[Handle[T]]:
        try:
            for program in programs:
                check_program(program)
        except TypeError:
            for program in programs:
                discard(program)
            raise
        children = self._spawn(programs)
        self.bare = {child: op for child, op in zip(children, programs, strict=True) if isinstance(op, Op)}
        return children

    def undo(self, result: None) -> bool:
        """Take back what single operations gave, newest first, when the parent will not get it."""
        bare, self.bare = self.bare, {}
        results = [
            (op, child.result()) for child, op in bare.items() if child.done() and not child.exception()
        ]
        undone = [op.undo(result) for op, result in reversed(results)]
        return any(undone)

    def _spawn(self, programs: Sequence[Awaitable[T]]) -> list[Handle[T]]:
        spawn, observer = self._host.spawn, self._finished  # One bound method, not one a child.
        children = [spawn(program, observer) for program in programs]
        self._running.update(zip(children, repeat(None)))
        if self.stopping:
            for child in children:
                child.cancel()
        return children

    def stop(self) -> None:
        if not self.stopping:
            self._cancel_all()

    def withdraw(self, token: Token) -> None:
        self._cancel_all()

    def note(self, child: Handle[Any]) -> None:
        """Called in the very step that finishes a child, so siblings are stopped before they run again."""
        error = child.exception()
        if isinstance(error, CancelledError):
            self.incomplete = True
        elif error is not None:
            self.errors.append(error)
            self.stop()

    def has_outcome(self) -> bool:
        """Whether there is a result or an error to report, even to a parent that was cancelled."""
        return bool(self.errors) or not self.incomplete

    def __bool__(self) -> bool:
        return bool(self._running)

    def __await__(self) -> Generator[Any, Any, None]:
        token = self._joiner = self._host.token(self)
        token.owner = self
        return token.wait()  # type: ignore[no-any-return]

    def _cancel_all(self) -> None:
        # Cancelling a child comes back here for its own children. A queue keeps that from recursing.
        self.stopping = True
        pending = _cancel_queue.pending
        outermost = not pending
        pending.extend(self._running)
        while outermost and pending:
            try:
                pending[0].cancel()
            finally:
                pending.popleft()

    def _finished(self, child: Handle[Any]) -> None:
        del self._running[child]
        if child in self.bare:
            self.bare[child] = self.bare.pop(child)
        self.note(child)
        if not self._running and self._joiner is not None:
            joiner, self._joiner = self._joiner, None
            joiner.settle(None, None if self.has_outcome() else joiner.cancellation)


class _All(_ChildSet):
    def note(self, child: Handle[Any]) -> None:
        super().note(child)
        if self.incomplete:
            self.stop()


class _First(_ChildSet):
    winner: Handle[Any] | None = None

    def note(self, child: Handle[Any]) -> None:
        if self.winner is None and not (self.stopping and child.cancelled()):
            self.winner = child
            self.stop()
        elif not child.cancelled() and (error := child.exception()) is not None:
            if isinstance(error, (KeyboardInterrupt, SystemExit)):
                self.winner = child
            else:
                logging.getLogger("taktio").error("a program failed after it lost a race", exc_info=error)

    def has_outcome(self) -> bool:
        return self.winner is not None


class _Shielded(_ChildSet):
    def withdraw(self, token: Token) -> None:
        pass


async def gather(*programs: Awaitable[T]) -> list[T]:
    """Run programs together and return their results in order.

    The first failure cancels the others, and is raised once they have unwound.

    Args:
        programs: Coroutines, operations or Exprs.
    """
    if not programs:
        if must_yield():
            await next_tick()
        return []
    group = _All()
    children = group.start_all(programs)
    try:
        await group
        if group.errors:
            first = next((e for e in group.errors if not isinstance(e, Exception)), group.errors[0])
            for other in [error for error in group.errors if error is not first][:5]:
                first.add_note(f"Another program in the same gather raised {other!r}")
            raise first
        return [child.result() for child in children]
    except BaseException:
        group.undo(None)
        raise


async def race(*programs: Awaitable[T]) -> T:
    """Return or raise what the first program to finish does, once the others have been cancelled.

    Args:
        programs: One or more coroutines, operations or Exprs.
    """
    if not programs:
        raise ValueError("race() needs at least one program")
    group = _First()
    group.start_all(programs)
    await group
    if group.winner is None:
        raise CancelledError
    return group.winner.result()  # type: ignore[no-any-return]


async def shield(program: Awaitable[T]) -> T:
    """Run `program` to its end. A cancellation meanwhile is raised at the next unshielded await."""
    group = _Shielded()
    child = group.start(program)
    await group
    return child.result()


class _GroupMembers(_ChildSet):
    body: Scope | None = None

    def note(self, child: Handle[Any]) -> None:
        first = not self.errors
        super().note(child)
        if first and self.errors and self.body is not None:
            self.body.cancel()

    def has_outcome(self) -> bool:
        return bool(self.errors)


class TaskGroup:
    """Start programs inside an `async with` block, which ends when all of them have.

    A failure cancels the block and the other programs; failures come out as an `ExceptionGroup`.
    """

    def __init__(self) -> None:
        self._children: _GroupMembers | None = None
        self._owner: Handle[Any] | None = None

    def create_task(self, program: Awaitable[T]) -> Handle[T]:
        """Start `program` in the group, and give its handle.

        Raises:
            RuntimeError: The group's block is not open.
        """
        if self._children is None:
            discard(program)
            raise RuntimeError("this TaskGroup is not open; call create_task inside its `async with` block")
        child = self._children.start(program)
        if child.parent is not self._owner:  # Or a program that starts its successor would be kept for ever.
            child._move_to(self._owner)
        return child

    def cancel(self) -> None:
        """Cancel every program in the group. The block itself carries on."""
        if self._children is not None:
            self._children.stop()

    async def __aenter__(self) -> Self:
        if self._children is not None:
            raise RuntimeError("this TaskGroup is already open; make a new one for each block")
        self._owner = current_branch()
        self._children = _GroupMembers()
        self._children.body = current_host().scope()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        children = self._children
        assert children is not None and children.body is not None
        body, children.body = children.body, None
        stopped_by_child = body.leave(error)
        if error is not None:
            children.stop()
        try:
            if error is None and not children and not children.errors and must_yield():
                await next_tick()
            while children:
                await children
        finally:
            self._children = None
        errors = children.errors
        if isinstance(error, (Exception, KeyboardInterrupt, SystemExit)):
            errors = [error, *errors]
        for urgent in errors:
            if isinstance(urgent, (KeyboardInterrupt, SystemExit)):
                raise urgent
        if errors:
            group = BaseExceptionGroup("programs in a TaskGroup failed", errors)
            if isinstance(error, CancelledError) and not stopped_by_child:
                children._host.cancel_again(error)
            if error is None or stopped_by_child or error in errors:
                raise group from None
            raise group
