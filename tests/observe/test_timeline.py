import pytest

from taktio.observe import Span, timeline

NIGHT = 8 * 3600
RUN = [
    Span(name="plan", kind="model", start=0, end=2, tokens=1000, cost=0.5),
    Span(name="review", kind="model", branch="0", start=2, end=3, status="failed", detail="429"),
    Span(name="test", kind="process", branch="10", start=2, end=6),
    Span(name="lint", branch="2", start=2, end=2.5),
    Span(name="Sleep", kind="wait", branch="0", start=3, end=4),
    Span(name="review", kind="model", branch="0", start=4, end=6, attempt=2, tokens=500, cost=0.75),
    Span(name="merge?", kind="approval", start=6, end=6 + NIGHT, detail="approved by ops"),
    Span(name="merge", start=6 + NIGHT, end=7 + NIGHT),
]
NAMES = "#rows .row > :first-child"


def bar(page, index):
    """Where on the page a span is drawn: x and y near its right end, and its width."""
    return page.value(
        f"(({{left, right, line}}) => [chart.x(right) - 3, chart.box.offsetTop + AXIS + (line + 0.5) * LINE,"
        f" chart.x(right) - chart.x(left)])(spans[{index}])"
    )


def is_painted(page, index, color):
    x, y, _ = bar(page, index)
    pixel = page.value(f"[...chart.pen.getImageData({x}, {y} - chart.box.offsetTop, 1, 1).data]")
    return "#{:02x}{:02x}{:02x}".format(*pixel) == page.value(f"chart.colors[{color!r}]")


def search(page, text):
    page.value("(byId('search').focus(), byId('search').select())")
    page.call("Input.insertText", text=text)


@pytest.mark.slow
def test_lanes_durations_retries_waits_and_cost(page):
    page.open(timeline(RUN, title="nightly", status="done"))
    assert dict(zip(page.texts("#totals dt"), page.texts("#totals dd"), strict=True)) == {
        "Elapsed": "8 h",
        "Waiting": "8 h",
        "Steps": "8",
        "Failed": "1",
        "Retries": "1",
        "Tokens": "1,500",
        "Cost": "$1.25",
    }
    assert page.value("lines.map((line) => line.lane.branch)") == ["", "0", "2", "10"]
    assert page.texts("#rows .row:nth-child(6) > *") == [
        "review",
        "0",
        "4.000 s",
        "2 s",
        "500",
        "$0.7500",
        "ok, retry 1",
    ]
    for index, color in enumerate(
        ["model", "process", "failed", "step", "wait", "model", "approval", "step"]
    ):
        assert is_painted(page, index, color)


def test_a_long_wait_is_folded_until_asked_otherwise(page):
    page.open(timeline(RUN))
    assert bar(page, 0)[2] > 200
    page.value("byId('fold').click()")
    assert bar(page, 0)[2] < 1


def test_choosing_zooming_sorting_and_filtering(page):
    page.open(timeline(RUN))
    x, y, width = bar(page, 6)
    page.click(x, y)
    assert page.texts("#details h2, #details pre") == ["merge?", "approved by ops"]
    page.click(x, y, times=2)
    assert bar(page, 6)[2] > 4 * width
    page.value("byId('columns').children[5].click()")
    assert page.texts(NAMES)[:2] == ["review", "plan"]
    search(page, "FAILED")
    assert page.texts(NAMES) == ["review"]


def test_text_stays_text(page):
    text = "</script><!--<script>alert(1)</script><img src=x onerror=alert(2)> $script \u2028 日本語 &amp;"
    span = Span(name=text, kind=text, branch=text, detail=text, start=0, end=1)
    page.open(timeline([span], title=text, status=text))
    page.click(*bar(page, 0)[:2])
    assert page.texts(f"h1, #status, {NAMES}, #details h2, #details pre") == [text] * 5
    assert page.value("[document.images.length, document.scripts.length]") == [0, 2]


@pytest.mark.parametrize("spans", [[], [Span(name="instant", start=5, end=5)]])
def test_next_to_nothing(page, spans):
    page.open(timeline(spans))
    assert page.texts(NAMES) == [span.name for span in spans]


@pytest.mark.slow
def test_100_000_steps_draw_only_what_is_in_sight(page):
    # Four crowded lanes, and 9,000 more with one step each.
    branches = [str(n if n % 11 == 7 else n % 4) for n in range(100_000)]
    spans = [
        Span(name="step", branch=branch, start=n / 100, end=(n + 1) / 100)
        for n, branch in enumerate(branches)
    ]
    spans[77_777].name, spans[77_777].status = "needle", "failed"
    page.open(timeline(spans))
    assert "100,000" in page.texts("#totals dd")
    assert page.value("document.querySelectorAll('*').length") < 500
    page.value(
        "(window.painted = 0, chart.pen.fillRect = () => painted++, chart.draw(), delete chart.pen.fillRect)"
    )
    assert 20 < page.value("painted") < 4 * 1280
    search(page, "failed")
    assert page.texts(NAMES) == ["needle"]
    page.value("document.querySelector('#rows .row').click()")
    x, y, width = bar(page, 77_777)
    assert width > 20
    assert page.value(f"chart.spanAt({x}, {y} - chart.box.offsetTop - chart.box.scrollTop).name") == "needle"
