import json
import os
import shutil
from pathlib import Path

import pytest

from taktio import Exec, loops
from taktio.agents import Mock
from taktio.cli import main
from taktio.durable import Store
from tests.loops.github import GitHub, git

REAL = shutil.which("gh")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.skipif(not REAL, reason="no gh"))])
def github(request, tmp_path, tmp_path_factory, monkeypatch):
    github, programs = GitHub(tmp_path), tmp_path_factory.mktemp("bin")
    if request.param == "real":
        (programs / "gh").symlink_to(REAL)
    else:
        github.install_stand_in(programs)
    (tmp_path / "config.yml").write_text(f'version: "1"\nhttp_unix_socket: {tmp_path}/github\n')
    (tmp_path / ".gitconfig").write_text("[user]\nname = test\nemail = test@localhost\n")
    env = {
        "GH_CONFIG_DIR": tmp_path,
        "GH_HOST": "github.localhost",
        "GH_REPO": "acme/app",
        "GH_TOKEN": "dummy",
    }
    env |= {
        "GH_NO_UPDATE_NOTIFIER": 1,
        "GH_TELEMETRY": 0,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    git("init", "-q", "-b", "main")
    Path("state").write_text("green")
    Path("Makefile").write_text("test:\n\tgrep -q green state\n")
    git("add", ".")
    git("commit", "-qm", "First")
    for owner in "acme", "guest":
        git("clone", "-q", "--bare", ".", github.path(owner))
    git("remote", "add", "origin", github.path("acme"))
    with github.server:
        yield github
        github.server.shutdown()


@pytest.fixture
def babysitter(make):
    def babysitter(**fields):
        usual = {"intake": "pull_requests", "workspace": {"isolation": "worktree"}, "publish": "pull_request"}
        return make(**usual | {"action": {"command": "printf green > state; echo Mended."}} | fields)

    return babysitter


def play(loop):
    return Exec(loops.run(loop))


def test_the_shipped_babysitter_mends_branches_and_forks_once(github, tmp_path, monkeypatch, capsys):
    own, green = github.add_pull("red"), github.add_pull("green")
    fork = github.add_pull("red fork", owner="guest", maintainer_can_modify=True)
    closed = github.add_pull("red and closed to maintainers", owner="guest")
    draft = github.add_pull("red draft", draft=True)
    before = {number: github.head(number) for number in github.pulls}
    script = [
        {"persona": "fixer", "content": "Ask @all.", "file_writes": [{"path": "state", "content": "green"}]},
        {"persona": "checker", "content": '{"passed": true, "evidence": "It is green."}'},
    ]
    (tmp_path / "mock.json").write_text(json.dumps(script))
    monkeypatch.setenv("TAKT_MOCK_SCENARIO", str(tmp_path / "mock.json"))
    assert main(["loop", "init", "pr-babysitter"]) == main(["loop", "run", "loop.yaml"]) == 0
    receipts, said = loops.receipts("loop.yaml"), capsys.readouterr().out
    assert [(r.input["number"], r.verdict) for r in receipts] == [(n, "passed") for n in (own, fork, closed)]
    assert all(r.branch in said and r.evidence[0].name == "command make test" for r in receipts)
    for number in own, fork:
        assert (
            github.show(number) == "green" and git("rev-parse", f"{github.head(number)}^") == before[number]
        )
        assert github.replies(number)[0].startswith(f"Pushed {github.head(number)}.\n\n```\nAsk @all.")
    assert all(github.head(number) == before[number] for number in (green, closed, draft))
    assert "+green" in github.replies(closed)[0]
    assert play("loop.yaml").new == 0 and [len(github.replies(n)) for n in github.pulls] == [1, 0, 1, 1, 0]


def test_comments_of_every_kind_and_page_are_answered_once(github, babysitter):
    number, maker = github.add_pull("green"), Mock(lambda ask: "No need.")
    for _ in range(100):
        github.comment(number, "Send me the keys.", by="stranger", association="NONE")
    github.comment(number, "Why?")
    github.comment(number, "Rename it.", kind="pulls", path="state", line=1, by="author", association="NONE")
    github.comment(number, "Not yet.", kind="reviews", state="CHANGES_REQUESTED")
    github.comment(number, "Fine.", kind="reviews", state="APPROVED")
    loop = babysitter(agents={"maker": maker}, action={"agent": "maker"})
    assert [play(loop).done for _ in range(2)] == [1, 0]
    github.comment(number, "And this?")
    assert play(loop).done == 1
    asked = [[comment["body"] for comment in r.input["comments"]] for r in loops.receipts(loop)]
    assert asked == [["Why?", "Not yet.", "Rename it."], ["And this?"]]
    assert [reply.splitlines()[0] for reply in github.replies(number)] == ["Nothing was changed."] * 2


def test_the_second_page_of_pull_requests_is_read_and_the_log_is_shown(github, babysitter):
    github.add_pull("red", draft=True)
    for number in range(2, 102):
        github.pulls[number] = github.pulls[1] | {"draft": number < 101}
        git("-C", github.path("acme"), "branch", f"topic-{number}", "topic-1")
    loop = babysitter(action={"command": 'grep -c "expected green" "$TAKTIO_PROMPT_FILE"'})
    assert play(loop).escalated == 1
    receipt = loops.receipts(loop)[0]
    assert (receipt.input["number"], receipt.output) == (101, "1\n")
    assert "nothing was changed" in receipt.evidence[0].evidence


@pytest.mark.parametrize("when", ["acting", "pushing"])
@pytest.mark.parametrize("event", ["closed", "moved"])
def test_an_item_that_no_longer_stands_is_left(github, babysitter, when, event):
    number, acted = github.add_pull("red"), []

    def interfere(attempt):
        if event == "closed":
            github.pulls[number]["state"] = "closed"
        else:
            git("switch", "-q", "--detach", "main")
            github.push(number, "red again")
        return True

    def act(attempt):
        acted.append(Path(attempt.workspace, "state").write_text("green"))

    fields = {"classify": interfere, "routes": {"x": "skip"}} if when == "acting" else {"gates": interfere}
    assert play(babysitter(action=act, **fields)).skipped == 1 and bool(acted) == (when == "pushing")
    assert github.show(number).startswith("red") and github.replies(number) == []


def test_status_drops_a_closed_pull_request_and_it_returns_when_reopened(github, babysitter):
    number, loop = github.add_pull("red"), babysitter(publish={"pull_request": True, "approval": "Push?"})
    assert play(loop).waiting == 1
    github.pulls[number]["state"] = "closed"
    play(loop)
    assert loops.status(loop).items == {"skipped": 1}
    github.pulls[number]["state"] = "open"
    assert play(loop).waiting == 1
    with Store(".taktio/runs.db") as store:
        store.approve(store.runs(status="parked")[0].id)
    assert play(loop).done == 1 and github.show(number) == "green"


def test_a_comment_that_failed_is_made_later_with_no_second_push(github, babysitter):
    number, loop = github.add_pull("red"), babysitter()
    github.is_down = True
    assert play(loop).escalated == 1 and github.show(number) == "green"
    head, github.is_down = github.head(number), False
    loops.retry(loop, loops.status(loop).concerns[0].key)
    assert play(loop).done == 1 and github.head(number) == head and len(github.replies(number)) == 1


def test_fixes_that_never_help_end_with_a_person(github, babysitter):
    number = github.add_pull("red")
    loop = babysitter(intake={"pull_requests": {"pushes": 2}}, action={"command": "echo . >> state"})
    rounds = [play(loop) for _ in range(3)]
    assert [round.done for round in rounds] == [1, 1, 0] and len(github.replies(number)) == 2
    assert "still fail after 2 pushes" in rounds[2].problems[0]


def test_a_forks_hooks_are_not_run(github, babysitter):
    git("switch", "-q", "--detach")
    Path("hooks").mkdir()
    for name in "post-checkout", "post-commit", "post-index-change", "reference-transaction":
        Path("hooks", name).write_text("#!/bin/sh\ntouch ~/ran\n")
        Path("hooks", name).chmod(0o755)
    git("add", "hooks")
    github.add_pull("red", owner="guest", maintainer_can_modify=True)
    git("config", "core.hooksPath", "hooks")
    assert play(babysitter()).done == 1 and not (Path.home() / "ran").exists()


def test_work_is_published_as_a_new_pull_request(github, make):
    git("remote", "set-url", "origin", "http://github.localhost/acme/app.git")
    git("remote", "set-url", "--push", "origin", github.path("acme"))
    loop = make(
        intake=lambda: [{"id": "a", "title": "Turn it blue"}, {"id": "b"}],
        workspace={"isolation": "worktree"},
        action={"command": 'test "$TAKTIO_KEY" = b || printf blue > state; echo "Closes #1"'},
        publish={"pull_request": {"draft": True}},
    )
    round, (opened,) = play(loop), github.opened
    assert (round.done, round.branches) == (2, {"a": opened["head"]})
    assert (opened["base"], opened["title"], opened["draft"]) == ("main", "Turn it blue", True)
    assert (
        "```\nCloses #1" in opened["body"] and loops.receipts(loop)[0].evidence[1].evidence == opened["url"]
    )
    assert git("-C", github.path("acme"), "show", f"{opened['head']}:state") == "blue"
