"""Running programs on the calling thread."""

from __future__ import annotations

from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from taktio.backends.choice import BackendInfo, describe
from taktio.core.dispatch import Dispatching, dispatched
from taktio.core.either import Left, Right, attempt
from taktio.core.expr import Expr, check_expr
from taktio.core.fiber import running
from taktio.core.handlers import context_with
from taktio.core.loop import Proactor
from taktio.core.op import current_host
from taktio.core.programs import check_program, discard
from taktio.core.scheduler import Handle
from taktio.hosts.interrupts import INSISTENCE, Interrupts
from taktio.hosts.loops import BackendChoice, abandon, forget_closed_event_loops, in_trio, loop_for, thread

T = TypeVar("T")

_TICKS_TO_UNWIND = 1000  # On a failed loop every await raises; a program that keeps retrying is cancelled.


def Exec(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> T:
    """Run a program to its end, and return its result."""
    check_program(program)
    try:
        _check_nothing_is_running()
        loop = loop_for(backend, watched=False)
    except Exception:
        discard(program)
        raise
    if dispatcher is not None:
        program = dispatched(program, dispatcher)
    if thread.asyncio_hosts:
        for deserted in forget_closed_event_loops():
            deserted.tick(0)
    roots: list[Handle[T]] = []
    try:
        drive(loop, roots, lambda: roots.append(loop.launch(program, context_with(None), _ignore)))
    finally:
        if loop.tasks:
            abandon(loop)
    return roots[0].result()


def ExecExpr(expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto") -> T:
    """Run an Expr to its end, and return its result."""
    return Exec(check_expr(expr, "ExecExpr()"), dispatcher=dispatcher, backend=backend)


def ExecError(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `Exec`, but gives `Right(result)` or `Left(error)` instead of raising."""
    check_program(program)
    try:
        return Exec(attempt(program), dispatcher=dispatcher, backend=backend)
    finally:
        discard(program)


def ExecErrorExpr(
    expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `ExecExpr`, but gives `Right(result)` or `Left(error)` instead of raising."""
    return ExecError(check_expr(expr, "ExecErrorExpr()"), dispatcher=dispatcher, backend=backend)


def backend_info() -> BackendInfo:
    """Which backend serves the running program or, outside one, would serve `Exec`; and why."""
    host = running()
    if host is None and (_get_running_loop() is not None or in_trio()):
        return describe(current_host().io_loop().backend)
    return describe((host if isinstance(host, Proactor) else loop_for("auto", watched=False)).backend)


def drive(loop: Proactor, roots: Iterable[Handle[Any]], begin: Callable[[], object]) -> None:
    """Call `begin`, then tick until no task is left. Whatever cuts that short unwinds them all first."""
    stop: BaseException | None = None
    stops = heard = 0
    grace = _TICKS_TO_UNWIND
    with Interrupts(loop) as interrupts:
        begin()
        while loop.tasks:
            try:
                if interrupts.count > heard:
                    heard = interrupts.count
                    raise KeyboardInterrupt
                if loop.failed is not None:
                    grace -= 1
                    if not grace or loop.stalled():
                        raise loop.failed
                if loop.stalled():
                    raise RuntimeError("deadlock: every program is waiting, and nothing is left to wake one")
                loop.tick(None)
            except BaseException as reason:  # Ctrl-C, or whatever another signal's handler raised.
                stops += 1
                if stops >= INSISTENCE:
                    raise
                stop = stop or reason
                for root in list(roots):
                    root.cancel()
        if stop is None and interrupts.count:
            stop = KeyboardInterrupt()
    stop = stop or loop.failed
    if stop is not None:
        for root in roots:
            if root.done() and not root.cancelled() and root.exception() is not stop:
                stop.__context__ = root.exception() or stop.__context__
        raise stop


def _ignore(handle: object) -> None:
    pass


def _check_nothing_is_running() -> None:
    if running() is not None:
        raise RuntimeError(
            "Exec was called inside a program, whose loop it would block; "
            "await the program directly, or use `await taktio.aio.Exec(program)`"
        )
    if _get_running_loop() is not None or in_trio():
        raise RuntimeError(
            "Exec was called inside a running event loop, which it would block; "
            "use `await taktio.aio.Exec(program)`"
        )
