"""What a step recorded inside itself, and which of those records a rerun of it is asking for.

Tasks and threads arrive in any order, so a request is matched by its parent, name, arguments and count.
A record is `claimed` once this start of the step has asked for it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any

from msgspec import Struct

from taktio.durable.records import AnswerRecord, Wait
from taktio.durable.wording import Wording

MODEL_CALLS = "ask", "model"
LARGE_BYTES = 4096
STORED = b""  # Stands for a large value that is left in the store. No encoding is empty.
_CANDIDATES_MAX = 256  # For a reworded call. Comparing each with all would be quadratic.


class NestedRecord(Struct, array_like=True, gc=False):
    """What a step asked for inside itself. See docs/reference/store-format.md."""

    number: int
    parent: int
    kind: str
    label: str
    digest: bytes
    idempotent: bool
    started: float
    wording: Wording | None = None
    version: int = 0  # Threads may deliver a record's states out of order. The greatest stands.
    starts: int = 0
    ended: float | None = None
    outcome: str | None = None
    value: bytes | None = None
    tokens: int = 0
    cost: float = 0.0
    waits: bool = False  # For a person.
    due: float | None = None
    detail: bytes | None = None  # An approval's id and question, or an unknown outcome's key and call.
    answer: AnswerRecord | None = None
    failed_attempt: int = 0  # A later attempt at the outer step than this one performs it again.
    caller: bytes = b""  # Tells it from equal steps: see `callers`.
    ordinal: int = 0  # Among equal requests. It goes into the idempotency key.
    tries: int = 1  # Those of a `Retry` inside the step share a record.

    @property
    def is_finished(self) -> bool:
        return self.outcome in ("ok", "error")

    @property
    def is_unsafe(self) -> bool:
        """Whether it has started, and must not start again unasked."""
        return bool(self.starts and not self.idempotent and self.outcome != "parked")

    def forget(self) -> None:
        """Have it performed again."""
        self.outcome = self.value = self.answer = None
        self.starts = self.failed_attempt = 0

    def wait(self, run_id: str, step: int, decode: Callable[[bytes], Any]) -> Wait:
        """What a person is shown while it `waits`."""
        place, detail = f"{step}.{self.number}", decode(self.detail or b"")
        if self.kind == "approval":
            id, question = detail[0] or place, detail[1]
            return Wait(run_id, id, "approval", step, question, self.started, self.due, None, self.number)
        key, text = detail
        return Wait(run_id, place, "unknown", step, text, self.started, None, key, self.number)


class Recall:
    """The records of a step's earlier starts that this one has not yet asked for."""

    def __init__(self, records: Iterable[NestedRecord], attempt: int) -> None:
        self.unclaimed: dict[int, NestedRecord] = {}
        self._displaced: set[Hashable] = set()  # Requests whose records went to others.
        self._indexes: dict[Hashable, OrderedDict[int, NestedRecord]] = defaultdict(OrderedDict)
        self._children: dict[int, list[NestedRecord]] = defaultdict(list)
        self._unsafe: Counter[str | bytes] = Counter()  # By name, and by arguments.
        self._steps: Counter[str] = Counter()  # Steps and tool calls, by name.
        self._latest = 0.0  # When the last record began that is not a model call.
        self.rewordings: set[Hashable] = set()
        self._has_guessed = False
        self._asked = 0.0  # When a person was asked the latest question that has been claimed.
        self._by_count: set[str] = set()  # Steps whose callers differ from one start to the next.
        records = list(records)
        for record in records:
            if record.failed_attempt not in (0, attempt):
                record.forget()
        self.offer(records)

    @property
    def is_spent(self) -> bool:
        """Whether every request from now on is new, as all are on a step's first start."""
        return not (self.unclaimed or self._displaced)

    def offer(self, records: list[NestedRecord]) -> None:
        """Let these be claimed."""
        # A try that came to nothing must not stand before the one that took its place.
        for record in sorted(
            records, key=lambda r: (r.idempotent and not (r.is_finished or r.answer), r.number)
        ):
            self.unclaimed[record.number] = record
            self._children[record.parent].append(record)
            self._count(record, 1)
            if record.kind not in MODEL_CALLS:
                self._latest = max(self._latest, record.started)
            for key in _keys(record):
                self._indexes[key][record.number] = record

    def take(self, asked: Any, may_guess: bool) -> NestedRecord | None:
        """Claim the record of a request. One that is only alike will do if it `may_guess`, or did before."""
        record: Any = self._first(_keys(asked)[0])
        if record is None and self.is_displaced(asked):
            return None
        if record is None and (record := self.equal(asked)) is not None:
            if not (may_guess or asked.label in self._by_count):
                return None
            self._by_count.add(asked.label)
            self._displaced.add(_keys(record)[0])
        elif record is None:
            if (record := self.reworded(asked)) is None:
                return None
            texts = asked.wording.exact, record.wording.exact
            if not (may_guess or texts in self.rewordings):
                return None
            self.rewordings.add(texts)
            self._displaced.add(_keys(record)[0])
            self._has_guessed |= texts[0] != texts[1]
        self._claim(record)
        if record.kind == "approval":
            self._asked = max(self._asked, record.started)
        if not record.is_finished:
            record.digest, record.wording, record.caller = asked.digest, asked.wording, asked.caller
        return record  # type: ignore[no-any-return]

    def is_displaced(self, asked: NestedRecord) -> bool:
        """Whether its record went to another request, by a guess that has now proved wrong."""
        return _keys(asked)[0] in self._displaced

    def equal(self, asked: NestedRecord) -> NestedRecord | None:
        """The next record of a step with that name and those arguments, whoever its caller was."""
        return self._first(_keys(asked)[1]) if asked.kind == "step" else None

    def _first(self, key: Hashable) -> NestedRecord | None:
        return next(iter(self._indexes.get(key, {}).values()), None)

    def reworded(self, asked: NestedRecord) -> Any:
        """The recorded model call that `asked` clearly stands for, or None."""
        if (wording := asked.wording) is None or not self.unclaimed:
            return None
        found = next(filter(None, map(self._indexes.get, _keys(asked)[1:])), OrderedDict())
        scored: list[tuple[Any, Any]] = [
            (likeness, record)
            for record in islice(found.values(), _CANDIDATES_MAX)
            if record.wording and (likeness := wording.likeness(record.wording, is_alone=len(found) == 1))
        ]
        if not scored:
            return None
        best = max(likeness for likeness, _ in scored)
        first, *rivals = [record for likeness, record in scored if likeness == best]
        # Calls that were made one after another are asked for in that order again.
        is_clear = all(
            r.wording.exact == first.wording.exact
            and (r.digest == first.digest or (first.ended or r.started + 1) <= r.started)
            for r in rivals
        )
        # Other words may be another question. To ask costs a call, and can do harm only if the step went on
        # from the recorded reply to something that is on record too.
        is_meant = best[0] or (wording.exact, first.wording.exact) in self.rewordings
        return first if is_clear and (is_meant or self._latest >= first.started) else None

    def strays(self, asked: NestedRecord) -> bool:
        """Whether a new request could be a recorded one that has changed, and so must not be performed.

        That is an unsafe effect with another's name or arguments; or any, if it may follow a mistaken reply.
        """
        if self._has_guessed and self._steps[asked.label]:
            return True
        return not asked.idempotent and bool(self._unsafe[asked.label] or self._unsafe[asked.digest])

    def difference(self, asked: NestedRecord) -> tuple[str, str]:
        """What is on record and what was asked for, in words, if it `strays`."""
        if self._steps[asked.label]:
            return asked.label, f"{asked.label} with other arguments"
        return "a step with another name and the same arguments", asked.label

    def _count(self, record: NestedRecord, change: int) -> None:
        self._steps[record.label] += change * (record.kind in ("step", "tool"))
        for key in record.label, record.digest:
            self._unsafe[key] += change * record.is_unsafe

    def _claim(self, record: NestedRecord) -> None:
        if self.unclaimed.pop(record.number, None) is not None:
            self._count(record, -1)
            for key in _keys(record):
                del self._indexes[key][record.number]

    def went_further(self) -> bool:
        """Whether an earlier start got past the place where this one is.

        A model call that came to nothing is no sign of that, nor is a harmless request that a person has
        since been asked after: such records may never be claimed.
        """
        return any(
            each.is_unsafe
            or ((each.is_finished or each.kind not in MODEL_CALLS) and each.started >= self._asked)
            for each in self.unclaimed.values()
        )

    def claim_within(self, record: NestedRecord) -> None:
        """A record's outcome is known, so nothing inside it will be asked for."""
        for child in self._children.pop(record.number, ()):
            self._claim(child)
            self.claim_within(child)


def _keys(record: NestedRecord) -> list[Hashable]:
    """Where a record is indexed, from the closest match to the loosest."""
    keys: list[Hashable] = [(record.parent, record.kind, record.label, record.digest, record.caller)]
    if record.kind == "step":
        keys.append((record.parent, record.label, record.digest))
    elif (wording := record.wording) is not None:
        shape, said = (record.parent, wording.shape), wording.said
        keys += [(shape, said.whole, wording.system.whole), (shape, "whole", said.whole)]
        keys += [(shape, "figures", said.figures)]
    return keys
