"""Runs programs as tasks, one step at a time. What happens to their operations is a subclass's job."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Generator
from contextvars import Context, ContextVar, copy_context
from types import GenericAlias
from typing import Any, Generic, TypeVar, cast

from taktio.core.fiber import Ended, resume, running
from taktio.core.inline import put, unshared
from taktio.core.op import STREAK_MAX, Host, Op, Scope, Waiters, must_yield, next_tick
from taktio.core.programs import as_coroutine, discard
from taktio.core.token import Token

T_co = TypeVar("T_co", covariant=True)

# Set only in children that asyncio or trio runs; taktio's own scheduler knows its current task.
HOSTED_BRANCH: ContextVar[Handle[Any] | None] = ContextVar("taktio.branch", default=None)


class Handle(Generic[T_co]):
    """A running program. Await it for its result, or ask with the methods of an asyncio task."""

    @classmethod
    def __class_getitem__(cls, result: Any) -> Any:
        return GenericAlias(cls, result)  # The compiled class has no Generic base.

    def __init__(self, parent: Handle[Any] | None, observer: Callable[[Handle[Any]], None]) -> None:
        self._observer: Any = observer
        self._done = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._joiners: Waiters | None = None
        self._children = 0
        self._move_to(parent)

    def _move_to(self, parent: Handle[Any] | None) -> None:
        self.parent = parent
        self._index = 0 if self.parent is None else self.parent._count_child()

    def _count_child(self) -> int:
        self._children += 1
        return self._children - 1

    @property
    def path(self) -> tuple[int, ...]:
        """Which child of which child this is, counted in starting order from its first ancestor."""
        path = []
        branch: Handle[Any] = self
        while branch.parent is not None:
            path.append(branch._index)
            branch = branch.parent
        return tuple(reversed(path))

    def done(self) -> bool:
        """Whether the program has returned, raised or been cancelled."""
        return self._done

    def cancelled(self) -> bool:
        """Whether the program ended with `asyncio.CancelledError`."""
        return isinstance(self._error, CancelledError)

    def exception(self) -> BaseException | None:
        """What the program raised, or None. Raises `RuntimeError` if it has not finished."""
        if not self._done:
            raise RuntimeError("the program has not finished; await its handle, or run its loop, first")
        return self._error

    def result(self) -> T_co:
        """Give what the program returned, or raise what it raised; `RuntimeError` if it has not finished."""
        error = self.exception()
        if error is not None:
            raise error
        return self._value  # type: ignore[no-any-return]

    def cancel(self) -> None:
        """Raise `asyncio.CancelledError` in the program, once, at its await."""
        raise NotImplementedError

    def finish(self, value: Any, error: BaseException | None) -> None:
        self._done = True
        self._value = value
        self._error = error
        observer, self._observer = self._observer, None
        observer(self)
        if self._joiners is not None:
            self._joiners.wake_all()

    def __await__(self) -> Generator[Any, Any, T_co]:
        if not self._done:
            if self._joiners is None:
                self._joiners = Waiters()
            yield from self._joiners.__await__()
        elif must_yield():
            yield from next_tick().__await__()
        return self.result()


def current_branch() -> Handle[Any] | None:
    """The handle of the running program. None in a plain asyncio or trio task."""
    scheduler = running()
    return HOSTED_BRANCH.get() if scheduler is None else scheduler.current


_ASYNCIO_ADVICE = (
    "asyncio's awaitables need asyncio: wrap the call as `await ops.Call(function, *args)`, "
    "or run the program with `await taktio.aio.Exec(program)`"
)


class TaskToken(Token):
    """A token that one of a scheduler's own tasks waits on."""

    scheduler: Scheduler
    task: Task

    def _wake(self) -> None:
        self.scheduler.ready.append(self)

    def _postpone(self) -> None:
        self.task.owed = self.task.interrupting


class Task(Handle[Any]):
    """A program on a scheduler. Cancellation is counted as in asyncio, so that scopes can nest."""

    def __init__(
        self, program: Awaitable[Any], context: Context, parent: Task | None, observer: Callable[[Any], None]
    ) -> None:
        self.coroutine: Any = as_coroutine(program)
        Handle.__init__(self, parent, observer)
        self.context: Any = context
        self.token: TaskToken | None = None
        self.started = False
        self.requests = 0  # Cancellations asked for and not retracted.
        self.owed = 0  # Those among them that wait for the next await.
        self.interrupting = 0  # Those aimed at the present await.

    def cancel(self) -> None:
        if self._done:
            return
        self.requests += 1
        self.owed += 1
        if self.started and self.token is not None:
            self._interrupt(self.token)

    def cancelling(self) -> int:
        return self.requests

    def uncancel(self) -> int:
        self.requests -= 1
        self.owed = max(0, self.owed - 1)
        return self.requests

    def _interrupt(self, token: TaskToken) -> None:
        self.interrupting += self.owed
        self.owed = 0
        token.interrupt(CancelledError())


class CountedScope:
    """A scope in a task that counts its cancellations: taktio's or asyncio's."""

    __slots__ = ("_before", "_cancelled", "_task")

    def __init__(self, task: Any) -> None:
        self._task = task
        self._before = task.cancelling()
        self._cancelled = False

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled = True
            self._task.cancel()

    def leave(self, error: BaseException | None) -> bool:
        return self._cancelled and self._task.uncancel() <= self._before and isinstance(error, CancelledError)


class Scheduler(Host):
    def __init__(self) -> None:
        self.ready: list[Token] = []
        self.current: Task | None = None
        self.spare: Token | None = None  # What the last task left behind. It saves an allocation.
        self.tasks = 0
        self.streak = 0  # How many awaits in the present step did not have to wait.

    def begin(self, token: Token) -> None:
        """Take charge of a token that has no owner yet."""
        raise NotImplementedError

    def withdraw(self, token: Token) -> None:
        raise NotImplementedError

    def token(self, op: Op[Any]) -> Token:
        return self._token_for(self.current, op)

    def spawn(self, program: Awaitable[Any], observer: Callable[[Handle[Any]], None]) -> Handle[Any]:
        task = Task(program, copy_context(), self.current, observer)
        self.tasks += 1
        self._requeue(task)
        return task

    def scope(self) -> Scope:
        return CountedScope(self.current)

    def cancel_again(self, cancellation: BaseException) -> None:
        if self.current is not None and self.current.requests:
            self.current.owed += 1

    def launch(self, program: Awaitable[Any], context: Context, observer: Callable[[Any], None]) -> Task:
        """Start a program that has no parent, and run it up to its first wait."""
        task = Task(program, context, None, observer)
        self.tasks += 1
        self._take_turn(task, None)
        return task

    def must_yield(self) -> bool:
        self.streak += 1
        return self.streak >= STREAK_MAX

    def run_ready(self) -> None:
        """Resume those that are ready now. Those that they make ready wait for the next pass."""
        batch: list[Any] = self.ready
        self.ready = []
        index = 0
        try:
            for index in range(len(batch)):
                token = cast(Token, batch[index])
                put(batch, index, None)
                if type(token) is not TaskToken:
                    token._resume()
                elif token.op is _TURN:
                    self._take_turn(cast(TaskToken, token).task, token.cancellation)
                elif cast(TaskToken, token).task.token is token:
                    self._step(cast(TaskToken, token).task, None)
                if token.error is None and token.cancellation is None and unshared(token):
                    token.value = token.owner = None
                    token.yielded = token.settled = False
                    self.spare = token  # Nobody can tell it from a new one.
        except BaseException:  # asyncio lets KeyboardInterrupt and SystemExit out of its tasks.
            self.ready[:0] = batch[index + 1 :]
            raise
        finally:
            self.spare = None

    def suspend(self, op: Op[Any]) -> Any:
        return self._token_for(self.current, op)

    def _token_for(self, task: Any, op: Any) -> TaskToken:
        if type(self.spare) is TaskToken:
            token, self.spare = cast(TaskToken, self.spare), None
            token.op = op
        else:
            token = TaskToken.__new__(TaskToken)
            token._bind(op)
            token.scheduler = self
        token.task = task
        return token

    def _requeue(self, task: Task) -> None:
        token = task.token = self._token_for(task, _TURN)
        token.settle(None, None)

    def _step(self, task: Task, error: BaseException | None) -> None:
        task.token = None
        self.streak = 0
        outer, self.current = self.current, task
        yielded = resume(self, task.coroutine, task.context, error)
        self.current = outer
        if type(yielded) is TaskToken:
            task.token = cast(TaskToken, yielded)
            if task.token.owner is None:
                self.begin(task.token)
        elif yielded is None:  # asyncio.sleep(0)
            self._requeue(task)
        else:
            return self._stopped(task, yielded)
        task.interrupting = 0
        if task.owed:
            task._interrupt(task.token)  # type: ignore[arg-type]

    def _stopped(self, task: Task, yielded: Any) -> None:
        if type(yielded) is Ended:
            self._finish(task, cast(Ended, yielded).value, cast(Ended, yielded).error)
        else:
            found = type(yielded).__name__
            self._step(task, RuntimeError(f"a taktio program awaited a {found}; {_ASYNCIO_ADVICE}"))

    def _take_turn(self, task: Task, cancellation: BaseException | None) -> None:
        if task.started:
            self._step(task, cancellation)
            return
        task.started = True
        if task.coroutine.cr_await is not None:
            twice = RuntimeError("this coroutine is already running; call its function again for each run")
            self._finish(task, None, twice)
        elif task.owed:
            discard(task.coroutine)
            self._finish(task, None, CancelledError())
        else:
            self._step(task, None)

    def _finish(self, task: Task, value: Any, error: BaseException | None) -> None:
        if type(error) is RuntimeError and error.args == ("no running event loop",):
            error.args = (f"no running event loop; {_ASYNCIO_ADVICE}",)
        self.tasks -= 1
        task.coroutine = task.context = task.token = None
        task.finish(value, error)


_TURN: Op[None] = Op()  # What a task waits for when it only waits for its turn.
