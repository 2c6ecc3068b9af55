import asyncio
import os
import random
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import taktio
from taktio import Exec, ops
from taktio.durable import Approval, Diverged, NotFound, Parked, Retry, Store, idempotency_key, step
from taktio.http import Request
from tests.durable.cases import die_once, effects, note
from tests.durable.support import crash, once, park


async def original(folder):
    await step(note, folder, "one")
    await Approval("Go on?")
    return "original"


def test_a_run_starts_resumes_and_then_gives_its_recorded_result(store, folder, run):
    with pytest.raises(Parked):
        run(store.run("r", original, folder))
    store.approve("r")
    assert run(store.run("r", original, folder)) == "original"
    assert run(store.run("r", lambda _: 1 / 0, folder)) == "original"
    assert effects(folder) == ["one"]


def test_building_a_run_starts_nothing(store, folder):
    store.run("r", original, folder)
    assert store.runs() == []


def test_code_edited_beyond_the_history_resumes(store, folder):
    async def extended(folder):
        await original(folder)
        return await step(note, folder, "two")

    park(store.run("r", original, folder))
    store.approve("r")
    assert Exec(store.run("r", extended, folder)) == "two"


async def other_step(folder):
    await ops.Run(["touch", f"{folder}/effects2"])


async def other_arguments(folder):
    await step(note, folder, "two")


async def other_question(folder):
    await step(note, folder, "one")
    await Approval("Delete everything?")


async def shorter(folder):
    await step(note, folder, "one")


async def broken(folder):
    raise NameError("typo")


@pytest.mark.parametrize(
    ("edited", "number", "recorded", "asked"),
    [
        (other_step, 1, "note", "Run touch"),
        (other_arguments, 1, "note", "note with other arguments"),
        (other_question, 2, "Approval", "Approval with other arguments"),
        (shorter, 2, "Approval", "nothing (it had ended)"),
        (broken, 1, "note", "nothing (it raised NameError('typo'))"),
    ],
)
def test_edited_code_says_what_diverged_and_damages_nothing(store, folder, edited, number, recorded, asked):
    park(store.run("r", original, folder))
    store.approve("r")
    with pytest.raises(Diverged) as diverged:
        Exec(store.run("r", edited, folder))
    error = diverged.value
    assert (error.step, error.recorded, error.asked) == (number, recorded, asked)
    assert store.status("r").status == "diverged" and asked in store.status("r").reason
    assert Exec(store.run("r", original, folder)) == "original"
    assert effects(folder) == ["one"] and not os.path.exists(f"{folder}/effects2")


def test_an_id_used_again_with_other_arguments_is_refused(store):
    assert Exec(store.run("r", step, abs, -1)) == 1
    with pytest.raises(Diverged, match="other arguments"):
        Exec(store.run("r", step, abs, -2))


def test_a_failure_is_recorded_and_raised_again(store, folder):
    async def failing():
        await step(note, folder, "once")
        raise KeyError("gone")

    for _ in range(2):
        with pytest.raises(KeyError, match="gone"):
            Exec(store.run("r", failing))
    assert effects(folder) == ["once"]
    assert (store.status("r").status, store.status("r").reason) == ("failed", "KeyError: 'gone'")


def test_a_steps_error_keeps_its_traceback(store):
    def deep():
        raise ValueError("here")

    with pytest.raises(ValueError) as caught:
        Exec(store.run("r", step, deep))
    assert caught.traceback[-1].name == "deep"


def test_a_sleep_ends_when_it_was_first_due(store, folder):
    async def napping():
        await taktio.gather(ops.Sleep(0.3), step(die_once, folder, idempotent=True))

    crash(store.run("r", napping))
    due = store.history("r")[0].due
    time.sleep(max(0, due - time.time()))
    slept = []
    Exec(taktio.handle(store.run("r", napping), {ops.Sleep: slept.append}))
    assert slept == [] and store.history("r")[0].due == due


def test_outer_handlers_serve_a_runs_operations_once(store):
    class Lookup(taktio.Op):
        pass

    async def program():
        found = await Lookup()
        await Approval("Go on?")
        return found

    park(taktio.handle(store.run("r", program), {Lookup: lambda op: "served"}))
    store.approve("r")
    assert Exec(store.run("r", program)) == "served"


def test_a_step_may_use_descriptors_and_asyncio(store, host):
    async def piped():
        source, sink = os.pipe()
        await ops.Write(sink, b"through")
        await ops.Close(sink)
        try:
            return await ops.Read(source, 100)
        finally:
            await ops.Close(source)

    async def program():
        return await step(piped), await step(ops.Call, asyncio.sleep, 0, "slept", idempotent=True)

    assert host(store.run("r", program)) == (b"through", "slept")


def test_a_step_outside_a_run_is_a_call():
    assert Exec(step(divmod, 7, 2)) == (3, 1)
    with pytest.raises(RuntimeError, match="inside a step"):
        Exec(step(idempotency_key))


def test_keys_differ_between_steps_nested_steps_and_runs(store):
    async def nested():
        return [idempotency_key(), await step(idempotency_key), await step(idempotency_key)]

    async def program():
        return [await step(idempotency_key), await step(idempotency_key), *await step(nested)]

    assert len({*Exec(store.run("a", program)), *Exec(store.run("b", program))}) == 10


def test_replaying_a_long_history_lets_other_programs_run(store, monkeypatch):
    monkeypatch.setattr("taktio.durable.sqlite.tables.ROWS_MAX", 10)
    progress, glimpses = [], set()

    async def program():
        progress.clear()
        for _ in range(100):
            progress.append(await ops.Now())
        await Approval("Go on?")

    async def neighbour():
        while True:
            glimpses.add(len(progress))
            await ops.Nop()

    park(store.run("r", program))
    park(taktio.gather(store.run("r", program), neighbour()))
    assert len(glimpses) > 2


def test_a_deadlock_is_an_error(store):
    with pytest.raises(RuntimeError, match="deadlocked"):
        Exec(store.run("r", taktio.Event().wait))


def test_cancelling_the_owner_keeps_what_had_finished(store, folder, host):
    async def forever():
        note(folder, "waiting")
        if effects(folder).count("waiting") == 1:
            await ops.Sleep(60)

    async def program():
        try:
            await taktio.gather(step(note, folder, "quick"), step(forever, idempotent=True))
        finally:
            await step(note, folder, "finally")

    host(taktio.race(store.run("r", program), once(lambda: store.history("r")[0].outcome == "ok")))
    assert store.status("r").status == "interrupted" and "finally" not in effects(folder)
    host(store.run("r", program))
    assert sorted(effects(folder)) == ["finally", "quick", "waiting", "waiting"]


def test_a_request_is_one_step_and_only_a_digest_of_it_is_kept(store):
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(429 if len(seen) == 1 else 201)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    async def post(url):
        request = Request("POST", url, content=b"payload", headers={"Authorization": "Bearer hunter2"})
        return (await request).raise_for_status()

    async def program(port):
        response = await Retry(base=60).run(post, f"http://127.0.0.1:{port}/hook?token=hunter2")
        await Approval("Go on?")
        return response.status, response.headers["retry-after"]

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        park(store.run("r", program, server.server_port))
        server.shutdown()
    store.approve("r")
    assert Exec(store.run("r", program, server.server_port)) == (201, "0")
    assert [(info.kind, info.attempt) for info in store.history("r")][:3] == [
        ("http", 1),
        ("sleep", 1),
        ("http", 2),
    ]
    store.close()
    with open(store.path, "rb") as file:
        assert b"hunter2" not in file.read() and seen == [b"payload"] * 2


trees = st.recursive(
    st.sampled_from(["step", "fail", "sleep", "approval", "locked"]),
    lambda kids: st.tuples(
        st.sampled_from(["gather", "race", "timeout", "series", "finally"]),
        st.lists(kids, min_size=1, max_size=3),
    ),
    max_leaves=10,
)


@settings(max_examples=30)
@given(trees)
def test_any_program_replays_what_it_first_saw(tmp_path_factory, tree):
    traces, performed = [], []

    async def effect(path, fails):
        performed.append(path)
        await ops.Sleep(random.random() / 500)
        return 1 / 0 if fails else random.random()

    async def walk(node, path, trace, lock):
        kind, kids = (node, []) if isinstance(node, str) else node
        parts = [lambda i=i, kid=kid: walk(kid, (*path, i), trace, lock) for i, kid in enumerate(kids)]
        result = None
        with suppress(ZeroDivisionError, TimeoutError):
            if kind in ("gather", "race"):
                await getattr(taktio, kind)(*[part() for part in parts])
            elif kind == "sleep":
                await ops.Sleep(0.001)
            elif kind == "approval":
                result = bool(await Approval("?"))
            elif kind == "locked":
                async with lock:
                    result = await step(effect, path, False)
            elif not parts:
                result = await step(effect, path, kind == "fail")
            else:
                try:
                    async with taktio.timeout(0.002 if kind == "timeout" else None):
                        for part in parts:
                            await part()
                finally:
                    if kind == "finally":
                        await taktio.shield(step(effect, path, False))
        trace.append((path, result))

    async def program():
        traces.append(trace := [])
        await walk(tree, (), trace, taktio.Lock())
        seen = list(trace)
        await step(len, repr(seen))  # A replay that saw anything else diverges here.
        await Approval("End?")
        return seen

    with Store(tmp_path_factory.mktemp("any") / "runs.db") as store:
        while True:
            try:
                assert Exec(store.run("r", program)) == traces[-1]
                break
            except Parked as parked:
                store.approve("r", parked.waiting[-1].id)
    assert len(performed) == len(set(performed)) and len(traces) > 1


SCRIPT = """
import dataclasses, taktio
from taktio.durable import Approval, Store, step

@dataclasses.dataclass
class Order:
    total: int

async def main(order):
    doubled = await step(Order, order.total * 2)
    await Approval("Ship?")
    return isinstance(doubled, Order) and isinstance(order, Order) and doubled.total

if __name__ == "__main__":
    taktio.ExecError(Store("runs.db").run("r", main, Order(21)))
    import sys
    assert not {"taktio.agents", "taktio.http"} & set(sys.modules)
"""


def test_a_run_begun_by_a_script_resumes_by_its_id_alone(store, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "shop.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "shop.py"], cwd=tmp_path, check=True)
    store.approve("r")
    assert Exec(store.resume("r")) == 42


def test_a_run_begun_by_a_module_resumes_by_its_id_alone(store, folder):
    park(store.run("r", original, folder))
    store.approve("r")
    assert Exec(store.resume("r")) == "original"


async def holding(thing):
    await Approval("Go on?")


def test_resume_says_why_it_cannot(store):
    park(store.run("local", lambda: holding(None)))
    park(store.run("opaque", holding, object()))
    for run_id, why in ("local", "cannot be imported"), ("opaque", "could not be recorded"), ("x", "no run"):
        with pytest.raises(NotFound, match=why):
            store.resume(run_id)


def test_a_plain_function_is_refused_as_a_program_with_advice(store):
    with pytest.raises(TypeError, match="async def"):
        Exec(store.run("r", abs, -1))


def test_a_step_s_name_must_be_text():
    with pytest.raises(TypeError, match="name is text"):
        step(abs, 1, name=7)


def test_resuming_holds_only_a_page_of_the_history(store):
    async def program():
        for _ in range(60):
            await step(bytes, 100_000)
        await Approval("?")

    park(store.run("r", program))
    tracemalloc.start()
    try:
        park(store.run("r", program))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # Of six million.
    finally:
        tracemalloc.stop()
