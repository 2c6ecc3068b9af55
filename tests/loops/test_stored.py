"""What a release has stored opens in every later one. On a failure, see docs/reference/store-format.md."""

import json
from pathlib import Path

import pytest

from taktio import Exec, loops
from taktio.durable import Store, StoreError
from tests.loops.fixture import ARCHIVE, TOP
from tests.workflows.archives import STORE, git, project_at, sql, swap, taktio

LEDGER = f"{STORE}-loops/job/state.db"


@pytest.fixture(autouse=True)
def project():
    with project_at(TOP, ARCHIVE) as folder:
        yield folder


def approve(*run_ids):
    with Store(STORE) as store:
        for run_id in run_ids:
            store.approve(run_id)


@pytest.mark.slow
def test_a_loop_with_waiting_items_goes_on_to_its_end():
    status, before = loops.status("job.yaml"), loops.receipts("job.yaml")
    assert status.items == {"done": 1, "escalated": 1, "waiting": 2, "pending": 1}
    assert [concern.key for concern in status.concerns] == ["b", "c", "d"]
    assert (status.last_round.new, status.unsent) == (5, 0)
    assert [(each.key, each.verdict) for each in before] == [
        ("a", "passed"),
        ("b", "failed"),
        ("b", "failed"),
    ]
    approve("job.c-3.1", "job.d-4.1")
    loops.dismiss("job.yaml", "b")
    done = taktio("loop", "run", "job.yaml", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["done"] == 3, done.stderr
    assert Path("published").read_text() == "CD" and git("show", "taktio/job.c-3.1:c.txt") == "C"
    assert loops.status("job.yaml").items == {"done": 4, "dismissed": 1}
    after = loops.receipts("job.yaml")
    assert after[:3] == before and [(each.key, each.attempt) for each in after[3:]] == [(k, 1) for k in "cde"]


def test_a_later_ledger_or_attempt_is_refused():
    loops.status("job.yaml")
    assert sql(LEDGER, "PRAGMA user_version") == [(2,)]
    sql(LEDGER, "PRAGMA user_version = 3")
    with pytest.raises(loops.LoopError, match=r"format is 3, newer .* upgrade"):
        Exec(loops.run("job.yaml"))
    swap("arguments", "1", b"version\1", b"version\3")
    with Store(STORE) as store, pytest.raises(StoreError, match="format 3, newer than 2; upgrade"):
        store.resume("job.c-3.1")


def test_attempts_go_on_in_a_moved_project(project):
    project.rename(project.with_name("moved"))
    approve("job.c-3.1", "job.d-4.1")
    assert Exec(loops.run("job.yaml")).done == 3 and Path("published").read_text() == "CD"
    assert not project.exists() and len(git("worktree", "list").splitlines()) == 1
