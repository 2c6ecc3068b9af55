"""`Exec` and its kin, to await inside asyncio, uvloop, or anyio on asyncio or trio."""

from __future__ import annotations

from collections.abc import Awaitable
from threading import get_ident
from typing import TypeVar

from taktio.core.backend import Backend
from taktio.core.dispatch import Dispatching, handlers_for
from taktio.core.either import Left, Right, attempt
from taktio.core.expr import Expr, check_expr
from taktio.core.fiber import running
from taktio.core.groups import gather
from taktio.core.handlers import handle
from taktio.core.op import current_host
from taktio.core.programs import check_program, discard
from taktio.hosts.eventloop import new_event_loop, run
from taktio.hosts.loops import CHOSEN, BackendChoice, detach, loop_for

__all__ = ["Exec", "ExecError", "ExecErrorExpr", "ExecExpr", "new_event_loop", "run"]

T = TypeVar("T")


async def Exec(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> T:
    """Run a program as a child task. Cancelling the caller cancels it, once, and waits for it to unwind.

    Args:
        program: A coroutine, an operation or an Expr.
        dispatcher: Is offered each operation that no handler takes, before the backend is.
        backend: "auto", "uring", "selectors", or a `Backend` with a `fileno()`, which stays yours to close.
    """
    check_program(program)
    if backend == "auto":
        return await _as_child(program, dispatcher)
    try:
        if running() is not None:
            raise RuntimeError(
                "this program is on a taktio loop already; choose the backend where that starts"
            )
        loop = loop_for(backend)
        restore = CHOSEN.set((loop, get_ident()))
        try:
            host = current_host()
            try:
                result = await _as_child(program, dispatcher)
            finally:
                if isinstance(backend, Backend):
                    detach(host)
        finally:
            CHOSEN.reset(restore)
    finally:
        discard(program)
    if loop.failed is not None:
        raise loop.failed
    return result


async def _as_child(program: Awaitable[T], dispatcher: Dispatching | None) -> T:
    try:
        return (await gather(program if dispatcher is None else handle(program, handlers_for(dispatcher))))[0]
    finally:
        discard(program)


async def ExecExpr(
    expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> T:
    """Run an Expr as a child task, and give its result. The options are those of `Exec`."""
    return await Exec(check_expr(expr, "ExecExpr()"), dispatcher=dispatcher, backend=backend)


async def ExecError(
    program: Awaitable[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `Exec`, but gives `Right(result)` or `Left(error)` instead of raising."""
    check_program(program)
    return await Exec(attempt(program), dispatcher=dispatcher, backend=backend)


async def ExecErrorExpr(
    expr: Expr[T], *, dispatcher: Dispatching | None = None, backend: BackendChoice = "auto"
) -> Right[T] | Left:
    """Like `ExecExpr`, but gives `Right(result)` or `Left(error)` instead of raising."""
    return await ExecError(check_expr(expr, "ExecErrorExpr()"), dispatcher=dispatcher, backend=backend)
