"""What a release has stored opens in every later one. On a failure, see docs/reference/store-format.md."""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import msgspec
import pytest

from taktio import Exec, handle, workflows
from taktio.agents import Ask
from taktio.cli import main
from taktio.durable import Parked, Store, StoreError
from taktio.workflows import queue
from taktio.workflows.plan import Plan
from taktio.workflows.program import start
from tests.workflows import fixture_killed
from tests.workflows.archives import STORE, git, project_at, sql, swap, taktio

ARCHIVE = Path(__file__).with_name("format-1.zip")
TOP = "/tmp/taktio-workflows-1"  # Where the archives were made.
STORED = """
    AgentStep Aggregate CallStep Chunk CommandGate Comparison CompletionRetry Condition Constant Contains
    DynamicFacets Exists Facet FileWrite Frame GateOverrides LoopMonitor McpServer OutputContract ParallelStep
    Permissions Persona Place Plan PlanFormat PoolEntry Problem ProviderTarget Ref ResumePoint Routes Rule
    ScenarioEntry Selection Selector Settings SharedRule SubStepOutcome SystemStep Team Truth
    GitSettings Workflow
    Sandbox
"""


@pytest.fixture
def project(request, tmp_path):
    top = TOP if getattr(request, "param", None) == "in place" else f"{tmp_path}/moved"
    with project_at(top, ARCHIVE) as folder:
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
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["resume", run_id, "--json"]) == 0
    return json.loads(printed.getvalue())


@pytest.mark.parametrize("project", ["in place", "moved"], indirect=True)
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


def test_runs_that_were_killed_in_mid_step_go_on_and_repeat_no_effect_blindly(tmp_path):
    with project_at(f"{tmp_path}/moved", fixture_killed.ARCHIVE):
        (task,) = listed()
        assert task.status == "interrupted" and b"agentran" in Exec(queue.diff(task))
        assert resumed(task.id)["agent_calls"] == ["planner", "default", "default"]
        assert "was cut short" in git("show", f"{task.branch}:agent.txt")

        (gate,) = Path(".taktio/runs").glob("*-gate-*")
        assert sorted(resumed(gate.name)["agent_calls"]) == ["coder", "reader"]
        assert Path("gate.txt").read_text() == "ran\nran\n"

        result, model = fixture_killed.use_a_tool("Checked.")
        assert result.status == "completed" and "may or may not" in model.asks[0].messages[-1].content
        assert Path("tool.txt").read_text() == "ran\n"


def test_the_classes_of_a_plan_keep_their_names():
    """Each is a tag in users' stores. To rename one, give it `__tag__`; to add one, add it here."""
    assert set(msgspec.json.schema(Plan)["$defs"]) == set(STORED.split())


def test_a_later_journal_is_refused_and_can_still_be_resumed(project):
    run_id = approve_the_parked_task()
    changes = (b"version\1", b"version\3"), (b"model:Facet", b"model:Later")
    for now, later in changes:
        swap("steps", "label = 'prepare'", now, later)
    with Store(STORE) as store:
        with pytest.raises(StoreError, match="format 3, newer than 2; upgrade"):
            Exec(store.resume(run_id))
        for now, later in changes:
            swap("steps", "label = 'prepare'", later, now)
        assert Exec(store.resume(run_id)).status == "completed"


def test_what_is_later_holds_up_no_other_task(project):
    completed, parked, pending = listed()
    for path in Path(f".taktio/tasks/{pending.id}.json"), Path(".taktio/runs/failed/meta.json"):
        path.write_text(json.dumps({"version": 3}))
    swap("arguments", "serial = 4", b"pipeline", b"whatever")  # The parked run's request.
    assert listed(problems := []) == [completed]
    assert pending.id in problems[0] and parked.id in problems[1]
    assert all(problem.endswith("upgrade taktio") for problem in problems)
    with pytest.raises(StoreError, match=r"meta\.json has format 3"):
        Exec(workflows.run("short", task="Fail", retry_of="failed"))


def park(bench, program):
    rules = [{"condition": "ask", "requires_user_input": True}, {"condition": "ok", "next": "COMPLETE"}]
    bench.workflow(bench.step("a", rules=rules))
    bench.commit()
    writes = {"file_writes": [{"path": "f", "content": "x"}]}
    bench.script(("a", "Which?"), 1, ("a", "Done", writes), 2)
    with pytest.raises(Parked):
        program()
    with Store(STORE) as store:
        store.approve("r")


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("way", ["call", "branch", "command", "inside a program"])
@pytest.mark.slow
def test_a_parked_run_goes_on_where_its_project_is_now(bench, relocate, way):
    def program():
        if way != "inside a program":
            return bench.run(run_id="r", branch=None if way == "call" else "work")
        with Store(STORE) as store:
            return Exec(store.run("r", bench.program))

    Path(".taktio").mkdir()
    park(bench, program)
    old, bench.root = bench.root, bench.outside / "new"
    relocate(old, bench.root)
    bench.monkeypatch.chdir(bench.root)
    folder = resumed("r")["folder"] if way == "command" else program().folder
    assert folder.startswith(f"{bench.root}/") and len(bench.prompts("a")) == 2
    assert f"## Working directory\n{bench.root}" in bench.prompts("a")[1]
    assert (bench.git("show", "work:f") if way in ("branch", "command") else Path("f").read_text()) == "x"
    assert not list(old.rglob("f")) and old.exists() == (relocate is shutil.copytree)


def test_a_parked_run_goes_on_after_the_engines_prompts_are_reworded(bench):
    park(bench, lambda: bench.run(run_id="r"))
    bench.monkeypatch.setattr("taktio.workflows.format.prompts._standing_rules", lambda step: "Reworded.")
    bench.monkeypatch.setattr("taktio.workflows.engine.judging._JUDGE", "Reworded.")
    assert bench.run(run_id="r").status == "completed"
    assert ["Reworded." in prompt for prompt in bench.prompts("a")] == [False, True]


@pytest.mark.slow
def test_a_task_keeps_its_one_owner_when_its_agent_reads_the_stores_files(bench):
    """Closing any descriptor of a file drops the process's POSIX locks on it."""
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.commit()
    assert main(["add", "-w", "w", "--provider", "mock", "x"]) == 0
    others = []

    def read_and_compete(ask):
        for path in filter(Path.is_file, Path(".taktio").rglob("*")):
            path.read_bytes()
        others.append(taktio("run"))
        return ask.perform()

    with Store(STORE) as store:
        assert Exec(handle(start(listed()[0].request, store), {Ask: read_and_compete})).status == "completed"
    assert "No task is ready" in others[0].stdout and len(bench.prompts()) == 1
    assert [task.status for task in listed()] == ["completed"]
