"""Runs programs as tasks, one step at a time. What happens to their operations is a subclass's job."""

from __future__ import annotations

from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from typing import Any, Protocol

from taktio.core.fiber import Returned, resume
from taktio.core.handle import Handle, as_coroutine, discard
from taktio.core.host import Host, Scope
from taktio.core.op import Op
from taktio.core.token import Token

_ASYNCIO_ADVICE = (
    "asyncio's awaitables need asyncio: wrap the call as `await ops.Call(function, *args)`, "
    "or run the program with `await taktio.aio.Exec(program)`"
)


class TaskToken(Token):
    """A token that one of a scheduler's own tasks waits on."""

    __slots__ = ("scheduler", "task")

    def _wake(self) -> None:
        self.scheduler.ready.append(self)

    def _resume(self) -> None:
        task = self.task
        if task.token is self:
            self.scheduler._step(task)

    def _postpone(self) -> None:
        self.task.owed = self.task.interrupting

    def _attach(self, scheduler: Scheduler, task: Task) -> None:
        self.scheduler = scheduler
        self.task = task


class Task(Handle[Any]):
    """A program on a scheduler. Cancellation is counted as in asyncio, so that scopes can nest."""

    __slots__ = ("context", "coroutine", "interrupting", "owed", "requests", "started", "token")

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


class Cancellable(Protocol):
    def cancel(self) -> object: ...
    def cancelling(self) -> int: ...
    def uncancel(self) -> int: ...


class CountedScope:
    """A scope in a task that counts its cancellations: taktio's or asyncio's."""

    __slots__ = ("_before", "_cancelled", "_task")

    def __init__(self, task: Cancellable) -> None:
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
    __slots__ = ("current", "ready", "tasks")

    def __init__(self) -> None:
        self.ready: list[Token] = []
        self.current: Task | None = None
        self.tasks = 0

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
        return CountedScope(self.current)  # type: ignore[arg-type]

    def launch(self, program: Awaitable[Any], context: Context, observer: Callable[[Any], None]) -> Task:
        """Start a program that has no parent, and run it up to its first wait."""
        task = Task(program, context, None, observer)
        self.tasks += 1
        self._step(task)
        return task

    def run_ready(self) -> None:
        """Resume those that are ready now. Those that they make ready wait for the next pass."""
        batch = self.ready
        self.ready = []
        done = 0
        try:
            for token in batch:
                done += 1
                token._resume()
        except BaseException:  # asyncio lets KeyboardInterrupt and SystemExit out of its tasks.
            self.ready[:0] = batch[done:]
            raise

    def _token_for(self, task: Any, op: Any) -> TaskToken:
        token = TaskToken.__new__(TaskToken)
        token._bind(op)
        token._attach(self, task)
        return token

    def _requeue(self, task: Task) -> None:
        token = task.token = self._token_for(task, _TURN)
        token.settle(None, None)

    def _step(self, task: Task) -> None:
        error: BaseException | None = None
        if not task.started:
            task.started = True
            error = _reason_not_to_start(task)
            if error is not None:
                self._finish(task, None, error)
                return
        elif task.token is not None and task.token.op is _TURN:
            error = task.token.cancellation
        task.token = None
        while True:
            outer, self.current = self.current, task
            try:
                yielded = resume(self, task.coroutine, task.context, error)
            except BaseException as failure:
                self.current = outer
                self._finish(task, None, failure)
                return
            self.current = outer
            if type(yielded) is TaskToken:
                token = task.token = yielded
                if token.owner is None:
                    self.begin(token)
            elif type(yielded) is Returned:
                returned = yielded
                self._finish(task, returned.value, None)
                return
            elif yielded is None:  # asyncio.sleep(0)
                self._requeue(task)
            else:
                error = RuntimeError(
                    f"a taktio program awaited a {type(yielded).__name__}; {_ASYNCIO_ADVICE}"
                )
                continue
            task.interrupting = 0
            if task.owed:
                task._interrupt(task.token)  # type: ignore[arg-type]
            return

    def _finish(self, task: Task, value: Any, error: BaseException | None) -> None:
        if type(error) is RuntimeError and error.args == ("no running event loop",):
            error.args = (f"no running event loop; {_ASYNCIO_ADVICE}",)
        self.tasks -= 1
        task.coroutine = task.context = task.token = None
        task.finish(value, error)


def _reason_not_to_start(task: Task) -> BaseException | None:
    if task.coroutine.cr_await is not None:
        return RuntimeError("this coroutine is already running; call its function again for each run")
    if task.owed:
        discard(task.coroutine)
        return CancelledError()
    return None


class _Turn(Op[None]):
    """What a task waits for when it only waits for its turn."""

    __slots__ = ()


_TURN = _Turn()
