"""A timeline as one HTML file, which asks nothing of the network."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from string import Template

from taktio.observe.spans import Span

DETAIL_CHARACTERS_MAX = 2000
_PAGE = Path(__file__).with_name("page")


def timeline(spans: Iterable[Span], *, title: str = "Timeline", status: str = "") -> str:
    """The text of an HTML page that draws `spans`, with a lane for each branch.

    Args:
        spans: The bars, as from `read_log`.
        title: The page's heading.
        status: A word or two to show beside it, such as how the run ended.
    """
    from base64 import b64encode
    from hashlib import sha256

    script = "".join((_PAGE / name).read_text("utf-8") for name in ("model.js", "chart.js", "page.js"))
    data = json.dumps({"title": title, "status": status, **_packed(list(spans))}, separators=(",", ":"))
    return Template((_PAGE / "page.html").read_text("utf-8")).substitute(
        style=(_PAGE / "page.css").read_text("utf-8"),
        script=script,
        # The page's policy lets this one script run, so text from a model could not even if it got out.
        digest=b64encode(sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )


def _packed(spans: list[Span]) -> dict[str, object]:
    """Rows of numbers, in which each text is a place in one list. Times are microseconds from `origin`."""
    origin = min((span.start for span in spans), default=0.0)
    texts: dict[str, int] = {}
    rows = [
        [
            *(
                texts.setdefault(text, len(texts))
                for text in (span.name, span.kind, span.branch, span.status, _cut(span.detail))
            ),
            round((span.start - origin) * 1e6),
            round(max(0.0, span.end - span.start) * 1e6),
            span.attempt,
            span.tokens,
            None if span.cost is None else round(span.cost, 9) or 0,
        ]
        for span in spans
    ]
    return {"origin": origin, "texts": list(texts), "rows": rows}


def _cut(text: str) -> str:
    return text if len(text) <= DETAIL_CHARACTERS_MAX else f"{text[:DETAIL_CHARACTERS_MAX]}…"
