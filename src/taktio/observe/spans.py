"""The records that a timeline is drawn from, and how a token log becomes them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from taktio.observe.describing import COST, ERROR, TOKENS, Attributes

__all__ = ["Span", "Status", "read_log"]

Status = Literal["ok", "failed", "cancelled", "unfinished"]

_LINE_BYTES_MAX = 1 << 20
_GROUPS = ("program", "section")


class Span(msgspec.Struct, kw_only=True):
    """One bar of a timeline.

    Attributes:
        name: Its label.
        start: When it began, in seconds since the Unix epoch.
        end: When it ended, or was last seen.
        kind: Such as "model", "tool", "step", "process", "io" or "wait".
        branch: Its lane, such as "0.2": the third child of the first child.
        status: "ok", "failed", "cancelled" or "unfinished".
        attempt: Which try it was, from 1.
        tokens: The model tokens that it used.
        cost: What it cost, in dollars, or None if that is unknown.
        detail: Further text, shown when it is selected.
    """

    name: str
    start: float
    end: float
    kind: str = "step"
    branch: str = ""
    status: Status = "ok"
    attempt: int = 1
    tokens: int = 0
    cost: float | None = 0.0
    detail: str = ""


class _LogLine(msgspec.Struct):
    time: float
    event: str
    program: str
    token: int = 0
    parent: int | None = None
    branch: str = ""
    name: str = ""
    kind: str = ""
    count: int = 0
    tokens: int = msgspec.field(name=TOKENS, default=0)
    input_tokens: int = msgspec.field(name="gen_ai.usage.input_tokens", default=0)
    output_tokens: int = msgspec.field(name="gen_ai.usage.output_tokens", default=0)
    cost: float | None = msgspec.field(name=COST, default=None)
    error: str = msgspec.field(name=ERROR, default="")


_OWN_FIELDS = {"time", "event", "program", "token", "parent", "branch", "name", "kind", COST}


def read_log(path: str | os.PathLike[str], *, everything: bool = False) -> list[Span]:
    """The spans of a token log, in starting order. Lines that a crash or a full disk tore are skipped.

    Args:
        path: A file that `logged` wrote.
        everything: Whether to include reads and writes inside other operations, and cancelled timers.

    Raises:
        ValueError: The file holds no token log.
    """
    reader = _LogReader(everything)
    for line, fields in _lines(path):
        reader.take(line, fields)
    if not reader.programs:
        raise ValueError(f"{os.fspath(path)} holds no token log; write one with taktio.observe.logged")
    return _count_attempts(reader.finish())


def _count_attempts(spans: list[Span]) -> list[Span]:
    """Number the retries: spans that repeat the one that last failed on their branch."""
    latest: dict[tuple[str, str], Span] = {}
    for span in spans:
        before = latest.get((span.branch, span.kind))
        if before is not None and before.status == "failed" and before.name == span.name:
            span.attempt = max(span.attempt, before.attempt + 1 if before.end <= span.start else 1)
        latest[span.branch, span.kind] = span
    return spans


def _lines(path: str | os.PathLike[str]) -> Iterator[tuple[_LogLine, Attributes]]:
    with open(path, "rb") as file:
        while text := file.readline(_LINE_BYTES_MAX):
            try:
                fields = msgspec.json.decode(text.decode("utf-8-sig"))
                yield msgspec.convert(fields, _LogLine), fields
            except (ValueError, msgspec.DecodeError, RecursionError):
                continue


class _LogReader:
    def __init__(self, everything: bool) -> None:
        self.programs: dict[str, int] = {}
        self._everything = everything
        self._spans: list[tuple[str, Span]] = []
        self._open: dict[tuple[str, int | None], Span] = {}
        self._last_seen: dict[str, float] = {}
        # Each `timeout` is a Sleep on a branch of its own. It is of interest only if it ran out.
        self._timers: set[int] = set()

    def take(self, line: _LogLine, fields: Attributes) -> None:
        self.programs.setdefault(line.program, len(self.programs) + 1)
        self._last_seen[line.program] = line.time
        if line.event == "submit":
            self._submit(line, fields)
        elif line.event == "lost":
            name = f"{line.count} lines of the log were lost"
            self._spans.append((line.program, Span(name=name, start=line.time, end=line.time, kind="io")))
        elif (span := self._open.pop((line.program, line.token), None)) is not None:
            span.end = max(span.start, line.time)
            span.status = "cancelled" if line.event == "cancel" else "failed" if line.error else "ok"
            span.tokens = line.tokens + line.input_tokens + line.output_tokens
            span.cost = line.cost if span.tokens else line.cost or 0.0
            span.detail = "\n".join(filter(None, [span.detail, _detail(fields.items())]))

    def finish(self) -> list[Span]:
        for (program, _), span in self._open.items():
            span.end = max(span.start, self._last_seen[program])
        if len(self.programs) > 1:
            for program, span in self._spans:
                span.branch = f"{self.programs[program]}.{span.branch}".rstrip(".")
        return [span for _, span in self._spans if span.status != "cancelled" or id(span) not in self._timers]

    def _submit(self, line: _LogLine, fields: Attributes) -> None:
        parent = self._open.get((line.program, line.parent))
        inner = parent is not None and parent.kind not in _GROUPS
        span = self._open[line.program, line.token] = Span(
            name=line.name,
            start=line.time,
            end=line.time,
            kind=line.kind,
            branch=parent.branch if parent is not None and inner else line.branch,
            status="unfinished",
            detail=_detail(fields.items()),
        )
        if self._everything or not (inner and line.kind == "io"):
            self._spans.append((line.program, span))
        if line.kind == "wait" and line.branch and not self._everything:
            self._timers.add(id(span))


def _detail(fields: Iterable[tuple[str, Any]]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in fields if name not in _OWN_FIELDS)
