"""Operations, which programs await, and the host that gives each await a token to wait on."""

from __future__ import annotations

from asyncio import CancelledError
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

from taktio.core import host_finders
from taktio.core.fiber import running, waking
from taktio.core.inline import lookup
from taktio.core.programs import after
from taktio.core.token import Token

if TYPE_CHECKING:
    from taktio.core.handlers import Handlers
    from taktio.core.loop import Proactor
    from taktio.core.scheduler import Handle

T_co = TypeVar("T_co", covariant=True)

HANDLERS: ContextVar[Handlers | None] = ContextVar("taktio.handlers", default=None)
# What a function on a thread, or an `Exec` within it, starts from. Other handlers stay on their own thread.
ROOT_HANDLERS: ContextVar[Handlers | None] = ContextVar("taktio.root_handlers", default=None)
_HANDLERS, _FINDERS = HANDLERS, host_finders  # C variables once compiled.

STREAK_MAX = 32  # So many awaits in a row may be answered without a wait.
_hosted_streak = 0  # asyncio and trio do not say when a step begins, so their hosts say when a wait does.


class Scope(Protocol):
    """A stretch of one task that can be cancelled without cancelling the whole task."""

    def cancel(self) -> None: ...

    def leave(self, error: BaseException | None) -> bool:
        """End the stretch. True if `error` is this scope's own cancellation, which stops here."""


class Host:
    """What the core needs from whoever runs a program: taktio's own scheduler, asyncio or trio."""

    def token(self, op: Op[Any]) -> Token:
        """A token for the running task to wait on. Waiting submits it, unless it has an owner."""
        raise NotImplementedError

    def suspend(self, op: Op[Any]) -> Any:
        """What `op.__await__` returns. A host may have a shorter way."""
        return self.token(op).wait()

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        """Start a child of the running task. `observer` is called in the step that finishes it."""
        raise NotImplementedError

    def scope(self) -> Scope:
        raise NotImplementedError

    def cancel_again(self, cancellation: BaseException) -> None:
        """Something else is being raised in place of `cancellation`, so raise it at the next await."""
        raise NotImplementedError

    def io_loop(self) -> Proactor:
        raise NotImplementedError

    def request_tick(self) -> None:
        """Have the loop turned soon: it was given work from outside a tick."""

    def must_yield(self) -> bool:
        """As the function of that name, for a host that runs its tasks itself."""
        raise NotImplementedError

    def _is_chosen(self) -> bool:
        """Whether the task that it has just woken still wants this host."""
        return False


def find_host() -> Host | None:
    """The host that a registered finder gives for the running task."""
    for find in _FINDERS:
        if (host := find()) is not None:
            return host  # type: ignore[no-any-return]
    return None


def current_host() -> Host:
    """The host of the running task."""
    host = cast(Host, running())
    return _foreign_host() if host is None else host


def _foreign_host() -> Host:
    host: Host | None = cast(Host, waking())
    if host is None or not host._is_chosen():
        host = find_host()
    if host is None:
        raise RuntimeError(
            "an operation was awaited outside any loop; run the program with taktio.Exec(program)"
        )
    return host


def note_hosted_wait() -> None:
    global _hosted_streak
    _hosted_streak = 0


def must_yield() -> bool:
    """Count an await that may not wait. Now and then one must, or no timer and no other task would run."""
    global _hosted_streak
    scheduler = cast(Host, running())
    if scheduler is not None:
        return scheduler.must_yield()
    _hosted_streak = (_hosted_streak + 1) % STREAK_MAX
    return not _hosted_streak and find_host() is not None


def next_tick() -> Submission:
    """A wait for the loop to look at its timers and its backend. Handlers do not see it."""
    from taktio.core.timers import Sleep  # That module builds on this one.

    return Submission(Sleep(0))


class Op(Generic[T_co]):
    """An operation whose result is a `T`. Building one does nothing; each await performs it anew.

    An awaited operation goes to the innermost handler that wants it, and otherwise to `perform`.
    """

    __slots__ = ()

    @classmethod
    def __class_getitem__(cls, result: Any) -> Any:
        return GenericAlias(cls, result)  # The compiled class has no Generic base.

    def perform(self) -> Awaitable[T_co]:
        """Do the work. Override it to build an operation from others; by default the backend does it."""
        return Submission(self)

    def undo(self, result: Any) -> bool:
        """Take back a result that its program, being cancelled, will not get. False if that cannot be."""
        return False

    def ends_stream(self, result: Any) -> bool:
        """Whether `result` says that a subscription to this operation is over, as end-of-file does."""
        return False

    def __getstate__(self) -> object:
        return object.__getstate__(self)  # Or Python would not copy an extension type's subclass.

    def _unhandled(self) -> Any:
        return (after(next_tick(), self) if must_yield() else self.perform()).__await__()

    def _offer_to(self, handlers: Handlers) -> Any:
        if must_yield():  # Before the handler, so that a cancellation loses nothing.
            return after(next_tick(), self).__await__()
        served = handlers.serve(self)
        return self._unhandled() if served is None else served.__await__()

    def __await__(self) -> Generator[Any, Any, T_co]:
        handlers = lookup(_HANDLERS)
        return self._unhandled() if handlers is None else self._offer_to(handlers)  # type: ignore[no-any-return]


class Primitive(Op[T_co]):
    """An operation that every backend performs, and that takes the short way there."""

    __slots__ = ()

    def _unhandled(self) -> Any:
        scheduler = cast(Host, running())
        return (_foreign_host() if scheduler is None else scheduler).suspend(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._fields()), ()

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in getattr(self, "__match_args__", ())}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(_brief, self._fields().values()))})"


class Submission:
    """Awaiting this hands an operation to the host as it is, past handlers and `perform`."""

    __slots__ = ("op",)

    def __init__(self, op: Op[Any]) -> None:
        self.op = op

    def __await__(self) -> Generator[Any, Any, Any]:
        return current_host().suspend(self.op)  # type: ignore[no-any-return]


def _brief(field: object) -> str:
    # Payloads may hold keys, and a repr ends up in logs.
    return f"<{len(field)} bytes>" if isinstance(field, bytes) else repr(field)


def is_handled(op: Op[Any]) -> bool:
    handlers = HANDLERS.get()
    return handlers is not None and handlers.find(type(op)) is not None


def context_with(handlers: Handlers | None) -> Context:
    """A copy of the current context with another chain in force."""
    context = copy_context()
    if HANDLERS.get() is not handlers:
        context.run(HANDLERS.set, handlers)
    return context


def unhandled(op: object) -> NotImplementedError:
    name = type(op).__name__
    return NotImplementedError(
        f"nothing handles the operation {name}; serve it with taktio.handle(program, {{{name}: ...}}) "
        f"or Exec(program, dispatcher=...), or give {name} a perform() method"
    )


class Waiters(Op[None]):
    """Tasks parked by awaiting this, first come first served. Handlers never see the wait.

    `give_back` is called for a task that was woken, and then cancelled before it could run.
    """

    __slots__ = ("_give_back", "_tokens")

    def __init__(self, give_back: Callable[[], None] | None = None) -> None:
        self._tokens: OrderedDict[Token, None] = OrderedDict()
        self._give_back = give_back

    def __len__(self) -> int:
        return len(self._tokens)

    def __await__(self) -> Generator[Any, Any, None]:
        token = current_host().token(self)
        token.owner = self
        self._tokens[token] = None
        return token.wait()  # type: ignore[no-any-return]

    def wake_one(self) -> None:
        self._tokens.popitem(last=False)[0].settle(None, None)

    def wake_all(self, error: Callable[[], BaseException] | None = None) -> None:
        while self._tokens:
            self._tokens.popitem(last=False)[0].settle(None, error and error())

    def withdraw(self, token: Token) -> None:
        del self._tokens[token]
        token.settle(None, CancelledError())

    def undo(self, result: None) -> bool:
        if self._give_back is not None:
            self._give_back()
        return True
