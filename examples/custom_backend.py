"""A backend that serves one new operation in batches, and leaves the rest to a built-in one."""

from asyncio import CancelledError
from dataclasses import dataclass

from taktio import Backend, Completion, Exec, Op, Token, gather, open_backend, ops
from taktio.testing import check_backend


@dataclass(frozen=True)
class Square(Op[int]):
    number: int


class Batching(Backend):
    def __init__(self) -> None:
        self.batches: list[int] = []
        self._inner = open_backend()
        self._queued: dict[Token, None] = {}
        self._cancelled: list[Completion] = []

    def submit(self, token: Token) -> None:
        if isinstance(token.op, Square):
            self._queued[token] = None
        else:
            self._inner.submit(token)

    def poll(self, timeout: float | None) -> list[Completion]:
        done, self._cancelled = self._cancelled, []
        if self._queued:  # All that the programs asked for in one tick: one call to a GPU, say.
            self.batches.append(len(self._queued))
            done += [Completion(token, token.op.number**2) for token in self._queued]
            self._queued.clear()
        return done + self._inner.poll(0 if done else timeout)

    def cancel(self, token: Token) -> None:
        if token in self._queued:
            del self._queued[token]
            self._cancelled.append(Completion(token, error=CancelledError()))
        else:
            self._inner.cancel(token)

    def close(self) -> None:
        self._inner.close()


if __name__ == "__main__":
    with Batching() as backend:
        print(Exec(gather(Square(2), Square(3), Square(4), ops.Sleep(0.001)), backend=backend))
        print("batches:", backend.batches)
    check_backend(Batching)
    print("it conforms")
