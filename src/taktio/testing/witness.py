"""A backend that passes everything on to another, and objects when that one breaks the contract."""

from __future__ import annotations

from taktio import Backend, Completion, Token


class Witness(Backend):
    """Stricter than a loop, which forgives a stale completion and waits for ever for a missing one."""

    def __init__(self, inner: Backend, *, seconds: float) -> None:
        self.inner = inner
        self.unsettled: set[Token] = set()
        self._seconds = seconds
        self._deadline = inner.monotonic() + seconds

    def submit(self, token: Token) -> None:
        self.inner.submit(token)
        self.unsettled.add(token)

    def poll(self, timeout: float | None) -> list[Completion]:
        left = self._deadline - self.inner.monotonic()
        if left <= 0:
            raise AssertionError(
                f"after {self._seconds:g} s, {len(self.unsettled)} tokens have no last completion"
            )
        completions = self.inner.poll(left if timeout is None else min(timeout, left))
        for completion in completions:
            if completion.token not in self.unsettled:
                raise AssertionError(f"{completion!r} came after that token's last completion")
            if not completion.more:
                self.unsettled.remove(completion.token)
        return completions

    def cancel(self, token: Token) -> None:
        self.inner.cancel(token)

    def close(self) -> None:
        self.inner.close()

    def monotonic(self) -> float:
        return self.inner.monotonic()

    def time(self) -> float:
        return self.inner.time()
