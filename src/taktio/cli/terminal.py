"""Output for people and for scripts. Whatever a model or a tool wrote passes through `safe`."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TextIO

_UNITS = [(86_400, "d"), (3600, "h"), (60, "min"), (1, "s")]
# Control characters, the marks that reverse the direction of text, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """`text`, with what a terminal would obey spelled out as `\\x1b`. Tabs and newlines stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(text: object, width: int | None = None) -> str:
    """`safe(text)` on one line, cut to `width` characters."""
    line = " ".join(safe(text).split())
    return line if width is None or len(line) <= width else f"{line[: width - 1]}…"


def say(text: object = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(safe(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def tell(text: object = "") -> None:
    """For what is not the command's output."""
    say(text, sys.stderr)


def complain(text: object) -> None:
    tell(f"taktio: {text}")


def print_json(value: object) -> None:
    """Print one line of JSON. It is ASCII, so it is safe on a terminal too."""
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value, enc_hook=str, str_keys=True)), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns, a row to a line. Only the last is ever cut, and only on a terminal."""
    from shutil import get_terminal_size

    from rich.cells import cell_len, set_cell_size

    cells = [[one_line(cell) for cell in row] for row in [[name.upper() for name in headings], *rows]]
    widths = [max(map(cell_len, column)) + 2 for column in zip(*cells, strict=True)][:-1]
    room = max(20, get_terminal_size().columns - sum(widths)) if sys.stdout.isatty() else sys.maxsize
    lines = []
    for *first, last in cells:
        end = last if cell_len(last) <= room else f"{set_cell_size(last, room - 1)}…"
        lines.append("".join([*map(set_cell_size, first, widths), end]).rstrip())
    say("\n".join(lines))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    whole = round(seconds)
    (big, big_name), (small, small_name) = next(pair for pair in pairwise(_UNITS) if whole >= pair[0][0])
    rest = whole % big // small
    return f"{whole // big} {big_name}" + (f" {rest} {small_name}" if rest else "")


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4f}"
