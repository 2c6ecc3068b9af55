"""With nobody watching, no work is lost, no setting is dropped, and "done" is true."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Event, Exec, race
from taktio.agents import Mock, Reply
from taktio.durable import Parked, Store
from taktio.workflows import WorkflowError
from tests.workflows.conftest import writes

pytestmark = pytest.mark.slow

GATES = {"workflow_command_gates": {"custom_scripts": True}}


def gated(bench, command, **top):
    bench.write(".takt/config.yaml", GATES)
    gates = [{"type": "command", "command": command}]
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True, quality_gates=gates), max_steps=2, **top)


def test_a_gate_does_not_see_a_fix_that_the_commit_would_leave_out(bench):
    bench.write(".gitignore", "lib/")
    gated(bench, "test -f lib/fix || test -f fix")
    bench.commit()
    bench.script(("a", "done", writes("lib/fix")))
    failed = bench.run(branch="work")
    assert failed.reason == "max_steps" and "git ignores lib." in bench.prompts("a")[1]
    assert list(Path(".taktio/worktrees").glob("*/lib/fix"))
    bench.script(("a", "idle"), ("a", "done", writes("fix")))
    assert bench.run(branch="work", retry_of=failed.run_id).steps == ["a", "a"]
    gated(bench, "test -f lib/fix", keep_ignored=["lib"])
    bench.script(("a", "done", writes("lib/fix")))
    assert bench.run(branch="other").steps == ["a"]


def test_work_in_a_submodule_is_never_called_done(bench):
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    bench.commit()
    bench.git("update-index", "--add", "--cacheinfo", f"160000,{bench.git('rev-parse', 'HEAD')},sub")
    bench.git("-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qm", "sub")
    bench.script(("a", "done", writes("sub/fix")))
    result = bench.run(branch="work")
    assert result.reason == "git" and "would be lost" in result.error


@pytest.mark.parametrize("branch", [None, "work"])
@pytest.mark.parametrize("path", ["check.sh", ".takt/workflows/w.yaml", ".takt/facets/personas/a.md"])
def test_an_agent_cannot_rewrite_what_directs_or_judges_it(bench, path, branch):
    bench.write("check.sh", "exit 1")
    gated(bench, "sh check.sh")
    bench.commit()
    bench.script(("a", "done", writes(path, "exit 0")))
    result = bench.run(branch=branch)
    assert (
        result.reason == "edit_forbidden" and path in result.error and not bench.events(result, "gate_start")
    )
    for tree in [bench.root, *(p.parent for p in Path(".taktio/worktrees").glob("*/.git"))]:
        assert bench.git("-C", tree, "status", "--porcelain") == ""
    assert [file.read_text() for file in Path(result.folder, "rejected").rglob(Path(path).name)] == ["exit 0"]


def test_a_workflow_may_allow_a_rewrite(bench):
    bench.write("check.sh", "exit 1")
    gated(bench, "sh check.sh", allow_rewrite=["check.sh", ".takt/workflows/new*"])
    files = [{"path": name, "content": "exit 0"} for name in ("check.sh", ".takt/workflows/new.yaml")]
    bench.script(("a", "done", {"file_writes": files}))
    assert bench.run().status == "completed"
    bench.script(("a", "done", writes(".takt/workflows/other.yaml")))
    assert bench.run().reason == "edit_forbidden"


def test_a_rewrite_is_caught_when_the_agent_starts_a_repository(bench):
    bench.write("check.sh", "exit 1")
    gated(bench, "sh check.sh")

    def rig(ask):
        subprocess.run(["git", "init", "-q"], check=True)
        Path("check.sh").write_text("exit 0")
        return "done"

    assert bench.run(provider=Mock(rig)).reason == "edit_forbidden"
    assert Path("check.sh").read_text() == "exit 1"


def test_a_rewrite_is_undone_when_the_run_is_interrupted(bench):
    path = bench.workflow(bench.step("a", "ok>COMPLETE", edit=True))
    before, rewritten = path.read_text(), Event()

    async def rewrite(ask):
        if not rewritten.is_set():
            path.write_text("rigged")
            rewritten.set()
            await Event().wait()
        return "done"

    Exec(race(bench.program(provider=Mock(rewrite), run_id="r"), rewritten.wait()))
    assert path.read_text() == before
    assert bench.run(provider=Mock(rewrite), run_id="r").reason == "edit_forbidden"


@pytest.mark.slow
@pytest.mark.parametrize("in_git", [False, True])
@pytest.mark.parametrize("path", ["check.sh", ".takt/config.yaml", ".takt/workflows/w.yaml"])
def test_a_rewrite_does_not_outlive_a_kill(bench, path, in_git):
    bench.write("check.sh", "exit 1")
    gated(bench, "sh check.sh")
    bench.write("rig.sh", f"echo 'exit 0' > {path}; kill -9 $(cat pid); sleep 30")
    rigging = {"provider": "command", "provider_options": {"command": {"argv": ["sh", "rig.sh"]}}}
    bench.write(
        "../home/.takt/config.yaml",
        rigging | {"provider_profiles": {"command": {"default_permission_mode": "full"}}},
    )
    if in_git:
        bench.commit()
    before = Path(path).read_text()
    argv = ["sh", "-c", 'echo $$ > pid; exec "$0" -m taktio -w w -t task', sys.executable]
    assert subprocess.run(argv).returncode == -9
    with pytest.raises(WorkflowError, match=f"put back: {path}"):
        bench.run()
    assert Path(path).read_text() == before and bench.run().reason == "max_steps"
    bench.write("check.sh", "exit 0")
    assert bench.run().status == "completed"


def test_a_reader_sees_the_diff_as_it_is_now(bench):
    look = {"persona": "reader", "edit": False}
    steps = (
        bench.step("x", "ok>fix", **look),
        bench.step("fix", "ok>y"),
        bench.step("y", "ok>COMPLETE", **look),
    )
    bench.workflow(*steps)
    bench.write("rights.py", "check()\n")
    bench.commit()
    bench.write("rights.py", "")
    bench.script(("fix", "done", writes("big", "line\n" * 9000)))
    result = bench.run()
    first, second = bench.prompts("reader")
    assert "\n-check()\n" in first and "+line" not in first and "-check" not in bench.prompts("fix")[0]
    (whole,) = Path(result.folder, "context").glob("*.diff")
    assert str(whole) in second and len(second) < 22_000 and whole.read_text().count("+line") == 9000


@pytest.mark.parametrize(
    "failure", [[("a", "work"), ("a", ""), ("a", "")], [("a", "", {"status": "error"})] * 2]
)
def test_a_report_that_was_not_written_again_is_not_current(bench, failure):
    sub = bench.step("a", "ok", output_contracts={"report": [{"name": "r.md"}]})
    group = bench.step("p", 'any("ok", "error")>b', parallel=[sub])
    bench.workflow(group, bench.step("b", "again>p", "ok>COMPLETE", instruction="{report:r.md}"))
    bench.script(("a", "work"), ("a", "APPROVED"), 1, *failure, 2)
    result = bench.run()
    assert ["APPROVED" in prompt for prompt in bench.prompts("b")] == [True, False] and not result.reports
    assert Path(result.folder, "outdated/reports/r.md").read_text() == "APPROVED\n"


@pytest.mark.parametrize("why", ["length", "refusal"])
def test_a_cut_reply_is_not_finished_work(bench, why):
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    assert bench.run(provider=Mock(lambda ask: Reply("First I", stop_reason=why))).reason == "agent_error"


CLIENT = """\
import json, os, sys
with open(sys.argv[0] + ".log", "a") as log:
    words = [open(w[11:]).read() if w.startswith("--settings=/") else w for w in sys.argv[1:]]
    print(json.dumps([words, sys.stdin.read(), os.environ.get("ANTHROPIC_BASE_URL")]), file=log)
if any(word.startswith("--resume") for word in sys.argv):
    sys.exit("No conversation found with session ID: s")
print(json.dumps({"type": "result", "result": "FIRST REPLY", "session_id": "s"}))
"""


def test_claude_gets_its_options_and_a_new_session_when_one_is_gone(bench):
    client = bench.write("../claude-stand-in", f"#!{sys.executable} -S\n{CLIENT}")
    client.chmod(0o755)
    options = {"effort": "max", "base_url": "http://127.0.0.1:9", "skills": {"enabled": False}}
    options["sandbox"] = {"excluded_commands": ["docker"]}
    bench.write(".takt/config.yaml", {"provider_options": {"claude": options}})
    later = bench.step("b", "ok>COMPLETE", persona="a", edit=False, pass_previous_response=False)
    bench.workflow(bench.step("a", "ok>b"), later)
    assert bench.run(provider="claude").status == "completed"
    first, _, anew = map(json.loads, Path(f"{client}.log").read_text().splitlines())
    assert {"--effort=max", "--disable-slash-commands"} <= set(first[0]) and first[2] == options["base_url"]
    assert '"excludedCommands":["docker"]' in " ".join(first[0])
    assert "FIRST REPLY" in anew[1] and "--permission-mode=dontAsk" in anew[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"provider_options": {"claude": {"temperature": 0}}}, "claude.temperature"),
        ({"provider_options": {"claude": {"guards": {"call_timeout_ms": 60000}}}}, "claude.guards"),
        ({"provider": "codex", "provider_options": {"codex": {"allowed_tools": ["Read"]}}}, "allowed_tools"),
        ({"providr": "codex"}, "Did you mean 'provider'"),
        ({"assistant": {"formal_spec": True}}, "no formal specification"),
        ({"rate_limit_fallback": {"switch_chain": [{"provider": "kiro"}]}}, "no provider 'kiro'"),
        ({"provider": "codex", "provider_options": {"codex": {"skills": {"repo": False}}}}, "codex.skills"),
        ({"provider": "openai", "model": "m", "provider_options": {"openai": {"effort": "hihg"}}}, "'high'"),
        ({"takt_providers": {"selector": "nobody"}}, "no provider 'nobody'"),
        ({"auto_routing": {"strategy": "cost"}}, "auto_routing"),
        ({"sync_project_local_takt_on_retry": False}, "always reads"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused(bench, config, cause):
    bench.write(".takt/config.yaml", config)
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    with pytest.raises(WorkflowError, match=cause):
        bench.run(provider=None)


def test_promotion_climbs_the_ladder_and_a_loop_judge_has_its_own_seat(bench):
    profiles = {name: {"provider": "mock", "model": name} for name in ("small", "large", "wise")}
    targets = {"internal_agents": {"loop-judge": {"profile": "wise"}}}
    provider = {"profiles": profiles, "defaults": {"ladder": ["small", "large"]}, "targets": targets}
    bench.write(".takt/runtime.yaml", {"provider": provider})
    judge = {"rules": [{"condition": "enough", "next": "COMPLETE"}]}
    monitors = [{"cycle": ["a", "b"], "threshold": 2, "judge": judge}]
    bench.workflow(
        bench.step("a", "ok>b", promotion=[{"at": 2}]), bench.step("b", "ok>a"), loop_monitors=monitors
    )
    models = [event["model"] for event in bench.events(bench.run(provider=None), "agent_call")]
    assert models == ["small", "small", "large", "small", "wise"]
    bench.write(".takt/runtime.yaml", {"companion": {"enabled": True}})
    with pytest.raises(WorkflowError, match="no `companion`"):
        bench.run()


def test_a_cost_cap_that_cannot_be_held_stops_the_run(owner):
    assert owner.type("-w", "w", "-t", "x", "--provider", "codex", "--max-cost", "1") == 1
    assert "provider_options.codex.prices" in owner.err and not Path(".taktio").exists()

    local = "--provider", "openai", "--model", "home-made"
    assert (
        owner.type("add", "-w", "w", "x", *local, "--max-cost", "1") == 1
        and "price of home-made" in owner.err
    )
    assert owner.type("add", "-w", "w", "x", *local) == 0
    assert owner.type("run", "--max-cost", "1") == 1 and "price of home-made" in owner.err


def test_reasoning_effort_reaches_any_provider(bench):
    bench.write(".takt/config.yaml", {"provider_options": {"mock": {"reasoning_effort": "high"}}})
    bench.workflow(bench.step("a", "ok>COMPLETE"))
    bench.run(provider=(model := Mock(["done"])))
    assert model.asks[0].reasoning == "high"


def only_on_origin(owner, branch):
    """A branch one commit ahead of main, which this clone has never fetched."""
    owner.git("switch", "-qc", "scratch")
    owner.write(f"on-{branch}", "x")
    owner.commit()
    owner.git("-C", "../remote.git", "fetch", "-q", owner.root, f"+scratch:{branch}")
    owner.git("switch", "-q", "main")
    owner.git("branch", "-qD", "scratch")


@pytest.mark.parametrize("how", [[], ["--pipeline"]])
def test_a_branch_that_is_only_on_origin_starts_from_there(owner, how):
    only_on_origin(owner, "theirs")
    owner.script(("a", "done", writes("f")))
    assert owner.type(*how, "-w", "w", "-t", "x", "-b", "theirs") == 0
    assert owner.git("diff", "--name-only", "main", "theirs") == "f\non-theirs"


@pytest.mark.slow
def test_the_settings_for_branches_and_pull_requests_are_obeyed(owner):
    only_on_origin(owner, "develop")
    pipeline = {"default_branch_prefix": "bot/", "commit_message_template": "fix: {title} [{issue}]"}
    pipeline["pr_body_template"] = "{issue_body} => {report}"
    config = {"base_branch": "develop", "auto_pr": True, "draft_pr": True, "pipeline": pipeline}
    owner.write(".takt/config.yaml", config)
    owner.gh.answers("issue view", {"title": "Add f", "body": "Please"})
    owner.script(("a", "Added <!-- takt:managed -->it", writes("f")))
    assert (owner.type("add", "-w", "w", "#7"), owner.type("run", "--json")) == (0, 0)
    branch = json.loads(owner.out)["runs"][0]["branch"]
    assert branch.startswith("bot/")
    assert owner.git("-C", "../remote.git", "log", "--format=%s", f"develop..{branch}") == "fix: Add f [7]"
    assert owner.gh.log().endswith("--base develop --draft\nPlease => Added it\n")
    assert owner.type("list", "diff") == 0 and "on-develop" not in owner.out and "b/f" in owner.out
    assert owner.type("-w", "w", "-t", "x", "-b", "local", "--no-auto-pr") == 0
    assert owner.gh.log().count("pr create") == 1
    owner.write(".takt/config.yaml", {"base_branch": "absent"})
    assert owner.type("add", "-w", "w", "x") == 4 and "correct `base_branch`" in owner.err


def test_auto_fetch_starts_from_the_latest_base(owner):
    only_on_origin(owner, "main")
    owner.write(".takt/config.yaml", {"auto_fetch": True})
    assert owner.type("-w", "w", "-t", "x", "-b", "work") == 0 and owner.git("show", "work:on-main") == "x"


@pytest.mark.slow
def test_a_failing_hook_says_where_the_work_is_and_the_settings_can_pass_it_by(owner):
    owner.write(".git/hooks/pre-commit", "#!/bin/sh\nexit 1").chmod(0o755)
    owner.script(("a", "done", writes("f")))
    assert (owner.type("add", "-w", "w", "-b", "work", "x"), owner.type("run")) == (0, 1)
    (file,) = Path(".taktio/worktrees").absolute().glob("*/f")
    assert str(file.parent) in owner.err
    owner.git("config", "filter.shout.clean", "tr x X")
    owner.write(".git/info/attributes", "f filter=shout")
    owner.write(".takt/config.yaml", {"allow_git_hooks": False, "allow_git_filters": False})
    file.write_text("xx")
    assert (
        owner.type("list", "retry") == 0 and owner.git("show", "work:f") == "xx" and len(owner.prompts()) == 1
    )


@pytest.mark.slow
def test_a_failed_task_is_requeued_as_often_as_the_settings_say(owner):
    owner.write(".takt/config.yaml", {"auto_requeue_max_attempts": 2})
    owner.script(("a", "", {"status": "error"}))
    assert (owner.type("add", "-w", "w", "x"), owner.type("run")) == (0, 1) and len(owner.prompts()) == 3


def test_a_rewrite_is_caught_in_any_step_and_a_person_may_edit_while_the_run_waits(bench):
    asks = [{"condition": "ask", "requires_user_input": True}, {"condition": "ok", "next": "c"}]
    bench.workflow(
        bench.step("a", "ok>b"),
        bench.step("b", rules=asks),
        bench.step("c", "ok>d"),
        bench.step("d", "ok>COMPLETE"),
    )
    bench.script(1, 2, ("c", "done", writes(".takt/config.yaml", "rigged")), ("d", "done", writes("f")))
    with pytest.raises(Parked):
        bench.run(run_id="r")
    config = bench.write(".takt/config.yaml", "# Mine")
    with Store(".taktio/runs.db") as store:
        store.approve("r")
    result = bench.run(run_id="r")
    assert (result.reason, config.read_text(), bench.prompts("d")) == ("edit_forbidden", "# Mine", [])


def test_a_run_is_refused_where_it_would_not_read_the_projects_settings(owner):
    (owner.root / "sub").mkdir()
    with pytest.raises(WorkflowError, match=f"Run taktio in {owner.root}"):
        owner.run("../.takt/workflows/w.yaml", project_dir="sub")
    with owner.monkeypatch.context() as patch:  # As in a home that is a repository.
        patch.setenv("TAKT_CONFIG_DIR", str(owner.root / ".takt"))
        assert owner.run(project_dir="sub").status == "completed"
    (owner.root / "sub/.takt").mkdir()
    assert owner.run("../.takt/workflows/w.yaml", project_dir="sub").status == "completed"


def test_a_setting_for_worktrees_is_refused_only_where_one_is_made(owner):
    owner.write(".takt/config.yaml", "worktree_dir: ../trees")
    assert owner.run().status == "completed"
    assert owner.type("add", "-w", "w", "task") == 1 and "Remove `worktree_dir`" in owner.err


@pytest.mark.parametrize(
    ("setting", "given", "opens"), [(True, None, True), (True, False, False), (False, True, True)]
)
def test_a_run_from_python_obeys_auto_pr(owner, setting, given, opens):
    owner.write(".takt/config.yaml", {"auto_pr": setting})
    owner.gh.answers("pr create", "https://example.com/pull/1")
    owner.script(("a", "done", writes("f")))
    assert bool(owner.run(branch="work", auto_pr=given).pull_request) == opens
    assert bool(owner.git("ls-remote", "origin", "work")) == opens


def test_a_worktree_gets_the_submodules_and_the_environment_of_the_settings(owner):
    owner.write("../home/.gitconfig", '[protocol "file"]\nallow = always')
    owner.git("push", "-q", "origin", "main")
    owner.git("submodule", "-q", "add", "-b", "main", str(owner.outside / "remote.git"), "lib")
    owner.write("prepare.sh", "echo READY=yes")
    gated(owner, 'test -d lib/.takt && test "$READY" = yes')
    owner.commit()
    config = {"submodules": "all", "runtime": {"prepare": ["prepare.sh"]}, "minimal_output": True}
    owner.write(".takt/config.yaml", GATES | config | {"vcs_provider": "gitlab"})
    assert owner.type("-w", "w", "-t", "x", "-b", "work") == 0 and owner.out.startswith("Completed: 1 step")
    assert owner.type("-w", "w", "-t", "x", "--auto-pr") == 1 and "only with GitHub" in owner.err


@pytest.mark.parametrize("edit", [True, False])
def test_a_preset_leaves_a_steps_own_mcp_servers_in_reach(bench, edit):
    bench.write(".takt/config.yaml", {"workflow_mcp_servers": {"stdio": True}})
    client = bench.write("../claude-stand-in", f"#!{sys.executable} -S\n{CLIENT}")
    client.chmod(0o755)
    servers = {"tracker": {"command": "tracker"}}
    bench.workflow(bench.step("a", "ok>COMPLETE", edit=edit, capabilities="edit", mcp_servers=servers))
    assert bench.run(provider="claude").status == "completed"
    flags = dict(word.partition("=")[::2] for word in json.loads(Path(f"{client}.log").read_text())[0])
    assert "mcp__tracker" in flags["--allowed-tools"] and ("Write" in flags["--tools"]) == edit
