"""The operations that durable programs add to the built-in ones, and their idempotency keys."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from hashlib import blake2b
from inspect import CO_COROUTINE, isawaitable, iscoroutinefunction
from random import SystemRandom
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, TypeVar, overload
from uuid import UUID

from msgspec import Struct

from taktio import Op
from taktio._guard import Halt
from taktio.core.lowlevel import ROOT_HANDLERS, context_with, discard, duration, running
from taktio.durable.describe import name_of
from taktio.durable.guest import GuestTask, guest
from taktio.ops.lowlevel import InThread, forget

if TYPE_CHECKING:
    from taktio.durable.records import Answer
    from taktio.durable.run.journal import StepScope

T = TypeVar("T")

# The step that is running, if any. What it asks for is recorded inside it.
SCOPE: ContextVar[StepScope | None] = ContextVar("taktio.durable.scope", default=None)
STEP_OF = "__taktio_step__"  # On what `as_step` makes: that function, and what makes its `Step`.

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, dict, tuple})  # `isawaitable` is slow.


class Step(Op[T]):
    """What `step` makes."""

    __slots__ = ("args", "function", "idempotent", "identity", "injected", "is_async", "name")
    journal_kind = "step"

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], idempotent: bool, name: str | None
    ):
        self.function = function
        self.args = args
        self.idempotent = idempotent
        self.name = name
        self.identity: Any = None  # Stands for its arguments.
        self.injected: Sequence[Any] = ()  # The arguments that a framework gave, which `identity` leaves out.
        if type(function) is FunctionType:
            self.is_async = function.__code__.co_flags & CO_COROUTINE != 0
        else:
            self.is_async = iscoroutinefunction(function)

    def perform(self) -> Awaitable[T]:
        if (scope := SCOPE.get()) is not None and scope.op is not self:  # No handler has recorded it.
            return scope.perform(self, Step.perform)
        if self.is_async and running() is None:
            return self.function(*self.args)  # type: ignore[no-any-return]
        return self._elsewhere(scope)

    async def _elsewhere(self, scope: StepScope | None) -> T:
        """On a thread, or as a task of asyncio."""
        if self.is_async:
            result = self.function(*self.args)
        else:
            context = context_with(ROOT_HANDLERS.get())
            start = None if scope is None else scope.new_start()
            result = await InThread(context.run, self.function, *self.args, abandon=forget, start=start)
            if type(result) in _PLAIN or not isawaitable(result):
                return result  # type: ignore[no-any-return,unused-ignore]
        host = None if running() is None or isinstance(result, Op) else guest()
        return await (result if host is None else GuestTask(host, result))  # type: ignore[no-any-return,unused-ignore]

    def describe(self) -> dict[str, Any]:
        return {"name": self.name or name_of(self.function), "kind": "step"}

    def __repr__(self) -> str:
        return f"step({self.name or name_of(self.function)})"


@overload
def step(
    function: Callable[..., Awaitable[T]], /, *args: Any, idempotent: bool = ..., name: str | None = ...
) -> Op[T]: ...
@overload
def step(
    function: Callable[..., T], /, *args: Any, idempotent: bool = ..., name: str | None = ...
) -> Op[T]: ...
def step(
    function: Callable[..., Any], /, *args: Any, idempotent: bool = False, name: str | None = None
) -> Op[Any]:
    """Call `function(*args)` as one recorded effect: a plain function on a thread, an async one as a task.

    Outside a durable run it is just a call.

    Args:
        function: What to call. For keyword arguments, use `functools.partial`.
        *args: Its arguments, which must be the same on a replay.
        idempotent: Whether it runs again if a crash cuts it short. If not, it raises `OutcomeUnknown`.
        name: Stands for the function's own name in the history.
    """
    if not callable(function):
        discard(function)
        raise TypeError(
            f"step needs a function, got {type(function).__name__}; write step(f, x), not step(f(x))"
        )
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a step's name is text, not {type(name).__name__}")
    is_plain = type(function) is FunctionType and not hasattr(function, STEP_OF)
    if not is_plain and (own := own_step(function, args)) is not None:
        own.idempotent, own.name = own.idempotent or idempotent, name or own.name
        return own
    return Step(function, args, idempotent, name)


def own_step(function: Any, args: tuple[Any, ...]) -> Step[Any] | None:
    """The step that a call would make, if `as_step` made the function. It may be a method or a partial."""
    kwargs: dict[str, Any] = {}
    while isinstance(function, (partial, MethodType)):
        if isinstance(function, partial):
            function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
        else:
            function, args = function.__func__, (function.__self__, *args)
    wrapper, make = getattr(function, STEP_OF, (None, None))
    return make(args, kwargs) if make and wrapper is function else None


class CannotPark(Halt, RuntimeError):
    """An approval was asked for where no run can wait for it."""


class Approval(Op["Answer"]):
    """Ask a person, and park the run until they answer or `timeout` seconds pass.

    Gives an `Answer`, which is false for a denial: test it. Inside a step or a tool, that step starts again
    after the answer, so what it does before asking must be recorded or harmless.

    Args:
        question: What the person is shown.
        id: What they call it when they answer; by default, the step's number.
        timeout: Seconds after which the answer is a no, with `expired` set.
    """

    __slots__ = ("id", "question", "timeout")
    journal_kind = "approval"

    def __init__(self, question: str, *, id: str | None = None, timeout: float | None = None) -> None:
        if not isinstance(question, str) or not isinstance(id, (str, type(None))):
            raise TypeError(f"an approval's question and id are text, not {question!r} and {id!r}")
        self.question = question
        self.id = id
        self.timeout = None if timeout is None else duration(timeout, "timeout")

    async def perform(self) -> Answer:
        if (scope := SCOPE.get()) is not None:
            return await scope.perform(self, Approval.perform)  # type: ignore[no-any-return]
        raise CannotPark(
            "an Approval needs a run that it can park: await it in the program given to store.run, "
            "or in one of that run's steps or tools"
        )

    def describe(self) -> dict[str, Any]:
        return {"name": f"Approval {self.id or ''}".rstrip(), "kind": "approval"}

    def __repr__(self) -> str:
        return f"Approval({self.question!r})"


class Random(Op[float]):
    """A number from 0 up to 1, the same on every replay."""

    __slots__ = ()
    journal_kind = "random"

    async def perform(self) -> float:
        return SystemRandom().random()

    def __repr__(self) -> str:
        return "Random()"


class Key(Struct, gc=False):
    """Hashed only when asked for, as most effects never ask."""

    parts: tuple[object, ...] = ()

    def within(self, label: str, digest: bytes, ordinal: int) -> Key:
        """The key of an effect nested in this one. Were it the same, a service would drop the second."""
        return Key((*self.parts, label, digest, ordinal))

    def __str__(self) -> str:
        return str(UUID(bytes=blake2b(ascii(self.parts).encode(), digest_size=16).digest(), version=4))


KEY: ContextVar[Key | None] = ContextVar("taktio.durable.key", default=None)


def idempotency_key() -> str:
    """The running effect's key, in the form of a UUID, for a service that drops repeated requests."""
    key = KEY.get()
    if key is None:
        raise RuntimeError(
            "only an effect has an idempotency key: ask inside a step or a tool of a durable run"
        )
    if (scope := SCOPE.get()) is not None and scope.record is not None:
        scope.host.journal().note_key(scope)
    return str(key)
