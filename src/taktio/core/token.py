"""One wait of one program, and the rule that settles a cancellation.

A token is an object, not a number, so it cannot be reused: whoever could still complete it
holds it alive. It settles once, and every later completion is ignored.

Cancelling is a request. The last completion decides what the program sees:

    the operation stopped or failed             the cancellation is raised
    it succeeded, and `Op.undo` took it back    the cancellation is raised
    it succeeded, and cannot be taken back      its result; the next await is cancelled
"""

from __future__ import annotations

from asyncio import CancelledError
from typing import TYPE_CHECKING, Any

from taktio.core.fiber import Pause
from taktio.core.inline import compiled

if TYPE_CHECKING:
    from taktio.core.op import Op


class Token(Pause):
    """An operation in flight. A backend is given one, and names it in each `Completion`.

    Attributes:
        op: The operation to perform.
        repeats: Whether the backend may complete it many times, with `more=True`.
    """

    def _bind(self, op: Op[Any]) -> None:
        self.op = op
        self.yielded = False
        self.settled = False
        self.repeats = False  # Whether the backend may complete it many times.
        self.index = -1  # Its place in a loop's table, while a backend has it.
        self.withdrawn = False  # Whether that backend has been asked to cancel it.
        self.ticket = 0  # The built-in backends' number for it.
        if not compiled():
            self.value: Any = None
            self.error: BaseException | None = None
            self.cancellation: BaseException | None = None
            self.owner: Any = None  # Whoever will settle it; `owner.withdraw(token)` asks them to hurry.
            self.job: Any = None  # The built-in backends' record of it.

    def settle(self, value: Any, error: BaseException | None) -> None:
        if self.settled:
            return
        self.settled = True
        self.value = value
        self.error = error
        if self.cancellation is not None:
            self._take_back()
        self._wake()

    def interrupt(self, cancellation: BaseException) -> None:
        """Ask for the wait to end with `cancellation`."""
        self.cancellation = cancellation
        if self.settled:
            self._take_back()
        else:
            self.owner.withdraw(self)

    def _result(self) -> Any:
        if self.settled and self.error is None and self.cancellation is None:
            return self.value  # `outcome`, for the commonest case.
        return self.outcome()

    def outcome(self) -> Any:
        if not self.settled:
            raise RuntimeError(
                f"a program waiting on {self.op!r} was resumed by something other than its loop"
            )
        if self.error is None:
            if self.cancellation is not None:
                self._postpone()
            return self.value
        error = self.error if self.cancellation is None else self.cancellation
        self.error = self.cancellation = None  # The traceback is about to refer to this token.
        raise error

    def _take_back(self) -> None:
        if self.error is None and self.op.undo(self.value):
            self.value = None
            self.error = self.cancellation

    def _wake(self) -> None:
        """Arrange for the waiter to be resumed. Never resumes it here."""

    def _resume(self) -> None:
        """Run the waiter. A scheduler calls this for each token in its ready queue."""

    def _postpone(self) -> None:
        """The result is being delivered, so cancel the waiter's next await instead."""

    def _progress(self, value: Any, error: BaseException | None) -> None:
        """Take a completion that is not the last. Only for a token that `repeats`."""

    def close(self) -> None:
        """The coroutine was closed while it waited here."""
        if self.settled or self.owner is not None:
            self.interrupt(CancelledError())

    def throw(self, error: Any, *_: object) -> None:
        self.close()
        raise error

    def wait(self) -> Any:
        """The iterator that an `__await__` method returns to wait for this token."""
        return self

    def __repr__(self) -> str:
        return f"<Token {'settled' if self.settled else 'waiting'} {self.op!r}>"
