"""What a release has stored opens in every later one. If a test here fails, see docs/store-format.md."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from taktio import Exec, workflows
from taktio.durable import Store, StoreError
from taktio.workflows import queue
from taktio.workflows.plan import Plan
from tests.workflows.archives import STORE, git, project_at, sql, swap, taktio

ARCHIVE = Path(__file__).with_name("format-1.zip")
TOP = "/tmp/taktio-workflows-1"


@pytest.fixture
def project():
    with project_at(TOP, ARCHIVE) as folder:
        yield folder


def listed(problems=None):
    with Store(STORE) as store:
        return queue.tasks(str(Path.cwd()), store, [] if problems is None else problems)


def approve_the_parked_task():
    with Store(STORE) as store:
        (run,) = store.runs(status="parked")
        assert store.approve(run.id, note="Aesop").text == "Which name shall I sign with?"
    return run.id


def resumed(run_id):
    done = taktio("resume", run_id, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_parked_run_goes_on_to_its_end(project):
    result = resumed(run_id := approve_the_parked_task())
    steps = "plan note grade share write write reviews _loop_judge_write_reviews write reviews skim mark"
    assert result["steps"] == [*steps.split(), "sign", "sign"]
    assert (result["tokens"], result["reports"]) == (62, ["plan.md"])
    assert (
        git("show", f"taktio/{run_id}:story.txt", f"taktio/{run_id}:signature.txt") == "A red fox.\nSigned."
    )
    events = map(json.loads, Path(result["folder"], "log.jsonl").read_text().splitlines())
    assert [event["persona"] for event in events if event["type"] == "agent_call"] == result["agent_calls"]


def test_the_queue_is_whole(project):
    completed, _, pending = tasks = listed()
    assert [task.status for task in tasks] == ["completed", "waiting", "pending"]
    Exec(queue.merge(completed))
    assert Path("draft.txt").read_text() == "A draft.\n"
    (run,) = json.loads(taktio("run", "--json").stdout)["runs"]
    assert (run["run_id"], run["status"]) == (pending.id, "completed")


def test_a_failed_run_is_retried_from_inside_its_call(project):
    result = Exec(workflows.run("short", task="Fail", retry_of="failed"))
    assert (result.status, result.steps) == ("completed", ["both", "mark"])
    assert result.agent_calls == ["marker"]


def test_runs_that_ended_give_their_results_and_replay_to_the_same(project):
    def results():
        with Store(STORE) as store:
            commit = Exec(store.resume(run_id)).commit
        options = {"task": "Fail", "project_dir": project, "run_id": "failed", "retry_of": "first"}
        return commit, Exec(workflows.run("short", **options))

    run_id, steps = listed()[0].id, sql(STORE, "SELECT count(*) FROM steps")
    commit, failed = results()
    assert commit == git("rev-parse", f"taktio/{run_id}") and "I have no pen" in failed.error
    sql(STORE, "UPDATE runs SET status = 'interrupted', value = NULL WHERE status != 'parked'")
    assert results() == (commit, failed) and sql(STORE, "SELECT count(*) FROM steps") == steps


def test_the_archive_holds_every_class_of_a_plan(project):
    """A class that is new needs a run in a new archive, or nothing would hold it to its name."""
    stored = b"".join(value for (value,) in sql(STORE, "SELECT value FROM steps WHERE label = 'prepare'"))
    found = set(re.findall(rb"taktio\.workflows[\w.]*:(\w+)", stored))
    assert set(msgspec.json.schema(Plan)["$defs"]) == set(map(bytes.decode, found))


def test_a_later_journal_is_refused_and_can_still_be_resumed(project):
    run_id = approve_the_parked_task()
    changes = (b"version\1", b"version\2"), (b"model:Facet", b"model:Later")
    for now, later in changes:
        swap("steps", "label = 'prepare'", now, later)
    with Store(STORE) as store:
        with pytest.raises(StoreError, match="format 2, newer than 1; upgrade"):
            Exec(store.resume(run_id))
        for now, later in changes:
            swap("steps", "label = 'prepare'", later, now)
        assert Exec(store.resume(run_id)).status == "completed"


def test_what_is_later_holds_up_no_other_task(project):
    completed, parked, pending = listed()
    for path in Path(f".taktio/tasks/{pending.id}.json"), Path(".taktio/runs/failed/meta.json"):
        path.write_text(json.dumps({"version": 2}))
    swap("arguments", "serial = 4", b"pipeline", b"whatever")  # The parked run's request.
    assert listed(problems := []) == [completed]
    assert pending.id in problems[0] and parked.id in problems[1]
    assert all(problem.endswith("upgrade taktio") for problem in problems)
    with pytest.raises(StoreError, match=r"meta\.json has format 2"):
        Exec(workflows.run("short", task="Fail", retry_of="failed"))


def test_in_a_moved_project_a_run_needs_its_old_path_and_a_merge_does_not(project):
    run_id = approve_the_parked_task()
    moved = project.rename(project.with_name("moved"))
    refused = taktio("resume", run_id)
    assert refused.returncode == 1 and f"began in {project}, which is gone" in refused.stderr
    assert "git worktree repair" in taktio("list", "delete", run_id).stderr
    Exec(queue.merge(listed()[0]))
    assert Path("draft.txt").exists() and not project.exists()
    project.symlink_to(moved)
    assert resumed(run_id)["status"] == "completed"
