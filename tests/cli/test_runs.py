"""The commands on runs, against real stores."""

import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, gather, observe, ops
from taktio.agents import Ask
from taktio.cli import main
from taktio.durable import Approval, Budget, BudgetExceeded, Parked, Store, step
from tests.durable.cases import Unpriced

HOSTILE = "\x1b]0;title\x07\x1b[2J[bold red]x[/] \x9b31m\r\u202eend"

SCRIPT = """
import os, sys
from taktio import Exec, ops
from taktio.durable import Approval, Store, step

def charge():
    with open("charges", "a") as file:
        file.write("x")
    if "crash" in sys.argv:
        os._exit(9)
    return "receipt"

async def pay():
    receipt = await step(charge)
    answer = await Approval("Ship it?", id="ship")
    print("chatter")
    return [receipt, answer.approved, answer.by, answer.note]

if __name__ == "__main__":
    os.makedirs(".taktio", exist_ok=True)
    Exec(Store(".taktio/runs.db").run("order 1", pay))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TAKTIO_STORE", raising=False)
    monkeypatch.delenv("TAKTIO_DEBUG", raising=False)


@pytest.fixture
def store():
    os.mkdir(".taktio")
    with Store(".taktio/runs.db") as store:
        yield store


@pytest.fixture
def taktio(capsys):
    """Runs the command in this process, which spares the start of an interpreter."""

    def call(*argv, code=0):
        assert main(argv) == code
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in argv else err if code == 1 else out

    before = signal.getsignal(signal.SIGUSR1)
    yield call
    signal.signal(signal.SIGUSR1, before)


def process(*argv):
    argv = [sys.executable, "-m", "taktio", *argv]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(*argv):
    child = process(*argv)
    return *child.communicate(), child.returncode


def begin(*argv):
    Path("shop.py").write_text(SCRIPT)
    return subprocess.run([sys.executable, "shop.py", *argv], capture_output=True).returncode


def advice(text, command):
    return shlex.split(re.search(rf"taktio ({command} .*)", text)[1])


def park(store, run_id, function, *args):
    with pytest.raises(Parked):
        Exec(store.run(run_id, function, *args))


async def ask(question):
    await step(str, question)
    return (await Approval(question)).approved


async def ask_twice():
    answers = await gather(Approval("First?", id="a"), Approval("Second?", id="b"))
    return [[answer.approved, answer.value] for answer in answers]


async def count_to(limit):
    return [await step(abs, number) for number in range(limit)][-1]


async def read_note():
    return (await ops.ReadFile("note")).decode()


@pytest.mark.slow
def test_a_crashed_run_is_seen_through_by_following_the_advice():
    assert begin("crash") == 9
    out, _, code = finished("resume", "order 1")
    assert code == 6
    assert finished(*advice(out, "resolve --done"))[2] == 0
    out, _, code = finished("resume", "order 1")
    assert (code, "| Ship it?" in out) == (6, True)
    out, _, _ = finished(*advice(out, "approve"), "--by", "ops", "-m", "go")
    out, err, code = finished(*advice(out, "resume"), "--json")
    assert (code, err, json.loads(out)["result"]) == (0, "chatter\n", [None, True, "ops", "go"])
    assert Path("charges").read_text() == "x"


@pytest.mark.parametrize(
    ("options", "charges", "result"),
    [
        (["--retry"], "xx", "receipt"),
        (["--value", '"found"'], "x", "found"),
        (["--error", "no"], "x", "Error: no"),
    ],
)
def test_resolving(taktio, options, charges, result):
    begin("crash")
    taktio("resume", "order 1", code=6)
    taktio("resolve", "order 1", *options)
    taktio("resume", "order 1", code=1 if "--error" in options else 6)
    assert Path("charges").read_text() == charges
    assert result in taktio("show", "order 1", "--step", "1")


@pytest.mark.parametrize("ending", ["stop", "interrupt"])
@pytest.mark.slow
def test_a_waiting_process_is_stopped_or_interrupted(taktio, ending):
    begin()
    with process("resume", "order 1", "--wait") as child:
        while taktio("show", "order 1", "--json")["run"]["status"] != "running":
            assert child.poll() is None
            Exec(ops.Sleep(0.02))
        if ending == "stop":
            assert taktio("stop", "order 1", "--by", "ops") == "Stopped order 1.\n"
        else:
            child.send_signal(signal.SIGINT)
        _, err = child.communicate()
    code, words = (1, "stopped by ops") if ending == "stop" else (130, "interrupted")
    assert (child.returncode, words in err, err.count("\n")) == (code, True, 1)


def test_each_answer_goes_to_its_approval(taktio, store):
    park(store, "-r", ask_twice)
    assert "more than one open approval" in taktio("approve", "--", "-r", code=1)
    out = taktio("deny", "--value", '{"n": 1}', "--", "-r", "b")
    taktio(*advice(out, "approve"))
    assert Exec(store.run("-r", ask_twice)) == [[True, None], [False, {"n": 1}]]


def test_runs_as_a_table_and_as_json(taktio, store):
    assert taktio("runs") == "There are no runs.\n"
    Exec(store.run("日本語", count_to, 3))
    park(store, "asking", ask, "Deploy?")
    assert taktio("runs").splitlines() == [
        "RUN     STATUS  UPDATED   STEPS  TOKENS  COST  NOTE",
        "asking  parked  just now  1                    Deploy?",
        "日本語  done    just now  3",
    ]
    assert "older runs" in taktio("runs", "-n", "1")
    assert [run["id"] for run in taktio("runs", "--status", "done", "--json")] == ["日本語"]


def test_show_gives_the_last_steps_or_all(taktio, store):
    Exec(store.run("r", count_to, 25))
    assert (taktio("show", "r").count(" abs "), taktio("show", "r", "--all").count(" abs ")) == (20, 25)
    assert len(taktio("show", "r", "--json")["steps"]) == 25
    assert "has no step 99" in taktio("show", "r", "--step", "99", code=1)


def test_a_models_text_stays_text(taktio, store):
    park(store, "r", ask, HOSTILE)
    assert taktio("runs", "--json")[0]["waiting"][0]["text"] == HOSTILE
    for argv in (["runs"], ["show", "r"], ["show", "r", "--step", "1"], ["approve", "r"]):
        out = taktio(*argv)
        assert "[bold red]x[/]" in out
        assert out.replace("\n", "").isprintable()


def test_a_run_over_budget_goes_on_with_a_larger_one(taktio, store):
    with pytest.raises(BudgetExceeded):
        Exec(store.run("r", count_to, 5, budget=Budget(steps=2, cost=7)))
    assert "taktio resume --reopen --budget steps=N r" in taktio("resume", "r", code=1)
    assert taktio("resume", "r", "--reopen", "--budget", "steps=none") == "r is done: 4\n"
    assert store.status("r").budget == Budget(steps=None, cost=7)


def test_a_failed_run_is_reopened(taktio, store):
    with pytest.raises(FileNotFoundError):
        Exec(store.run("r", read_note))
    Path("note").write_text("here now")
    assert taktio(*advice(taktio("resume", "r", code=1), "resume")) == "r is done: here now\n"


def test_prune_deletes_only_old_finished_runs(taktio, store):
    Exec(store.run("finished", count_to, 1))
    park(store, "asking", ask, "Deploy?")
    assert taktio("prune") == "Deleted 0 finished runs.\n"
    assert taktio("prune", "--older-than", "0s", "--dry-run") == "finished\nWould delete 1 finished run.\n"
    assert taktio("prune", "--older-than", "0s", "--json")["pruned"] == ["finished"]
    assert [run.id for run in store.runs()] == ["asking"]


def drawn(path):
    data = json.loads(re.search(r'application/json">(.*)</script>', Path(path).read_text("utf-8"))[1])
    return [tuple(data["texts"][place] for place in row[:5]) for row in data["rows"]]


async def ask_unpriced(folder):
    await Ask(Unpriced(folder), "Work")
    return await step(abs, -1)


def test_an_unknown_cost_is_unknown_everywhere_and_the_advice_gets_past_it(taktio, store, tmp_path):
    with pytest.raises(BudgetExceeded):
        Exec(store.run("r", ask_unpriced, str(tmp_path), budget=Budget(cost=7)))
    assert "unknown" in taktio("runs") and "unknown cost" in taktio("show", "r")
    taktio("trace", "r")
    assert re.search(r'"rows":\[\[[\d,]+,null]', Path("r.html").read_text())
    assert "taktio resume --reopen --budget cost=none r" in taktio("resume", "r", code=1)
    assert taktio("resume", "r", "--reopen", "--budget", "cost=none") == "r is done: 1\n"


def test_trace_draws_a_run(taktio, store):
    park(store, "../up/r", ask_twice)
    taktio("deny", "../up/r", "a", "--by", "ops")
    park(store, "../up/r", ask_twice)
    assert taktio("trace", "../up/r", "--json") == {"file": "up-r.html", "spans": 2}
    assert drawn("up-r.html") == [
        ("Approval a: First?", "approval", "0", "ok", "denied by ops"),
        ("Approval b: Second?", "approval", "1", "unfinished", ""),
    ]
    assert stat.S_IMODE(os.stat("up-r.html").st_mode) == 0o600


def test_trace_draws_a_log_and_overwrites_only_timelines(taktio):
    Exec(observe.logged(count_to(1), "index.jsonl"))
    for _ in range(2):
        taktio("trace", "--log", "index.jsonl")
    assert [span[0] for span in drawn("index.html")] == ["count_to", "abs"]
    Path("index.html").write_text("mine")
    assert "is not a timeline" in taktio("trace", "--log", "index.jsonl", code=1)
    assert Path("index.html").read_text() == "mine"


def test_the_option_wins_over_the_setting(taktio, monkeypatch):
    for name in ("option", "setting"):
        with Store(f"{name} file.db") as store:
            park(store, name, ask, "Deploy?")
    monkeypatch.setenv("TAKTIO_STORE", "setting file.db")
    assert "setting" in taktio("runs")
    assert "Approved" in taktio(*advice(taktio("show", "option", "--store", "option file.db"), "approve"))


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        ("rnus", "did you mean `taktio runs`?"),
        ("fix the parser", 'write `taktio -t "the task"`'),
        ("run -w mini", "`taktio run` runs the queue"),
        ("runs --limt 3", "did you mean --limit?"),
        ("show", "required: RUN"),
        ("show nobody", "nobody"),
        ("runs --limit 0", "from 1 up"),
        ("runs --store absent.db", "there is no store at absent.db"),
        ("runs --store notes.txt", "not a taktio store"),
        ("resolve r", "--retry"),
        ("resolve r --value text", "expected JSON"),
        ("resume r --budget cost=-1", "as cost=20"),
        ("resume r --budget money=1", "as cost=20"),
        ("prune --older-than 30", "as 30d"),
        ("trace --log absent.jsonl", "absent.jsonl: No such file"),
        ("trace --log notes.txt", "holds no token log"),
    ],
)
def test_a_mistake_gets_one_line_and_damages_nothing(taktio, store, argv, words):
    Path("notes.txt").write_text("my notes\n" * 200)
    (line,) = taktio(*argv.split(), code=1).splitlines()
    assert line.startswith("taktio: ")
    assert words in line
    assert sorted(os.listdir()) == [".taktio", "notes.txt"]
    assert Path("notes.txt").read_text() == "my notes\n" * 200


def test_a_closed_pipe_is_no_error(store):
    with process("runs") as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == ("", 141)


def test_doctor(taktio, store, monkeypatch):
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setenv("TAKTIO_BACKEND", "selectors")
    Exec(store.run("r", count_to, 1))
    findings = taktio("doctor", "--json")
    assert findings["backend"]["detail"].startswith("selectors")
    assert "uses uvloop's event loop" in findings["asyncio"]["detail"]
    assert (findings["io"]["status"], findings["programs"]["status"]) == ("ok", "warning")
    assert findings["store"]["detail"].endswith("1 done")
    assert "opentelemetry-api" in findings["extras"]["detail"]  # What pip calls it, not the extra's name.

    monkeypatch.setenv("TAKTIO_BACKEND", "epoll")
    Path("notes.txt").write_text("my notes\n" * 200)
    findings = taktio("doctor", "--json", "--store", "notes.txt", code=1)
    assert {name for name in findings if findings[name]["status"] == "error"} == {
        "backend",
        "asyncio",
        "io",
        "store",
    }


def test_a_workflow_resumes_with_its_own_report(taktio, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setenv("TAKT_MOCK_SCENARIO", "replies.json")
    work = {"name": "work", "instruction": "Do it", "rules": [{"condition": "done", "next": "COMPLETE"}]}
    Path("w.yaml").write_text(json.dumps({"name": "w", "initial_step": "work", "steps": [work]}))
    Path("replies.json").write_text('[{"content": "no", "status": "error"}]')
    options = ["--provider", "mock", "--pipeline", "--skip-git", "--json"]
    failed = taktio("-w", "w.yaml", "-t", "task", *options, code=3)
    Path("replies.json").write_text('[{"content": "fine"}]')
    assert json.loads(finished("resume", failed["run_id"], "--json")[0])["status"] == "completed"
