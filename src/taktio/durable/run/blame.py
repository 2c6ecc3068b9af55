"""Which of the requests inside a step that has failed another try at it performs again."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile
from math import inf
from typing import Any

from taktio.durable.errors import related
from taktio.durable.run.recall import NestedRecord


class Failures:
    """The errors and the HTTP requests that have failed in one start of a step."""

    def __init__(self) -> None:
        self._records: dict[int, tuple[object, list[int]]] = {}  # An error fails each step that it leaves.

    def __bool__(self) -> bool:
        return bool(self._records)

    def note(self, sign: object, record: Any) -> None:
        """If a step ends with this error, or with one about this request, then that record is to blame."""
        self._records.setdefault(id(sign), (sign, []))[1].append(record.number)

    def blamed(self, error: Exception, inside: Iterable[NestedRecord]) -> list[NestedRecord]:
        """Those whose failure ended the step, and those that it or a timeout that escaped had cancelled.

        If none failed, the step did not like an outcome, so that is all that came after its last effect.
        """
        records = sorted([each for each in inside if each.kind != "patch"], key=lambda each: -each.number)
        errors = related(error, causes=True)
        signs = [*errors, *[held for each in errors for held in vars(each).values()]]
        failed = {n for sign in signs if id(sign) in self._records for n in self._records[id(sign)][1]}
        fatal = [each for each in records if each.number in failed]
        refused = {each.digest for each in fatal if each.kind == "model"}  # An SDK tries several times.
        blamed = fatal + [each for each in records if each.digest in refused and each.has_failed]
        blamed += [
            each for each in takewhile(lambda each: each.outcome != "ok", records) if each.kind == "model"
        ]
        first = min([each.ended or inf for each in fatal], default=inf)
        since = -inf if any(isinstance(each, TimeoutError) for each in errors) else first
        cut = [r for r in records if r.outcome == "cancelled" and r.idempotent and (r.ended or 0) >= since]
        cut += _unanswered(records, min([each.started for each in fatal], default=inf))
        return cut + (blamed or list(takewhile(_is_harmless, records)))


def _is_harmless(record: NestedRecord) -> bool:
    return not record.has_effect and record.kind not in ("approval", "child")


def _unanswered(records: list[NestedRecord], before: float) -> list[NestedRecord]:
    """The model calls that failed, unless a fallback answered or they ended `before` the fatal one began."""
    calls = [each for each in records if each.kind == "model"]
    answered: dict[int, float] = {}
    for each in calls:
        if each.outcome == "ok":
            answered[each.follows] = max(each.started, answered.get(each.follows, -inf))
    return [
        r for r in calls if r.has_failed and (r.ended or inf) > max(before, answered.get(r.follows, -inf))
    ]
