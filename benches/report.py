"""Puts results into docs/performance.md, and draws its chart: python -m benches.report FILE.json ..."""

import json
import math
import re
import sys
from pathlib import Path

from benches.harness import ROOT, figure

PAGE = ROOT / "docs" / "performance.md"
SUITES = {
    "eventloop": "The event loop",
    "http": "HTTP and SDKs",
    "core": "Operations",
    "agents": "Agents",
    "durable": "Durable runs",
    "workflows": "Workflows",
    "sandbox": "The sandbox",
    "temporal": "Temporal",
}
# The chart's bars: a work, our contender in it, and a label. Each is drawn against its best peer.
HEADLINES = [
    ("eventloop:protocols", "taktio", "TCP echo on the event loop"),
    ("eventloop:fastapi", "taktio", "FastAPI on the event loop"),
    ("eventloop:connections", "taktio", "A new connection on it"),
    ("http:100", "Httpx2Client", "An httpx2 request"),
    ("http:openai", "on taktio, our loop", "An openai SDK request"),
    ("http:100", "Request", "A native HTTP request"),
    ("core:dispatch", "Exec", "An operation under Exec"),
    ("core:reads", "Exec", "A cached file read"),
    ("agents:turns", "taktio", "A turn of taktio's agent"),
    ("durable:one", "taktio", "A durable step (by the clock)"),
]
LEFT, WIDTH, ROW = 200, 720, 24


def tables(results):
    for suite, heading in SUITES.items():
        if any(name.startswith(f"{suite}:") for name in results):
            yield f"\n## {heading}"
        for name, result in results.items():
            if name.startswith(f"{suite}:"):
                yield f"\n### {result['title']}\n"
                yield f"| `{name}`, rounds: {result['rounds']} | {result['unit']} | ± | Times as good as |"
                yield "|---|--:|--:|---|"
                for contender, median in result["medians"].items():
                    ratios = {r["peer"]: r["times"] for r in result["ratios"] if r["ours"] == contender}
                    times = "<br>".join(f"{times:.2f}× {peer}" for peer, times in ratios.items())
                    spread = f"{result['spreads'][contender]:.0%}" if result["rounds"] > 1 else ""
                    yield f"| {contender} | {figure(median)} | {spread} | {times} |"


def published():
    """The results that the page has now."""
    results = {}
    table = r"### (.*)\n\n\| `(.*)`, rounds: (\d+) \| (.*?) \|.*\n.*\n((?:\|.*\n)+)"
    for title, name, rounds, unit, rows in re.findall(table, PAGE.read_text()):
        result = results[name] = {"title": title, "unit": unit, "rounds": int(rounds)}
        result |= {"medians": {}, "spreads": {}, "ratios": []}
        for row in rows.splitlines():
            ours, median, spread, ratios = (cell.strip() for cell in row.split("|")[1:-1])
            result["medians"][ours] = float(median.replace(",", ""))
            result["spreads"][ours] = float(spread.rstrip("%") or 0) / 100
            for times, peer in re.findall(r"([\d.]+)× ([^<]+)", ratios):
                result["ratios"].append({"ours": ours, "peer": peer, "times": float(times)})
    return results


def chart(results):
    """A bar for each headline, on a logarithmic scale from parity."""
    rows = [row for row in HEADLINES if row[0] in results]
    height = ROW * (len(rows) + 2)

    def x(times):
        return round(LEFT + 40 + 56 * math.log2(times))

    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
    yield f' width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>'
    for times in 1, 2, 4, 8, 16, 32, 64:
        yield f'<path d="M{x(times)} {ROW}V{height - ROW}" stroke="#eee"/>'
        yield f'<text x="{x(times)}" y="16" text-anchor="middle" fill="#666">{times}×</text>'
    for number, (name, ours, label) in enumerate(rows, 1):
        ratio = min((r for r in results[name]["ratios"] if r["ours"] == ours), key=lambda r: r["times"])
        y, (start, end) = ROW * number, sorted([x(1), x(ratio["times"])])
        peer = re.sub(r"^on ", "the same on ", ratio["peer"])
        times = f"{ratio['times']:.{0 if ratio['times'] >= 10 else 1}f}×"
        yield f'<text x="{LEFT}" y="{y + 17}" text-anchor="end">{label}</text>'
        yield f'<rect x="{start}" y="{y + 4}" width="{end - start}" height="16" fill="#2a7ab0"/>'
        yield f'<text x="{end + 6}" y="{y + 17}">{times} <tspan fill="#666">{peer}</tspan></text>'
    yield f'<text x="{x(1)}" y="{height - 6}" fill="#666">Work per CPU-second, against the best peer</text>'
    yield "</svg>"


if __name__ == "__main__":
    results = published()
    for path in sys.argv[1:]:
        results |= json.loads(Path(path).read_text())
    block = "\n".join(["<!-- results -->", *tables(results), "", "<!-- end -->"])
    PAGE.write_text(re.sub(r"<!-- results -->.*<!-- end -->", lambda _: block, PAGE.read_text(), flags=re.S))
    PAGE.with_suffix(".svg").write_text("\n".join(chart(results)) + "\n")
