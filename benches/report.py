"""Puts results into docs/performance.md, and draws its chart: python -m benches.report FILE.json ..."""

import json
import math
import re
import sys
from html import escape
from pathlib import Path

from benches.harness import ROOT, figure

PAGE = ROOT / "docs" / "performance.md"
LEFT, WIDTH, ROW = 470, 900, 24


def tables(results):
    for name, result in results.items():
        yield f"\n### {result['title']}\n"
        yield f"| `{name}` | {result['unit']} | ± | Times better | Aim |\n|---|--:|--:|---|---|"
        for contender, median in result["medians"].items():
            ratios = [ratio for ratio in result["ratios"] if ratio["ours"] == contender]
            times = "<br>".join(f"{ratio['times']:.2f}× {ratio['peer']}" for ratio in ratios)
            aims = "<br>".join(map(aim, ratios))
            spread = result["spreads"][contender]
            yield f"| {contender} | {figure(median)} | {spread:.0%} | {times} | {aims} |"


def aim(ratio):
    if ratio["target"] is None:
        return ""
    return f"{ratio['target']:.3g}×" + ("" if ratio["times"] >= ratio["target"] else ", **missed**")


def chart(results):
    """A bar for each ratio that has an aim, on a logarithmic scale from parity."""
    rows = [
        (name, r) for name, result in results.items() for r in result["ratios"] if (r["target"] or 0) >= 1
    ]
    height = ROW * (len(rows) + 2)

    def x(times):
        return round(LEFT + 50 + 48 * math.log2(times))

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
    yield ' font-family="sans-serif" font-size="12">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>'
    for times in 1, 2, 4, 8, 16, 32, 64:
        yield f'<path d="M{x(times)} {ROW}V{height - ROW}" stroke="#ddd"/>'
        yield f'<text x="{x(times)}" y="16" text-anchor="middle">{times}×</text>'
    for number, (name, ratio) in enumerate(rows, 1):
        y, (start, end) = ROW * number, sorted([x(1), x(ratio["times"])])
        colour = "#2a7ab0" if ratio["times"] >= ratio["target"] else "#d9822b"
        label = escape(f"{name}: {ratio['ours']} / {ratio['peer']}")
        yield f'<text x="{LEFT}" y="{y + 16}" text-anchor="end">{label}</text>'
        yield f'<rect x="{start}" y="{y + 4}" width="{end - start}" height="16" fill="{colour}"/>'
        yield f'<path d="M{x(ratio["target"])} {y + 1}v22" stroke="#000"/>'
        yield f'<text x="{max(end, x(ratio["target"])) + 6}" y="{y + 16}">{ratio["times"]:.2f}×</text>'
    yield f'<text x="{x(1)}" y="{height - 6}">A black mark is the aim; orange falls short of it.</text></svg>'


if __name__ == "__main__":
    results = {}
    for path in sys.argv[1:]:
        results |= json.loads(Path(path).read_text())
    block = "\n".join(["<!-- results -->", *tables(results), "", "<!-- end -->"])
    PAGE.write_text(re.sub(r"<!-- results -->.*<!-- end -->", lambda _: block, PAGE.read_text(), flags=re.S))
    PAGE.with_suffix(".svg").write_text("\n".join(chart(results)) + "\n")
