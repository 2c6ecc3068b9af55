"""What the core needs from whoever runs a program: taktio's own scheduler, asyncio or trio."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from taktio.core.fiber import Runner, running
from taktio.core.token import Token

if TYPE_CHECKING:
    from taktio.core.handle import Handle
    from taktio.core.loop import Loop
    from taktio.core.op import Op


class Scope(Protocol):
    """A stretch of one task that can be cancelled without cancelling the whole task."""

    def cancel(self) -> None: ...

    def leave(self, error: BaseException | None) -> bool:
        """End the stretch. True if `error` is this scope's own cancellation, which stops here."""


class Host(Runner):
    __slots__ = ()

    def token(self, op: Op[Any]) -> Token:
        """A token for the running task to wait on. Waiting submits it, unless it has an owner."""
        raise NotImplementedError

    def suspend(self, op: Op[Any]) -> Any:
        return self.token(op).wait()  # A host may have a shorter way.

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        """Start a child of the running task. `observer` is called in the step that finishes it."""
        raise NotImplementedError

    def scope(self) -> Scope:
        raise NotImplementedError

    def cancel_again(self, cancellation: BaseException) -> None:
        """Something else is being raised in place of `cancellation`, so raise it at the next await."""
        raise NotImplementedError

    def io_loop(self) -> Loop:
        raise NotImplementedError

    def nudge(self) -> None:
        """Have the loop turned soon: it was given work from outside a tick."""


def _load_finder() -> Host:
    import_module("taktio.hosts.finding")  # A program may have imported nothing but operations.
    return _finders[0]()


_finders: list[Callable[[], Host]] = [_load_finder]


def find_hosts_with(finder: Callable[[], Host]) -> None:
    """Say how to find the host of a task that is not taktio's own."""
    _finders[:] = [finder]


def current_host() -> Host:
    host = running()
    if host is None:
        host = _finders[0]()
    return host  # type: ignore[no-any-return]
