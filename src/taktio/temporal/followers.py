"""Finding the operation that a ticket names.

Operations hold closures, connections and keys, so they never travel. Usually this process is the one that
steps the program, and has the operation at hand. If not, it steps a copy, with outcomes from the workflow.
"""

from __future__ import annotations

import asyncio
from typing import Any

from temporalio.client import WorkflowHandle

from taktio.durable.errors import diverged
from taktio.durable.replay import Replay
from taktio.temporal import messages
from taktio.temporal.connection import first_input
from taktio.temporal.hosting import STEPPED, new_replay
from taktio.temporal.messages import Ticket, Turn, unpack


class Follower:
    def __init__(self, handle: WorkflowHandle[Any, Any]) -> None:
        self._handle = handle
        self._replay: Replay | None = None
        self._catching_up = asyncio.Lock()

    async def operation(self, ticket: Ticket) -> Any:
        """None if the program has had that step's outcome already."""
        for replay in (self._replay, STEPPED.get(self._handle.run_id or "")):
            if replay is not None and (op := _named(replay, ticket)) is not None:
                return op
        async with self._catching_up:
            replay = self._replay or await self._begin()
            while (op := _named(replay, ticket)) is None:
                turns = unpack(await self._handle.query(messages.TURNS, replay.turn), list[Turn])
                if not turns:
                    break
                for turn in turns:
                    _follow(replay, turn)
            if op is None and (token := replay.open.get(ticket.number)) is not None:
                raise diverged(replay.run_id, ticket.number, ticket.label, f"another {token.job.label}")
            return op

    def close(self) -> None:
        if self._replay is not None:
            self._replay.abandon()

    async def _begin(self) -> Replay:
        self._replay = new_replay(self._handle.id, await first_input(self._handle))
        self._replay.catch_up([])
        return self._replay


def _named(replay: Replay, ticket: Ticket) -> Any:
    token = replay.open.get(ticket.number)
    fits = token is not None and (token.job.label, token.job.digest) == (ticket.label, ticket.digest)
    return token.op if token is not None and fits else None


def _follow(replay: Replay, turn: Turn) -> None:
    if turn.number not in replay.open:
        raise diverged(replay.run_id, turn.number, "an outcome", "nothing")
    entry = replay.open[turn.number].job
    entry.outcome, entry.value, entry.tokens, entry.cost = turn.outcome, turn.value, turn.tokens, turn.cost
    replay.settle(entry)
    replay.fresh.clear()
    replay.withdrawn.clear()
