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

_CANDIDATES_MAX = 256  # For a reworded call. Comparing each with all would be quadratic.


class NestedRecord(Struct, array_like=True, gc=False):
    """A step, model call, tool call, approval or child run inside a step. See docs/store-format.md."""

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
    detail: bytes | None = None  # An approval's id and question, or the key of an unknown outcome.
    answer: AnswerRecord | None = None
    failed_attempt: int = 0  # A later attempt at the outer step than this one performs it again.

    @property
    def is_finished(self) -> bool:
        return self.outcome in ("ok", "error")

    @property
    def is_unsafe(self) -> bool:
        """Whether it has started, and must not start again unasked."""
        return bool(self.starts and not self.idempotent and self.outcome != "parked")

    def wait(self, run_id: str, step: int, decode: Callable[[bytes], Any]) -> Wait:
        """What a person is shown while it `waits`."""
        place, detail = f"{step}.{self.number}", decode(self.detail or b"")
        if self.kind == "approval":
            id, question = detail[0] or place, detail[1]
            return Wait(run_id, id, "approval", step, question, self.started, self.due, None, self.number)
        return Wait(run_id, place, "unknown", step, self.label, self.started, None, detail, self.number)


class Recall:
    """The records of a step's earlier starts that this one has not yet asked for."""

    def __init__(self, records: Iterable[NestedRecord], attempt: int) -> None:
        self.unclaimed: dict[int, NestedRecord] = {}
        self.displaced: set[tuple[int, bytes]] = set()  # Calls whose records went to other wordings.
        self._indexes: dict[Hashable, OrderedDict[int, NestedRecord]] = defaultdict(OrderedDict)
        self._children: dict[int, list[NestedRecord]] = defaultdict(list)
        self._unsafe: Counter[str] = Counter()
        records = list(records)
        for record in records:
            if record.failed_attempt not in (0, attempt):
                record.outcome = record.value = record.answer = None
                record.starts = record.failed_attempt = 0
        # A try that came to nothing must not stand before the one that took its place.
        for record in sorted(
            records, key=lambda r: (r.idempotent and not (r.is_finished or r.answer), r.number)
        ):
            self.unclaimed[record.number] = record
            self._children[record.parent].append(record)
            self._unsafe[record.label] += record.is_unsafe
            for key in _keys(record):
                self._indexes[key][record.number] = record

    def exact(self, asked: NestedRecord) -> NestedRecord | None:
        return next(iter(self._indexes.get(_keys(asked)[0], {}).values()), None)

    def reworded(self, asked: NestedRecord) -> NestedRecord | None:
        """The recorded model call that `asked` clearly stands for."""
        if (wording := asked.wording) is None:
            return None
        found = next(filter(None, map(self._indexes.get, _keys(asked)[1:])), OrderedDict())
        scored = [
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
            r.digest == first.digest or (first.ended or r.started + 1) <= r.started for r in rivals
        )
        return first if is_clear else None

    def has_unsafe(self, label: str) -> bool:
        """Whether an unsafe effect of this name is on record, and has not been asked for again."""
        return self._unsafe[label] > 0

    def claim(self, record: NestedRecord) -> None:
        if self.unclaimed.pop(record.number, None) is not None:
            self._unsafe[record.label] -= record.is_unsafe
            for key in _keys(record):
                del self._indexes[key][record.number]

    def claim_within(self, record: NestedRecord) -> None:
        """A record's outcome is known, so nothing inside it will be asked for."""
        for child in self._children.pop(record.number, ()):
            self.claim(child)
            self.claim_within(child)


def _keys(record: NestedRecord) -> list[Hashable]:
    """Where a record is indexed, from the closest match to the loosest."""
    keys: list[Hashable] = [(record.parent, record.kind, record.label, record.digest)]
    if (wording := record.wording) is not None:
        shape, said = (record.parent, wording.shape), wording.said
        keys += [(shape, said.whole, wording.system.whole), (shape, "whole", said.whole)]
        keys += [(shape, "figures", said.figures)]
    return keys
