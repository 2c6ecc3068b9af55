"""Telling a model call that has been reworded from one that asks something else.

Nothing here can be read back as text: a record keeps digests, and a sample of its words' checksums.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Any
from zlib import crc32

from msgspec import Struct

from taktio.durable.dates import DATE, is_now
from taktio.durable.describe import digest

_SAMPLE = 32
_ALIKE = 0.5  # The share of the shorter text's words that the longer must have.
_WORD = re.compile(r"\w+")


class Sketch(Struct, frozen=True, array_like=True, gc=False):
    """A text without its dates and times."""

    whole: bytes
    figures: bytes  # Of the words with digits, which are data: order 17 is no rewording of order 18.
    sample: frozenset[int]
    exact: bytes  # Of the text as it stands, less only the dates and times that were the clock's.

    def likeness(self, other: Sketch) -> float:
        """2 for the same words, or else the share of the shorter text's words that the other has."""
        if self.whole == other.whole:
            return 2.0
        # A full sample says nothing of the checksums above its greatest.
        top = min(max(each.sample) if len(each.sample) == _SAMPLE else 1 << 32 for each in (self, other))
        ours, theirs = ({word for word in each.sample if word <= top} for each in (self, other))
        return len(ours & theirs) / max(1, min(len(ours), len(theirs)))


class Wording(Struct, frozen=True, array_like=True, gc=False):
    """A model call. Its `shape` is all that no rewording changes, such as the reply that it follows."""

    shape: bytes
    said: Sketch
    system: Sketch

    @property
    def exact(self) -> tuple[bytes, bytes]:
        """Calls of one shape that agree in this ask the same, though at different times."""
        return self.said.exact, self.system.exact

    def likeness(self, other: Wording, *, is_alone: bool) -> tuple[bool, float, float] | None:
        """How well two calls of one shape agree, or None if the user's message is about something else."""
        said = self.said.likeness(other.said)
        # A short message keeps few words when it is reworded. That will do if no other call can be meant.
        is_short = is_alone and max(len(self.said.sample), len(other.said.sample)) < _SAMPLE
        if said < (1 / _SAMPLE if is_short else _ALIKE) or self.said.figures != other.said.figures:
            return None
        return self.exact == other.exact, said, self.system.likeness(other.system)


def wording(
    shape: Any, system: str, roles: Sequence[str], content: Callable[[int], tuple[str, Any]]
) -> Wording:
    """`content(index)` is a turn's text, and whatever else it holds, such as calls or images."""
    backwards = range(len(roles) - 1, -1, -1)
    reply = next((content(index) for index in backwards if roles[index] == "assistant"), None)
    from_user = dropwhile(lambda index: roles[index] != "user", backwards)
    said = list(map(content, takewhile(lambda index: roles[index] == "user", from_user)))
    fixed = digest([shape, len(roles), reply, [others for _, others in said]], depth=0)
    minute = time.time() // 60
    return Wording(fixed, _sketch("\n".join([text for text, _ in said]), minute), _sketch(system, minute))


def wording_of_ask(ask: Any, label: str) -> Wording:
    def content(index: int) -> tuple[str, Any]:
        message = ask.messages[index]
        slots = [slot for slot in message.layout if not isinstance(slot, (int, str))]
        return message.content, [message.tool_calls, slots]

    roles = [message.role for message in ask.messages]
    return wording([label, ask.identity["schema"]], ask.system or "", roles, content)


@lru_cache(maxsize=16)  # Each turn of a conversation has the same two texts.
def _sketch(text: str, minute: float) -> Sketch:
    words = _WORD.findall(DATE.sub(" ", text).lower())
    timeless = DATE.sub(lambda date: "" if is_now(date[0].lower(), 60 * minute) else date[0], text)
    distinct = set(words)
    figures = sorted([word for word in distinct if not word.isalpha() and any(map(str.isdigit, word))])
    sample = sorted([crc32(word.encode()) for word in distinct])[:_SAMPLE]
    return Sketch(digest(words), digest(figures), frozenset(sample), digest(timeless))
