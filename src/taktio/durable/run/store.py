"""What every store offers to programs and operators, wherever it keeps its runs."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import update_wrapper
from getpass import getuser
from inspect import CO_COROUTINE, getfile, unwrap
from pathlib import PurePath
from types import MethodType
from typing import Any, Self, TypeVar, cast
from uuid import UUID

from msgspec.structs import astuple

from taktio import Op, ops
from taktio._guard import redact
from taktio.core.lowlevel import as_coroutine, discard
from taktio.durable import entrypoints
from taktio.durable.budget import Budget
from taktio.durable.codec import Codec
from taktio.durable.describe import name_of
from taktio.durable.errors import Diverged, NotFound, Unrecordable, diverged
from taktio.durable.records import FINAL, AnswerRecord, RunEvent, RunInfo, Status, StepInfo, StepRecord, Wait

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_ID_CHARACTERS_MAX = 500
_RESULT_CHARACTERS = 2000
_NOTHING: Any = object()
_EVENT_POLL_SECONDS = 0.02, 0.25
_TURNS_MAX = 1 << 62

# The next steps to have ended, each with its event's id. If they are all so far, the run and its result too.
RunNews = tuple[list[tuple[int, StepInfo]], RunInfo | None, bytes | None]


@dataclass(eq=False, repr=False)
class RunOp(Op[T]):
    """What `run` and `resume` make. Awaited by another durable run, it is one step of that run: its child.

    It has a coroutine's methods too, so that it can be a task of asyncio or trio.
    """

    journal_kind = "child"

    store: BaseStore
    run_id: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    budget: Budget | None
    wait: bool
    is_resumption: bool  # Whether the function and its arguments came from the store.
    is_served: bool = False
    _steps: Generator[Any, Any, T] | None = None  # While it runs as a coroutine.

    def __post_init__(self) -> None:
        checked_budget(self.budget)

    def send(self, value: Any) -> Any:
        return self._resume("send", value)

    def throw(self, *error: Any) -> Any:
        return self._resume("throw", *error)

    def close(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def _resume(self, method: str, *args: Any) -> Any:
        steps, self._steps = self._steps or as_coroutine(self).__await__(), None
        yielded = getattr(steps, method)(*args)
        self._steps = steps
        return yielded

    async def perform(self) -> T:
        return await self.store._perform(self)

    def codec(self) -> Codec:
        return Codec(getattr(getattr(self.function, "func", self.function), "__module__", None) or "")

    def other_arguments(self, recorded: str) -> Diverged:
        asked = f"{name_of(self.function)} with other arguments"
        return diverged(self.run_id, 0, f"a call of {recorded}", asked)

    def describe(self) -> dict[str, Any]:
        return {"name": f"Run {self.run_id}", "kind": "step"}

    def __repr__(self) -> str:
        return f"store.run({self.run_id!r})"


class _AsyncMethod:
    """A method that gives a program, and that passes for an `async def`.

    Frameworks look before they call: one that saw a plain function would call it on a thread, and drop the
    program. `inspect.markcoroutinefunction` is not in Python 3.11, but `inspect` accepts a look-alike.
    """

    def __init__(self, method: Any) -> None:
        update_wrapper(self, method)
        self._method = method
        self.__code__ = method.__code__.replace(co_flags=method.__code__.co_flags | CO_COROUTINE)
        self.__defaults__, self.__kwdefaults__ = method.__defaults__, method.__kwdefaults__
        self.__annotations__ = method.__annotations__

    def __get__(self, store: object, _: object = None) -> Any:
        return self if store is None else MethodType(self, store)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._method(*args, **options)


def _async_method(method: F) -> F:
    return cast("F", _AsyncMethod(method))


class Started(RunInfo, frozen=True):
    """What `start` gives: a `RunInfo` that may also be awaited, for itself."""

    def __await__(self) -> Generator[Any, Any, Self]:
        yield from ()
        return self


class BaseStore(ABC):
    """What `Store` and `TemporalStore` have in common. `path` says where the runs are kept.

    `run` and `resume` give programs. The other methods are for operators: they block for a moment,
    and what they change is kept when they return.
    """

    path: str

    @_async_method
    def run(
        self,
        run_id: str,
        function: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        budget: Budget | None = None,
        wait: bool = False,
    ) -> Op[T]:
        """A program that starts `function(*args)` as a run, resumes it, or gives its recorded result.

        If the run has no result yet, a `RunHalted` says why. Like a call of an async function, it may be
        given to `asyncio.create_task`, and the method itself to FastAPI's `BackgroundTasks`.

        Args:
            run_id: The run's name in this store.
            function: An async function, which runs again from its start on each resumption.
            *args: Its arguments, which must be the same each time.
            budget: Replaces the one that the run has.
            wait: Whether to wait for approvals, in place of raising `Parked`.
        """
        return self._new_op(run_id, function, args, budget, wait)

    def start(
        self,
        run_id: str,
        function: Callable[..., Awaitable[Any]],
        /,
        *args: Any,
        budget: Budget | None = None,
    ) -> Started:
        """Record a run for a server to perform, and give its `RunInfo` once that is on disk.

        This blocks for one commit, whether or not its result is awaited. To start a run again with the same
        arguments changes nothing, and with others raises `Diverged`.

        Args:
            run_id: The run's name in this store.
            function: An async function at the top level of a module, which the server imports.
            *args: Its arguments, which must be recordable.
            budget: Its caps, if the run is new.
        """
        op = self._new_op(run_id, function, args, budget, False)
        check_portable(function, args)
        return Started(*astuple(self._start(op)))

    def _new_op(
        self,
        run_id: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        budget: Budget | None,
        wait: bool,
    ) -> RunOp[Any]:
        if not callable(function):
            discard(function)
            raise TypeError("store.run needs a function; write store.run(id, f, x), not store.run(id, f(x))")
        if not isinstance(run_id, str):
            raise TypeError(f"a run's id is text, not {type(run_id).__name__}")
        if not (0 < len(run_id) <= _ID_CHARACTERS_MAX and run_id.isprintable()):
            raise ValueError(
                f"a run's id is 1 to {_ID_CHARACTERS_MAX} printable characters, not {run_id[:80]!r}"
            )
        return RunOp(self, run_id, function, args, budget, wait, False)

    @_async_method
    def resume(self, run_id: str, *, budget: Budget | None = None, wait: bool = False) -> Op[Any]:
        """Like `run`, with the function and arguments that the run recorded. It imports that function."""
        return self._resumption(run_id, *self._recorded_call(run_id), budget, wait)

    def _resumption(
        self,
        run_id: str,
        name: str,
        script: str | None,
        data: bytes | None,
        budget: Budget | None = None,
        wait: bool = False,
    ) -> RunOp[Any]:
        function = entrypoints.load(run_id, name, script)
        return RunOp(self, run_id, function, _decoded(run_id, data, function.__module__), budget, wait, True)

    def events(self, run_id: str, *, after: int | str | None = None) -> AsyncIterator[RunEvent]:
        """Follow a run from any process, until it ends: `async for event in store.events(run_id)`.

        Each step comes once, as it ends. The run's status comes once the steps so far have, and again as
        it changes. An unknown id raises `NotFound` at the first event.

        Args:
            run_id: The run to follow.
            after: The `id` of the last event that the reader has, or a browser's `Last-Event-ID` as it is.
        """
        text = str(after or 0)
        if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) < _TURNS_MAX):
            raise ValueError(f"after must be the id of an event, a whole number, not {text[:80]!r}")
        return self._events(run_id, int(text))

    async def _events(self, run_id: str, after: int) -> AsyncIterator[RunEvent]:
        told, pause = None, 0.0
        while True:
            steps, run, result = await self._news(run_id, after)
            pause = min(max(2 * pause, _EVENT_POLL_SECONDS[0]), _EVENT_POLL_SECONDS[1])
            for after, step in steps:
                pause = _EVENT_POLL_SECONDS[0]
                yield RunEvent(after, "step", step)
            if run is None:
                continue
            if told != (told := (run.status, run.waiting)):
                value = _shown(Codec(plain=True).decode(result)) if result and run.status == "done" else None
                yield RunEvent(after, "status", None, run, value)
            if run.status in FINAL:
                return
            await ops.Sleep(pause)

    def check(self, run_id: str) -> str:
        """Replay an open run against the present code, and give the file that its function came from.

        Nothing is performed or written, so the code inside steps is not run. Like `resume`, this imports
        the run's function. It raises what would keep the run from going on, such as `Diverged`.
        """
        op = self._resumption(run_id, *self._recorded_call(run_id))
        self._check(op)
        return getfile(unwrap(op.function))

    def arguments(self, run_id: str) -> tuple[Any, ...]:
        """The arguments with which a run began. This imports nothing, so their classes must be loaded."""
        return _decoded(run_id, self._recorded_call(run_id)[2], "__main__")

    @abstractmethod
    def runs(self, *, status: Status | None = None, limit: int | None = None) -> list[RunInfo]:
        """Runs, newest first: at most `limit` of them, and only those with `status` if it is given."""

    @abstractmethod
    def status(self, run_id: str) -> RunInfo:
        """A run's state, what it has spent and what it waits for. Raises `NotFound` for an unknown id."""

    @abstractmethod
    def history(self, run_id: str) -> list[StepInfo]:
        """A run's steps, in the order that it asked for them."""

    def approve(
        self, run_id: str, id: str | None = None, *, by: str | None = None, note: str = "", value: Any = None
    ) -> Wait:
        """Say yes to an approval. Gives what was answered.

        Args:
            run_id: The run that asked, or a run whose child did.
            id: The approval's id or step. It may be left out if only one is open.
            by: Who answers; by default, the user's login name.
            note: A remark, which the program gets as `Answer.note`.
            value: Data, which the program gets as `Answer.value`.
        """
        return self._answer(run_id, "approval", id, _answer_record("approved", by, note, value))

    def deny(
        self, run_id: str, id: str | None = None, *, by: str | None = None, note: str = "", value: Any = None
    ) -> Wait:
        """Say no to an approval. The arguments are those of `approve`."""
        return self._answer(run_id, "approval", id, _answer_record("denied", by, note, value))

    def resolve(
        self,
        run_id: str,
        id: str | int | None = None,
        *,
        value: Any = _NOTHING,
        error: Exception | None = None,
        retry: bool = False,
        by: str | None = None,
        note: str = "",
    ) -> Wait:
        """Settle an unknown outcome: the step gave `value`, failed with `error`, or is safe to `retry`.

        `id` is the step's number, and the other arguments are those of `approve`.
        """
        if (value is not _NOTHING) + (error is not None) + retry != 1:
            raise TypeError("say what became of the step with exactly one of value=, error= and retry=True")
        if error is not None and not isinstance(error, Exception):
            raise TypeError(f"error must be an exception, such as RuntimeError(text), not {error!r}")
        verdict, value = (
            ("retry", None) if retry else ("result", value) if error is None else ("error", error)
        )
        return self._answer(run_id, "unknown", id, _answer_record(verdict, by, note, value))

    def stop(self, run_id: str, *, by: str | None = None, note: str = "") -> bool:
        """End a run for good, killing its tools. `by` and `note` say why. False if it had already ended."""
        return self._stop(run_id, redact(f"stopped by {by or _user_name()}{': ' if note else ''}{note}"))

    @abstractmethod
    def reopen(self, run_id: str, *, budget: Budget | None = None) -> None:
        """Let a run that failed, was stopped or went over budget be resumed, under `budget` if it is given.

        If a step's error ended it, that step is tried again. No step that succeeded before it is.
        """

    @abstractmethod
    def prune(self, *, older_than: float, prefix: str = "", dry_run: bool = False) -> list[str]:
        """Delete the runs that ended at least `older_than` seconds ago, and give their ids.

        Only ids that start with `prefix` are considered, and a `dry_run` deletes nothing. A child is kept
        while a parent could still ask for it.
        An id that is pruned is forgotten: running it again starts afresh, and repeats its effects.
        """

    @abstractmethod
    def close(self) -> None:
        """Close the connection. Using the store again opens another."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    async def _perform(self, op: RunOp[T]) -> T: ...

    @abstractmethod
    def _check(self, op: RunOp[Any]) -> None: ...

    @abstractmethod
    def _start(self, op: RunOp[Any]) -> RunInfo: ...

    @abstractmethod
    async def _news(self, run_id: str, after: int) -> RunNews: ...

    @abstractmethod
    def _recorded_call(self, run_id: str) -> tuple[str, str | None, bytes | None]:
        """Its function's name and file, and its arguments."""

    @abstractmethod
    def _answer(self, run_id: str, kind: str, id: str | int | None, verdict: AnswerRecord) -> Wait: ...

    @abstractmethod
    def _stop(self, run_id: str, reason: str) -> bool: ...


def check_portable(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    """Raises `Unrecordable` for a call that another process could not make."""
    name, script = entrypoints.locate(function)
    if "<" in name or (script is None and name.startswith("__main__:")):
        raise Unrecordable(
            f"a worker must import a run's function, and cannot import {name}; "
            "define it at the top level of a module, and pass it plain arguments"
        )
    Codec().encode(args)


def _decoded(run_id: str, arguments: bytes | None, main: str) -> tuple[Any, ...]:
    if arguments is None:
        raise NotFound(
            f"the arguments of run {run_id!r} could not be recorded; "
            f"resume it as it was started, with store.run({run_id!r}, function, *args)"
        )
    return tuple(Codec(main).decode(arguments))


def _answer_record(verdict: str, by: str | None, note: str, value: Any) -> AnswerRecord:
    """Its step and its time are filled in once the question has been found."""
    codec = Codec()
    who, note = redact(by or _user_name(), codec.keys), redact(note, codec.keys)
    return AnswerRecord(0, verdict, 0.0, who, note, codec.encode(value))


def choose_wait(
    run_id: str, status: str, waiting: tuple[Wait, ...], kind: str, id: str | int | None, now: float
) -> Wait:
    waits = [wait for wait in waiting if wait.kind == kind]
    chosen = [wait for wait in waits if id is None or wait.id == str(id)]
    chosen = chosen or [wait for wait in waits if str(wait.step) == str(id)]
    chosen = chosen or [wait for wait in waits if f"{wait.step}.{wait.nested}" == id]
    if len(chosen) == 1:
        (wait,) = chosen
        if wait.deadline is not None and wait.deadline <= now:
            raise NotFound(f"approval {wait.id!r} expired {now - wait.deadline:.0f} s ago; resume the run")
        return wait
    what = "open approval" if kind == "approval" else "unknown outcome"
    if not waits:
        state = f"it is {status}" if status in FINAL else "it has not asked yet, or has had its answer"
        raise NotFound(f"run {run_id!r} has no {what}: {state}")
    found = f"more than one {what}" if chosen else f"no {what} {id!r}"
    choices = ", ".join(
        f"{wait.id!r} (step {wait.step}{f'.{wait.nested}' if wait.nested else ''} of {wait.run_id!r})"
        for wait in waits
    )
    child = ", or name the child run that asks" if len({wait.run_id for wait in chosen}) > 1 else ""
    raise NotFound(f"run {run_id!r} has {found}; give the id or the step of one of {choices}{child}")


def checked_budget(budget: Budget | None) -> Budget | None:
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget must be a Budget, such as Budget(cost=5), not {type(budget).__name__}")
    return budget


def _user_name() -> str:
    try:
        return getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


def step_info(codec: Codec, entry: StepRecord, verdict: AnswerRecord | None) -> StepInfo:
    return StepInfo(
        number=entry.number,
        branch=tuple(int(index) for index in entry.branch.split(".") if index),
        kind=entry.kind,
        label=_label(codec, entry),
        attempt=entry.attempt + max(0, entry.starts - 1),
        started=entry.started,
        ended=entry.ended,
        outcome="pending" if entry.outcome in (None, "parked") else entry.outcome,  # type: ignore[arg-type]
        result=_text(codec, entry),
        tokens=entry.tokens,
        cost=None if entry.unpriced else entry.cost,
        due=entry.due,
        answer=verdict.answer(_shown(codec.decode(verdict.value))) if verdict else None,
    )


def _label(codec: Codec, entry: StepRecord) -> str:
    if entry.kind != "approval":
        return entry.label
    return redact(f"{entry.label}: {codec.decode(entry.detail or b'')[1][:200]}", {})


def _shown(value: Any) -> Any:
    """A decoded value as JSON can hold it."""
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return [_shown(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _shown(item) for key, item in value.items()}
    if isinstance(fields := getattr(value, "fields", None), dict):
        return _shown(fields)
    if isinstance(value, (date, time)):
        return value.isoformat()
    if isinstance(value, (UUID, Decimal, PurePath)):
        return str(value)
    plain = getattr(value, "contents", value)  # An enum's is its value.
    return plain if isinstance(plain, (str, int, float, type(None))) else repr(value)


def _said(reply: Any) -> Any:
    """A model's or a tool's own words, and the calls that it made."""
    fields = getattr(reply, "contents", None)
    if not isinstance(fields, dict) or "text" not in fields:
        return reply
    calls = ["{name}({arguments})".format_map(call.contents) for call in fields.get("tool_calls", ())]
    return "\n".join(filter(None, [fields["text"], *calls])) or fields.get("output")


def _text(codec: Codec, entry: StepRecord) -> str:
    try:
        value = None if entry.value is None else codec.decode(entry.value)
        if entry.kind in ("ask", "tool"):
            value = _said(value)
        text = "" if value is None else value if isinstance(value, str) else repr(value)
    except (ValueError, LookupError, TypeError) as error:
        text = f"(unreadable: {error})"
    return redact(text[:_RESULT_CHARACTERS], {})
