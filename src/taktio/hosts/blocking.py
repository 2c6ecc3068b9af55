"""Running programs on the calling thread."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from contextvars import Context
from typing import TYPE_CHECKING, Any, TypeVar

from taktio.core.fiber import running
from taktio.core.loop import Proactor
from taktio.core.op import ROOT_HANDLERS, context_with
from taktio.core.programs import check_program, discard, running_event_loop
from taktio.core.scheduler import Handle
from taktio.hosts.generators import AsyncGenerators
from taktio.hosts.interrupts import INTERRUPTS_MAX, Interrupts
from taktio.hosts.loops import BackendChoice, abandon, forget_closed_event_loops, in_trio, loop_for, thread

if TYPE_CHECKING:  # Each is imported where it is used, so that a plain first `Exec` stays light.
    from taktio.core.dispatch import Dispatching
    from taktio.core.either import Left, Right
    from taktio.core.expr import Expr

T = TypeVar("T")

_TICKS_TO_UNWIND = 1000  # On a failed loop every await raises; a program that keeps retrying is cancelled.


def Exec(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> T:
    """Run a program to its end on this thread, and return its result.

    Ctrl-C, or an exception from another signal's handler, cancels every program, and is raised once they
    have unwound. Async generators that the program abandons are closed before this returns.

    Args:
        program: A coroutine, an operation or an Expr.
        dispatcher: Is offered each operation that no handler takes, before the backend is.
        backend: "auto", "uring", "selectors", or a `Backend`, which stays yours to close.

    Raises:
        RuntimeError: An event loop or another `Exec` is running on this thread, or every program waits
            for another.
        BackendError: The backend cannot be had, or broke its contract.
    """
    check_program(program)
    try:
        _check_nothing_is_running()
        loop = loop_for(backend, watched=False)
        if loop.tasks:
            raise RuntimeError(
                "Exec was called by a signal's handler or a finaliser, inside another Exec; "
                "raise from the handler, as sys.exit does, and clean up in the program's `finally` block"
            )
        context = _context_for(dispatcher)
    except Exception:
        discard(program)
        raise
    if thread.asyncio_hosts:
        for left_behind in forget_closed_event_loops():
            left_behind.tick(0)
    roots: list[Handle[T]] = []
    generators = AsyncGenerators(loop, context, Exec)
    try:
        drive(loop, roots, generators, lambda: roots.append(loop.launch(program, context, lambda _: None)))
    finally:
        if loop.tasks:
            abandon(loop)
    return roots[0].result()


def _context_for(dispatcher: Dispatching | None) -> Context:
    """The caller's, with its handlers replaced by the dispatcher, which outlasts the program's generators."""
    if dispatcher is None:
        return context_with(ROOT_HANDLERS.get())
    from taktio.core.dispatch import handlers_for
    from taktio.core.handlers import Handlers

    return context_with(Handlers(handlers_for(dispatcher), ROOT_HANDLERS.get()))


def ExecExpr(expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto") -> T:
    """Run an Expr to its end, and return its result. The options are those of `Exec`."""
    from taktio.core.expr import check_expr

    return Exec(check_expr(expr, "ExecExpr()"), dispatcher=dispatcher, backend=backend)


def ExecError(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `Exec`, but gives `Right(result)` or `Left(error)` instead of raising."""
    from taktio.core.either import attempt

    check_program(program)
    try:
        return Exec(attempt(program), dispatcher=dispatcher, backend=backend)
    finally:
        discard(program)


def ExecErrorExpr(
    expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `ExecExpr`, but gives `Right(result)` or `Left(error)` instead of raising."""
    from taktio.core.expr import check_expr

    return ExecError(check_expr(expr, "ExecErrorExpr()"), dispatcher=dispatcher, backend=backend)


def drive(
    loop: Proactor, roots: Iterable[Handle[Any]], generators: AsyncGenerators, begin: Callable[[], object]
) -> None:
    """Call `begin`, then tick until no task is left. Whatever cuts that short unwinds them all first."""
    stop: BaseException | None = None
    stops = 0
    grace = _TICKS_TO_UNWIND
    with Interrupts(loop) as interrupts, generators:
        held, dropped = interrupts.held, generators.dropped
        begin()
        has_work, prepared = loop.patience() == 0, False
        while loop.tasks or held or generators.sweep(roots, stopped=stop is not None):
            try:
                if held:
                    raise held.pop(0)
                if dropped:
                    generators.close_dropped()
                    continue
                if loop.failed is not None:
                    grace -= 1
                    if not grace or loop.stalled():
                        raise loop.failed
                if loop.stalled():
                    raise RuntimeError("deadlock: every program is waiting, and nothing is left to wake one")
                if not (has_work or prepared):  # A program that ends in its first tick is spared this.
                    prepared = True
                    interrupts.prepare_to_wait()
                has_work = False
                loop.tick(None if prepared else 0)
            except BaseException as reason:  # Ctrl-C, or whatever another signal's handler raised.
                stops += 1
                if stops >= INTERRUPTS_MAX:
                    raise
                stop = stop or reason
                for task in [*roots, *(generators.closing if stops > 1 else ())]:
                    task.cancel()
    stop = stop or loop.failed
    if stop is not None:
        for root in roots:
            if root.done() and not root.cancelled() and root.exception() is not stop:
                if stop is loop.failed and isinstance(root.exception(), SystemExit):
                    return  # A forked child is exiting, and its status matters more than its parent's ring.
                stop.__context__ = root.exception() or stop.__context__
        raise stop


def _check_nothing_is_running() -> None:
    if running() is not None:
        raise RuntimeError(
            "Exec was called inside a program, whose loop it would block; "
            "await the program directly, or use `await taktio.aio.Exec(program)`"
        )
    if running_event_loop() is not None or in_trio():
        raise RuntimeError(
            "Exec was called inside a running event loop, which it would block; "
            "use `await taktio.aio.Exec(program)`"
        )
