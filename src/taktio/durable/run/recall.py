"""What a step recorded inside itself, and which of those records a rerun of it is asking for.

Tasks and threads arrive in any order, so a request is matched by its parent, name, arguments and count.
A record is `claimed` once this start of the step has asked for it.
"""

from __future__ import annotations

from bisect import bisect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Any

from msgspec import Struct

from taktio.durable.records import AnswerRecord, Wait
from taktio.durable.wording import Wording

MODEL_CALLS = "ask", "model"
LARGE_BYTES = 4096
STORED = b""  # Stands for a large value that is left in the store. No encoding is empty.
_CANDIDATES_MAX = 256  # For a reworded call. Comparing each with all would be quadratic.
_TOGETHER_SECONDS = 0.02  # Requests that begin so close were made side by side.
_started = attrgetter("started")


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
    call_id: bytes = b""  # A digest of the model's id for a tool call.
    follows: int = 0  # The record whose result its task had last been given.
    is_keyed: bool = False  # Whether it is idempotent, and has read its key.
    lasted: float = 0.0  # If it was cancelled, for how long that start of the outer step had gone on.

    @property
    def is_finished(self) -> bool:
        return self.outcome in ("ok", "error")

    @property
    def is_unsafe(self) -> bool:
        """Whether it has started, and must not start again unasked."""
        return bool(self.starts and not self.idempotent and self.outcome != "parked")

    @property
    def has_effect(self) -> bool:
        """Whether to perform it under other arguments, and so under another key, could repeat an effect."""
        return self.is_unsafe or self.is_keyed

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("error", "dropped")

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
        self._keyed: Counter[str] = Counter()
        self._steps: Counter[str] = Counter()  # Steps and tool calls, by name.
        self._latest = 0.0  # When the last record began that is not a model call.
        self._went_on = 0.0  # When the last began that came to something.
        self.rewordings: set[Hashable] = set()
        self._has_guessed = False
        self._asked = 0.0  # When a person was asked the latest question that has been claimed.
        # Requests whose callers, or what they follow, differ from one start to the next.
        self._varying: set[Hashable] = set()
        self._has_answered = False
        records = list(records)
        for record in records:
            if record.failed_attempt not in (0, attempt):
                record.forget()
        self.offer(records)
        # By what they follow, the effects and questions in the order that they began. A later try at the step
        # has none, as it is to go another way.
        self._effects: dict[int, list[NestedRecord]] = defaultdict(list)
        for record in sorted(records, key=_started) if attempt == 1 else ():
            if record.has_effect or record.kind == "approval":
                self._effects[record.follows].append(record)

    @property
    def is_spent(self) -> bool:
        """Whether every request from now on is new, as all are on a step's first start."""
        return not (self.unclaimed or self._displaced)

    def offer(self, records: list[NestedRecord]) -> None:
        """Let these be claimed."""
        for record in records:
            if record.is_finished or record.has_effect or record.kind == "approval":
                self._went_on = max(self._went_on, record.started)

        def is_void(record: NestedRecord) -> bool:  # It must not stand before the try that took its place.
            return record.idempotent and not (record.is_finished or record.answer or self.went_past(record))

        for record in sorted(records, key=lambda record: (is_void(record), record.number)):
            self.unclaimed[record.number] = record
            self._children[record.parent].append(record)
            self._count(record, 1)
            if record.kind not in MODEL_CALLS:
                self._latest = max(self._latest, record.started)
            for key in _keys(record):
                self._indexes[key][record.number] = record

    def take(self, asked: Any, may_guess: bool) -> NestedRecord | None:
        """Claim the record of a request. One that is only alike will do if it `may_guess`, or did before."""
        record: Any = self._first([_closest(asked)])
        if record is None and (self.is_displaced(asked) or self.is_mismatched(asked)):
            return None
        if record is None and (record := self.equal(asked)) is not None:
            is_same_caller = self.is_same_caller(asked, record)
            varying = (
                is_same_caller,
                None if asked.call_id and asked.call_id == record.call_id else asked.label,
            )
            if not (may_guess or varying in self._varying):
                return None
            self._varying.add(varying)
            if not is_same_caller:
                self._displaced.add(_identity(record))
        elif record is None:
            if (record := self.reworded(asked)) is None:
                return None
            texts = asked.wording.exact, record.wording.exact
            if not (may_guess or texts in self.rewordings):
                return None
            self.rewordings.add(texts)
            self._displaced.add(_identity(record))
            self._has_guessed |= texts[0] != texts[1]
        self._claim(record)
        if record.kind == "approval":
            self._asked = max(self._asked, record.started)
            self._has_answered |= record.waits and record.answer is not None
        if not record.is_finished:
            record.digest, record.wording = asked.digest, asked.wording
            record.caller, record.call_id, record.follows = asked.caller, asked.call_id, asked.follows
        return record  # type: ignore[no-any-return]

    def is_same_caller(self, asked: NestedRecord, record: NestedRecord) -> bool:
        """Whether they differ only in what they follow."""
        return _identity(asked) == _identity(record)

    def is_displaced(self, asked: NestedRecord) -> bool:
        """Whether its record went to another request, by a guess that has now proved wrong."""
        return _identity(asked) in self._displaced and not self._first([_identity(asked)])

    def is_mismatched(self, asked: NestedRecord) -> bool:
        """Whether it has one record's call id and another's context, as when two agents swapped replies."""
        if not asked.call_id or self._first([_identity(asked)]):
            return False
        return all(self._first([key]) for key in _by_caller(asked))

    def equal(self, asked: NestedRecord) -> NestedRecord | None:
        """The next record with that name and those arguments, whose caller is the most like this one's."""
        return self._first(_equals(asked))

    def _first(self, keys: list[Hashable]) -> NestedRecord | None:
        return next(iter(self._found(keys).values()), None)

    def _found(self, keys: list[Hashable]) -> dict[int, NestedRecord]:
        return next(filter(None, map(self._indexes.get, keys)), {})

    def reworded(self, asked: NestedRecord) -> Any:
        """The recorded model call that `asked` clearly stands for, or None."""
        if (wording := asked.wording) is None or not self.unclaimed:
            return None
        found = self._found(_alikes(asked))
        scored: list[tuple[Any, Any]] = [
            (likeness, record)
            for record in islice(found.values(), _CANDIDATES_MAX)
            if record.wording and (likeness := wording.likeness(record.wording, is_alone=len(found) == 1))
        ]
        if not scored:
            return None
        best = max(likeness for likeness, _ in scored)
        likeliest = [record for likeness, record in scored if likeness == best]
        if len({record.wording.exact for record in likeliest}) > 1:
            return None
        first, *rivals = [record for record in likeliest if record.follows == asked.follows] or likeliest
        # Calls that were made one after another are asked for in that order again.
        is_clear = all(r.digest == first.digest or (first.ended or inf) <= r.started for r in rivals)
        # Other words may be another question. To ask costs a call, and can do harm only if the step went on
        # from the recorded reply to something that is on record too.
        is_meant = best[0] or (wording.exact, first.wording.exact) in self.rewordings
        return first if is_clear and (is_meant or self._latest >= first.started) else None

    def strays(self, asked: NestedRecord) -> bool:
        """Whether a new request could be a recorded one that has changed, and so must not be performed.

        That is an unsafe effect with another's name or arguments; or any with the name of one that has read
        its key, or that may follow a mistaken reply.
        """
        if self._keyed[asked.label] or (self._has_guessed and self._steps[asked.label]):
            return True
        return not asked.idempotent and bool(self._unsafe[asked.label] or self._unsafe[asked.digest])

    def difference(self, asked: NestedRecord) -> tuple[str, str]:
        """What is on record and what was asked for, in words, if it `strays`."""
        if self._steps[asked.label]:
            return asked.label, f"{asked.label} with other arguments"
        return "a step with another name and the same arguments", asked.label

    def _count(self, record: NestedRecord, change: int) -> None:
        self._steps[record.label] += change * (record.kind in ("step", "tool"))
        self._keyed[record.label] += change * record.is_keyed
        for key in record.label, record.digest:
            self._unsafe[key] += change * record.is_unsafe

    def _claim(self, record: NestedRecord) -> None:
        if self.unclaimed.pop(record.number, None) is not None:
            self._count(record, -1)
            for key in _keys(record):
                del self._indexes[key][record.number]

    def went_further(self, answered: float) -> bool:
        """Whether an earlier start got past the place of a task whose last approval was `answered` then.

        A model call that came to nothing is no sign of that, nor is a harmless request that a person has
        since been asked after: such records may never be claimed.
        """
        return any(
            each.has_effect
            or ((each.is_finished or each.kind not in MODEL_CALLS) and each.started >= self._asked)
            for each in self.unclaimed.values()
            if each.started >= answered
        )

    def went_past(self, record: NestedRecord) -> bool:
        """Whether a request came to nothing and the step went on without it, as a rerun then must."""
        return record.outcome in ("cancelled", "dropped") and self._went_on >= (record.ended or inf)

    def effects_during(self, record: NestedRecord) -> list[NestedRecord]:
        """The effects that began while a request was in flight, perhaps because the step gave up on it."""
        if not (effects := self._effects.get(record.follows)) or record.ended is None:
            return []
        first = bisect(effects, record.started + _TOGETHER_SECONDS, key=_started)
        begun = effects[first : bisect(effects, record.ended, key=_started)]
        return [each for each in begun if each.number in self.unclaimed and each.parent == record.parent]

    def undelivered(self) -> NestedRecord | None:
        """A question that a person has said yes to, if this start has come back to no answer at all."""
        if self._has_answered:  # That one may have made the others needless.
            return None
        waiting = (each for each in self.unclaimed.values() if each.waits)
        return next((each for each in waiting if each.answer and each.answer.verdict == "approved"), None)

    def claim_within(self, record: NestedRecord) -> None:
        """A record's outcome is known, so nothing inside it will be asked for."""
        for child in self._children.pop(record.number, ()):
            self._claim(child)
            self.claim_within(child)


def _keys(record: NestedRecord) -> list[Hashable]:
    """Where a record is indexed, from the closest match to the loosest."""
    return [_closest(record), *_equals(record), *_alikes(record)]


def _identity(record: NestedRecord) -> Hashable:
    return record.parent, record.kind, record.label, record.digest, record.caller, record.call_id


def _closest(record: NestedRecord) -> Hashable:
    """What it follows may vary, as in a pool of workers, so that only decides between equal records."""
    return _identity(record), 0 if record.call_id else record.follows


def _equals(record: NestedRecord) -> list[Hashable]:
    if record.kind != "step":
        return [_identity(record)]
    return [_identity(record), *_by_caller(record), (record.parent, record.label, record.digest)]


def _by_caller(record: NestedRecord) -> list[Hashable]:
    request = record.parent, record.label, record.digest
    return [(request, "id", record.call_id), (request, "context", record.caller)] if record.call_id else []


def _alikes(record: NestedRecord) -> list[Hashable]:
    if (wording := record.wording) is None:
        return []
    shape, said = (record.parent, wording.shape), wording.said
    return [
        (shape, said.whole, wording.system.whole),
        (shape, "whole", said.whole),
        (shape, "figures", said.figures),
    ]
