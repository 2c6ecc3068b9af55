"""`taktio loop`, and the worked loops in examples/."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from taktio import loops
from taktio.cli import main
from taktio.loops.authoring import PATTERNS
from tests.long import loops as long
from tests.loops.test_webhook import SECRET, post

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples/loops"
CONTRACTS = sorted((ROOT.parent / "shared/data/loop-contracts").glob("*-loop.json"))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TAKT_PROVIDER", "mock")
    monkeypatch.delenv("TAKTIO_STORE", raising=False)


def loop(verb, *more):
    return main(["loop", verb, "loop.yaml", *more])


def example(name):
    shutil.copytree(EXAMPLES / name, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".taktio"))


def hear(server, text):
    assert any(text in line for line in server.stdout)


@contextmanager
def serving():
    argv = [sys.executable, "-m", "taktio", "loop", "serve", "loop.yaml"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server
        finally:
            server.kill()


def git(*arguments):
    argv = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.skipif(not CONTRACTS, reason="the public contracts are not here")
@pytest.mark.slow
def test_the_public_contracts_pass_and_each_makes_a_loop():
    assert len(CONTRACTS) == 22
    for contract in CONTRACTS:
        assert main(["loop", "check", str(contract)]) == 0
        assert main(["loop", "init", str(contract), f"{contract.stem}.yaml"]) == 0
        assert main(["loop", "check", f"{contract.stem}.yaml"]) == 0


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ('"max_retries": 2', '"max_retries": -1', "budget.max_retries"),
        ('"max_retries": 2, ', "", "budget.max_retries"),
        ('"event"', '"daily"', "trigger.type"),
        ('"Fixer"', '""', "agents[0].role"),
        ('["A branch"]', "[]", "state.artifacts"),
        ('"success"', '"extra": 1, "success"', "exit.extra"),
        ('"CI repair",', '"CI repair"', "broken.json:3"),
    ],
)
def test_a_broken_contract_is_refused_by_its_field(old, new, path, capsys):
    Path("broken.json").write_text((EXAMPLES / "ci-repair/contract.json").read_text().replace(old, new))
    assert main(["loop", "check", "broken.json"]) == 1
    assert path in capsys.readouterr().err


@pytest.mark.parametrize("pattern", PATTERNS)
def test_init_makes_a_valid_loop_and_overwrites_nothing(pattern):
    git("init")
    assert [main(["loop", "init", pattern]), loop("check"), main(["loop", "init", pattern])] == [0, 0, 1]


@pytest.mark.slow
def test_ci_repair(tmp_path, monkeypatch, capsys):
    example("ci-repair")
    Path("loop.yaml").write_text(Path("loop.yaml").read_text().replace("8787", "0"))
    Path("tests").mkdir()
    Path("calc.py").write_text("TWO = 3\n")
    Path("tests/test_calc.py").write_text(
        "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): assert calc.TWO == 2\n"
    )
    origin = str(tmp_path / "origin")
    for command in (
        ("init", "--bare", origin),
        ("init",),
        ("add", "."),
        ("commit", "-m", "Red"),
        ("remote", "add", "origin", origin),
    ):
        git(*command)
    tries = [("tests/test_calc.py", ""), ("calc.py", "TWO = 4\n"), ("calc.py", "TWO = 2\n")]
    script = [{"content": "Fixed.", "file_writes": [{"path": path, "content": text}]} for path, text in tries]
    (tmp_path / "mock.json").write_text(json.dumps(script))
    monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(tmp_path / "mock.json"))
    monkeypatch.setenv("CI_WEBHOOK_SECRET", SECRET.decode())
    assert loop("check", "--json") == 0
    enforced = {
        clause["text"]: clause["enforced_by"] for clause in json.loads(capsys.readouterr().out)["clauses"]
    }
    assert enforced["The test suite passes"] and enforced["Edit or delete a test"]
    assert enforced["Reformat code that is not at fault"] is None

    with serving() as server:
        port = int(server.stdout.readline().rpartition(":")[2].strip("/\n"))
        assert post(port, json.dumps({"sha": git("rev-parse", "HEAD")}).encode()) == 202
        hear(server, "Push this fix?")
        (concern,) = loops.status("loop.yaml").concerns
        assert concern.state == "waiting" and git("-C", origin, "branch") == ""
        assert main(shlex.split(concern.answers[0])[1:]) == 0
        hear(server, "attempt 3 passed")
        server.terminate()
        assert server.wait() == 0
    receipts = loops.receipts("loop.yaml")
    assert [receipt.verdict for receipt in receipts] == ["failed", "failed", "passed"]
    assert git("-C", origin, "show", f"{receipts[2].branch}:calc.py") == "TWO = 2"
    assert git("diff", "--name-only", "HEAD", receipts[2].branch) == "calc.py"
    assert git("status", "--porcelain") == "" and len(git("worktree", "list").splitlines()) == 1


def test_knowledge_refresh():
    example("knowledge-refresh")
    source, entry = Path("sources/refunds.md"), Path("index/refunds.json")
    assert [loop("run"), loop("run")] == [0, 0] and len(loops.receipts("loop.yaml")) == 1
    for moment, text, code in (1, "# Refunds\n\nTwo days.", 0), (2, "# Emptied", 2):
        source.write_text(text)
        os.utime(source, (moment, moment))
        assert loop("run") == code
        assert json.loads(entry.read_text())["passages"] == ["Two days."]


def test_queue_worker(capsys):
    example("queue-worker")
    with open("queue.csv", "a") as queue:
        queue.write("4,\n5,Edsger\n6,Barbara\n")
    assert loop("run", "--dry-run") == 0 and not Path("cards").exists()
    assert loop("run") == 2 and len(os.listdir("cards")) == 5
    Path("queue.csv").write_text(Path("queue.csv").read_text().replace("4,", "4,Alan"))
    assert loop("status") == 0 and "4 is escalated: no progress" in capsys.readouterr().out
    assert main(shlex.split(json.loads(Path("escalations.jsonl").read_text())["answers"][0])[1:]) == 0
    assert [loop("pause"), loop("run")] == [0, 0] and not Path("cards/6.txt").exists()
    assert [loop("resume"), loop("run"), loop("receipts"), loop("dismiss", "4")] == [0, 0, 0, 1]
    assert Path("cards/4.txt").read_text() == "Dear Alan\n" and loops.status("loop.yaml").items == {"done": 6}


def test_threshold_monitor():
    example("threshold-monitor")
    assert loop("run") == 0 and not Path("alerts.jsonl").exists()
    Path("error-rate.txt").write_text("7.5\n")
    assert loop("serve") == 2
    assert "7.5 is greater" in json.loads(Path("alerts.jsonl").read_text())["evidence"]


@pytest.mark.slow
def test_sigterm_lets_the_work_in_hand_finish_and_starts_no_more():
    Path("queue.jsonl").touch()
    Path("loop.yaml").write_text(
        "objective: x\ntriggers: {queue: true, poll: 20ms}\nintake: queue.jsonl\n"
        "action: {command: 'echo > began; cat go'}\ngates: {command: 'true'}\n"
    )
    for name in "began", "go":
        os.mkfifo(name)
    with serving() as server:
        hear(server, "round 1")
        Path("queue.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
        Path("began").read_bytes()
        assert [loop("serve"), loop("run")] == [1, 0]
        server.terminate()
        hear(server, "stopping")
        Path("go").write_bytes(b"")
        assert server.wait() == 0
    assert loops.status("loop.yaml").items == {"done": 1, "pending": 1}


@pytest.mark.slow
def test_kill_9_loses_and_doubles_nothing():
    assert long.kills(count=24, longest=0.3).endswith("none twice")


def test_an_attempt_can_be_resumed_like_any_run():
    Path("loop.yaml").write_text(
        "objective: x\naction: {command: 'echo once >> log', approval: Sure}\ngates: {command: 'true'}\n"
    )
    assert loop("run") == 6
    run_id = "project.round-1-1.1"
    assert [main([verb, run_id]) for verb in ("approve", "resume", "show")] == [0, 0, 0]
    assert loop("run") == 6 and Path("log").read_text() == "once\n"
    assert loops.status("loop.yaml").items == {"done": 1, "waiting": 1}


def test_run_says_when_nobody_could_be_called(capsys):
    Path("loop.yaml").write_text(
        "objective: x\naction: {command: 'true'}\ngates: {command: 'false'}\nescalation: {command: 'false'}\n"
    )
    assert loop("run", "--json") == 2 and "not yet delivered: 1" in capsys.readouterr().err


def test_first_steps_say_what_is_missing(capsys):
    assert [main(["loop", "init", "knowledge-refresh"]) for _ in range(2)] == [0, 1]
    assert "exists already; name another" in capsys.readouterr().err
    assert loop("run", "--dry-run") == 1
    out, err = capsys.readouterr()
    assert not out and "sources: there is no such folder" in err
    Path("sources").mkdir()
    assert loop("run", "--dry-run") == 0 and capsys.readouterr().out == "There is nothing to do.\n"
