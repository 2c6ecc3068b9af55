"""taktio as a guest of trio. A system task turns the loop. Imported only once trio is running.

trio's cancellation lasts: every await in a cancelled scope fails. Ours is raised once, so that
`finally` blocks may await. A taktio scope therefore interrupts the token that its task waits on,
and falls back on a trio scope only when the task waits on something of trio's own.
"""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from math import inf
from typing import Any

import outcome
import trio
from trio import lowlevel

from taktio.core.loop import Proactor
from taktio.core.op import Host, Op, Scope, note_hosted_wait
from taktio.core.programs import discard
from taktio.core.scheduler import Handle
from taktio.core.token import Token
from taktio.hosts.hosted import HostedTask, descriptor_of
from taktio.hosts.interrupts import guard_handlers, release_handlers
from taktio.hosts.loops import loop_for

_hosts: lowlevel.RunVar[dict[Proactor | None, TrioHost]] = lowlevel.RunVar("taktio.hosts")
_waiting: dict[lowlevel.Task, TrioToken] = {}
_owed: dict[lowlevel.Task, dict[TrioScope, None]] = {}  # Cancellations not yet raised.


class TrioToken(Token):
    def __init__(self, host: TrioHost, op: Op[Any]) -> None:
        self._bind(op)
        self.host = host
        self._task: lowlevel.Task | None = None

    def wait(self) -> Any:
        return self._wait().__await__()

    async def _wait(self) -> Any:
        task = self._task = lowlevel.current_task()
        _waiting[task] = self
        if self.owner is None:
            self.host.loop.begin(self)
            self.host.request_tick()
        for scope in _owed.get(task, ()):
            self.interrupt(scope.error)
        try:
            await lowlevel.wait_task_rescheduled(self._abort)
            return self.outcome()
        except CancelledError as error:
            for scope in list(_owed.get(task, ())):
                if scope.error is error:
                    scope.clear()
            raise
        finally:
            del _waiting[task]
            for scope in _owed.get(task, ()):
                scope.deliver_soon()

    def _abort(self, raise_cancel: Any) -> lowlevel.Abort:
        self.interrupt(outcome.capture(raise_cancel).error)
        self.host.request_tick()
        return lowlevel.Abort.FAILED  # The last completion reschedules the task.

    def _wake(self) -> None:
        if self._task is not None:
            self.host.loop.ready.append(self)
            self.host.request_tick()

    def _resume(self) -> None:
        if self._task is not None:
            lowlevel.reschedule(self._task)

    def _postpone(self) -> None:
        if self.cancellation is not None and not isinstance(
            self.cancellation, (CancelledError, trio.Cancelled)
        ):
            raise self.cancellation  # A signal handler's exception, which nobody will raise again.


class TrioScope:
    def __init__(self) -> None:
        self.error = CancelledError()
        self._task = lowlevel.current_task()
        self._scope = trio.CancelScope()
        self._scope.__enter__()

    def cancel(self) -> None:
        if self not in _owed.get(self._task, ()):
            self.error = CancelledError()
            self.error.scope = self  # type: ignore[attr-defined]
            _owed.setdefault(self._task, {})[self] = None
            if self._task in _waiting:
                self._deliver()
            else:
                self.deliver_soon()  # It may be running, and about to await an operation.

    def leave(self, error: BaseException | None) -> bool:
        self.clear()
        traceback = None if error is None else error.__traceback__
        caught = self._scope.__exit__(None if error is None else type(error), error, traceback)
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:  # It crossed a nursery.
            error = error.exceptions[0]
        return error is not None and (caught or error is self.error)

    def clear(self) -> None:
        scopes = _owed.get(self._task, {})
        scopes.pop(self, None)
        if not scopes:
            _owed.pop(self._task, None)

    def deliver_soon(self) -> None:
        lowlevel.current_trio_token().run_sync_soon(self._deliver)

    def _deliver(self) -> None:
        if self not in _owed.get(self._task, ()):
            return
        if (token := _waiting.get(self._task)) is None:
            self.clear()
            self._scope.cancel()
        elif token.cancellation is not self.error:
            token.interrupt(self.error)
            token.host.request_tick()


class TrioTask(HostedTask):
    _scope: TrioScope | None = None
    _cancelled = False

    def cancel(self) -> None:
        self._cancelled = True
        if self._scope is not None:
            self._scope.cancel()

    async def run(self) -> None:
        if self._cancelled:
            discard(self.program)
            self.finish(None, CancelledError())
            return
        scope = self._scope = TrioScope()
        value, error = await self.outcome()
        self._scope = None
        try:
            if scope.leave(error) and not isinstance(error, CancelledError):
                error = CancelledError()
        except BaseExceptionGroup as rest:  # trio took its own cancellations out of a group.
            error = rest
        self.finish(value, error)


class TrioHost(Host):
    def __init__(self, loop: Proactor) -> None:
        self.loop = loop
        self._fd = descriptor_of(loop)
        self._idle = trio.CancelScope()
        self._attached = True
        self._children = 0
        self._is_ending = False
        guard_handlers(self)
        lowlevel.spawn_system_task(self._turn, name="taktio", context=Context())

    def token(self, op: Op[Any]) -> Token:
        note_hosted_wait()
        return TrioToken(self, op)

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        child = TrioTask(program, observer)
        lowlevel.spawn_system_task(self._run, child, name="taktio program", context=copy_context())
        self._children += 1
        return child

    async def _run(self, child: TrioTask) -> None:
        try:
            await child.run()
        except BaseException as error:  # A signal handler's, which struck in a hook that the observer called.
            _fail_a_wait(error)
        finally:
            self._children -= 1
            if self._is_ending:
                self.request_tick()

    def scope(self) -> Scope:
        return TrioScope()

    def cancel_again(self, cancellation: BaseException) -> None:
        if (scope := getattr(cancellation, "scope", None)) is not None:
            scope.cancel()

    def io_loop(self) -> Proactor:
        return self.loop

    def request_tick(self) -> None:
        self._idle.cancel()

    def detach(self) -> None:
        self._attached = False
        _hosts.get().pop(self.loop, None)
        self.request_tick()

    async def _turn(self) -> None:
        try:
            await self._tick_on()
        except trio.Cancelled:  # trio is ending. It has cancelled any child that is left, which needs ticks.
            self._is_ending = True
            with trio.CancelScope(shield=True):
                await self._tick_on()
            raise
        finally:
            release_handlers(self)

    def _is_needed(self) -> bool:
        return self._attached and (self._children > 0 or not self._is_ending)

    async def _tick_on(self) -> None:
        while self._is_needed():
            self.loop.tick(0)
            # trio shuffles each batch, and those just woken must run before their streams' next reads end.
            await lowlevel.cancel_shielded_checkpoint()
            patience = self.loop.patience() if self._is_needed() else 0
            with trio.move_on_after(inf if patience is None else patience) as self._idle:
                if patience == 0 or self.loop.failed is not None:
                    await trio.sleep_forever()
                await lowlevel.wait_readable(self._fd)


def raise_soon(error: BaseException) -> bool:
    """Take a signal handler's exception, to raise it in the task that has waited longest for taktio."""
    # With an operation in flight, the running task is on its way to a wait, perhaps through trio's own code.
    if not _waiting_here() and all(host.loop.stalled() for host in list(_hosts.get({}).values())):
        return False
    lowlevel.current_trio_token().run_sync_soon(_fail_a_wait, error)
    return True


def _fail_a_wait(error: BaseException) -> None:
    if not (waiting := _waiting_here()):
        raise error
    waiting[0].interrupt(error)
    waiting[0].host.request_tick()


def _waiting_here() -> list[TrioToken]:
    hosts = list(_hosts.get({}).values())
    return [token for token in list(_waiting.values()) if token.host in hosts]


def host_for(loop: Proactor | None) -> TrioHost:
    """The host for `loop` in this run of trio; None is the default loop."""
    try:
        hosts = _hosts.get()
    except LookupError:
        _hosts.set(hosts := {})
    host = hosts.get(loop)
    if host is None:
        host = hosts[loop] = host_for(loop_for("auto")) if loop is None else TrioHost(loop)
    return host
