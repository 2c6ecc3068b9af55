import asyncio
import json
import os
import socket
import stat
from dataclasses import dataclass

import pytest

import taktio
from taktio import Exec, Op, durable, gather, handle, observe, ops, race
from taktio.agents import Ask, Mock, Prices, RateLimited, Reply, Usage
from taktio.observe import tokenlog

SECRET = "sk-dummy-0123456789"


@dataclass
class Twice(Op[int]):
    key: str = SECRET

    async def perform(self):
        await ops.Nop()
        await ops.Nop()
        return 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tokens.jsonl"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tree(path):
    """Each submission as (its name, its parent's name, its branch, how it ended)."""
    events = lines(path)
    names = {event["token"]: event["name"] for event in events if event["event"] == "submit"}
    ends = {event["token"]: event.get("error.type", event["event"]) for event in events}
    return [
        (event["name"], names.get(event["parent"]), event["branch"], ends[event["token"]])
        for event in events
        if event["event"] == "submit"
    ]


def test_a_timeout_that_ends_with_the_program_is_not_left_unfinished(host, path):
    async def main():
        async with taktio.timeout(60):
            await ops.Nop()

    host(observe.logged(main(), path))
    assert "submit" not in [end for *_, end in tree(path)]
    assert sorted(span.name for span in observe.read_log(path)) == ["Nop", "main"]


def test_submit_complete_and_cancel_by_token_and_parent(run, path):
    async def main():
        with observe.section("first"):
            count = await Twice()
        await race(ops.Sleep(60), ops.Sleep(0))
        with pytest.raises(FileNotFoundError):
            await ops.Open(path.with_name("missing"))
        return count

    assert run(observe.logged(main(), path)) == 2
    found = tree(path)
    assert found[:5] == [
        ("main", None, "", "complete"),
        ("first", "main", "", "complete"),
        ("Twice", "first", "", "complete"),
        ("Nop", "Twice", "", "complete"),
        ("Nop", "Twice", "", "complete"),
    ]
    assert {row[2] for row in found[5:7]} == {"0", "1"}  # trio starts them in either order.
    assert {(*row[:2], row[3]) for row in found[5:7]} == {
        ("Sleep", "main", "cancel"),
        ("Sleep", "main", "complete"),
    }
    assert found[7:] == [("Open", "main", "", "FileNotFoundError")]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_no_payload_or_key_is_logged(path):
    def fail(text):
        raise ValueError(text)

    async def main():
        near, far = socket.socketpair()
        with near, far:
            await ops.Send(near, SECRET.encode())
            await ops.Recv(far, 100)
        await ops.Run(["/bin/echo", SECRET], env={"KEY": SECRET}, input=SECRET.encode())
        await Ask(Mock([SECRET]), SECRET, system=SECRET)
        await Twice()
        await ops.Call(fail, SECRET)

    with pytest.raises(ValueError, match=SECRET):
        Exec(observe.logged(main(), path))
    assert {"Send", "Recv", "Run echo", "chat mock", "Twice", "Call fail"} <= {row[0] for row in tree(path)}
    assert SECRET not in path.read_text()


def test_two_observers_both_see_inner_operations_once(path):
    other = path.with_name("other.jsonl")
    Exec(observe.logged(observe.logged(Twice(), other), path))
    for log in (path, other):
        assert [row[0] for row in tree(log)][1:] == ["Twice", "Nop", "Nop"]


def test_an_outer_handler_still_serves_the_operation(path):
    assert Exec(handle(observe.logged(Twice(), path), {Twice: lambda _: 7})) == 7
    assert [row[0] for row in tree(path)] == ["program", "Twice"]


def test_a_broken_description_does_not_fail_the_program(path, caplog):
    class Clumsy(Twice):
        def describe(self):
            raise KeyError

    assert Exec(observe.logged(Clumsy(), path)) == 2
    assert "Clumsy could not describe itself" in caplog.text


@pytest.mark.parametrize("where", ["/dev/full", "missing/tokens.jsonl"])
def test_a_disk_that_takes_nothing_costs_one_warning(where, tmp_path, caplog):
    if where == "/dev/full" and not os.path.exists(where):
        pytest.skip("no /dev/full")
    assert Exec(observe.logged(Twice(), tmp_path / where)) == 2
    assert caplog.text.count("is missing lines") == 1


def test_a_stuck_disk_holds_up_nothing_and_lost_lines_are_counted(path, monkeypatch, caplog):
    monkeypatch.setattr(tokenlog, "BACKLOG_EVENTS_MAX", 10)
    monkeypatch.setattr(tokenlog, "FLUSH_SECONDS_MAX", 0.01)
    os.mkfifo(path)  # Opening it blocks until somebody reads.

    async def main():
        return sum([await Twice() for _ in range(500)])

    assert Exec(observe.logged(main(), path)) == 1000
    assert "is missing lines" in caplog.text
    events = lines(path)
    lost = sum(event["count"] for event in events if event["event"] == "lost")
    assert lost > 0
    assert lost + sum(event["event"] != "lost" for event in events) == 2 * (1 + 3 * 500)


def test_a_cancelled_program_is_logged_to_its_end(path):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await observe.logged(ops.Sleep(60), path)

    asyncio.run(main())
    assert [row[3] for row in tree(path)] == ["cancel", "cancel"]


@pytest.mark.parametrize("inside", [False, True])
def test_a_durable_run_is_logged_and_its_journal_is_unchanged(inside, path, tmp_path):
    async def work():
        return await durable.step(abs, -3)

    async def main():
        return await (observe.logged(work(), path) if inside else work())

    with durable.Store(tmp_path / "runs.db") as store:
        program = store.run("r", main)
        assert Exec(program if inside else observe.logged(program, path)) == 3
        assert [step.label for step in store.history("r")] == ["abs"]
    assert "abs" in [row[0] for row in tree(path)]


def test_a_log_becomes_spans_with_retries_and_cost(path):
    script = [RateLimited("slow down"), RateLimited("slow down"), Reply("hi", usage=Usage(1000, 100))]
    model = Mock(script, prices=Prices(input=3, output=15))

    async def main():
        async with taktio.timeout(60):
            await gather(durable.Retry(base=0.001).run(Ask(model, "hello")), Twice())

    Exec(observe.logged(main(), path))
    spans = observe.read_log(path)
    asks = [(span.status, span.attempt, span.tokens, span.cost) for span in spans if span.kind == "model"]
    assert asks == [("failed", 1, 0, 0), ("failed", 2, 0, 0), ("ok", 3, 1100, 0.0045)]
    assert sorted(span.name for span in spans if span.kind != "model") == ["Sleep", "Sleep", "Twice", "main"]
    assert len(observe.read_log(path, everything=True)) == len(spans) + 3  # Two Nops and the timeout.


def test_logs_that_were_shared_torn_or_saved_by_an_editor_still_read(path):
    for _ in range(2):
        Exec(observe.logged(Twice(), path))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n")[:-20])
    assert [(span.branch, span.name, span.status) for span in observe.read_log(path)] == [
        ("1", "program", "ok"),
        ("1", "Twice", "ok"),
        ("2", "program", "unfinished"),
        ("2", "Twice", "ok"),
    ]


@pytest.mark.parametrize("content", [b"", b'{"a": 1}\n[]\n', b"\xff\x00" * 100, b"[" * 100_000])
def test_some_other_file_is_refused(content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="holds no token log"):
        observe.read_log(path)
