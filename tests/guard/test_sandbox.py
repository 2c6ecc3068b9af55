"""The sandbox, through the shell tool, with each program that can make one. Every secret is a dummy."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from taktio import Exec, gather, race
from taktio._guard import sandbox as module
from taktio._guard import sandbox_support
from taktio.agents import Agent, Ask, Command, Mock, PermanentError, Sandbox, ToolCall
from taktio.durable import Store
from tests.agents.processes import line_written

SECRET = "dummy-secret-4471"


@pytest.fixture(params=["launcher", pytest.param("bubblewrap", marks=pytest.mark.slow)])
def work(request, machine, tmp_path, monkeypatch):
    if request.param == "bubblewrap":
        machine("launcher")
    if not sandbox_support().program:
        pytest.skip(sandbox_support().detail)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def put(path, text=SECRET):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


async def calling(work, name, arguments, permission="edit", **settings):
    sandbox = Sandbox(**settings) if settings else True
    model = Mock([ToolCall("1", name, json.dumps(arguments)), "done"])
    return (await Agent(model, workspace=work, permission=permission, sandbox=sandbox).run("go")).messages[2]


def shell(work, command, **settings):
    return Exec(calling(work, "shell", {"command": command}, **settings))


def git(folder, *arguments):
    identity = "-c", "user.name=t", "-c", "user.email=t@localhost", "-c", "protocol.file.allow=always"
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


def repository(folder):
    put(folder / "a.txt", "one\n")
    for arguments in ("init", "-q"), ("add", "."), ("commit", "-qm", "first"):
        git(folder, *arguments)


def test_it_writes_only_in_the_workspace_and_in_what_is_listed(work):
    theirs, listed = put(work.parent / "beside/file"), put(work.parent / "listed/file").parent
    before = theirs.stat()
    command = f"""mkdir a b; touch a/f; mv a/f b; ln b/f a/g; touch {listed}/new
        echo x > {theirs}; chmod 0 {theirs}; rm {theirs}; ln {theirs} link; touch {theirs}.new"""
    assert "Read-only file system" in shell(work, command, write=[listed], read=[work.parent]).content
    assert sorted(str(path.relative_to(work)) for path in work.rglob("*")) == ["a", "a/g", "b", "b/f"]
    assert (listed / "new").exists() and os.listdir(theirs.parent) == ["file"] and theirs.stat() == before


def test_the_system_is_read_only_and_root_has_no_capability(work):
    command = "for p in / /etc /usr /proc/sys/kernel/hostname; do test -w $p && echo $p; done"
    assert shell(work, f"{command}; grep ^CapEff /proc/self/status").content.split() == ["CapEff:", "0" * 16]


def test_the_temporary_folder_is_its_own(work):
    name = f"taktio-{os.urandom(8).hex()}"
    assert not shell(work, f"touch /tmp/{name} $TMPDIR/{name}.2 /dev/shm/{name}").is_error
    assert shell(work, f"test -e /tmp/{name}").is_error and not Path("/tmp", name).exists()


def test_credentials_are_hidden_unless_listed(work, monkeypatch):
    home = work.parent / "home"
    files = [put(home / name) for name in (".ssh/id", ".aws/credentials", ".config/gh/hosts.yml", ".netrc")]
    monkeypatch.setenv("KUBECONFIG", str(put(work.parent / "cluster")))
    (home / ".docker").symlink_to(put(work.parent / "dotfiles/config.json").parent)
    files += [work.parent / "cluster", work.parent / "dotfiles/config.json", put(home / "notes", "plain")]
    command = f"cat {' '.join(map(str, files))}"
    said = shell(work, command, read=[work.parent]).content
    assert "plain" in said and SECRET not in said
    assert shell(work, command, read=[work.parent, "~/.netrc"]).content.count(SECRET) == 1


def test_no_tool_reads_a_store_or_a_hidden_file(work):
    put(work / ".taktio/queue/task"), put(work / ".env"), put(work / "plain", "dummy-plain")
    with Store(work / "own.db"):
        said = shell(work, "cat .env plain .taktio/queue/task own.db; rm -rf own.db .taktio", hide=[".env"])
        assert "dummy-plain" in said.content and SECRET not in said.content and "SQLite" not in said.content
    assert (work / "own.db").exists() and (work / ".taktio/queue/task").exists()
    assert Exec(calling(work, "read", {"path": ".env"}, hide=[".env"])).is_error
    assert Exec(calling(work, "search", {"pattern": "dummy"}, hide=[".env"])).content == "plain:1:dummy-plain"


def test_another_process_s_environment_is_out_of_sight(work):
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env={"OWN": SECRET}) as other:
        said = shell(work, f"cat /proc/{other.pid}/environ; echo /proc/[0-9]*").content
    assert SECRET not in said and said.endswith("/proc/1 /proc/2\n")


def connects(work, address, **settings):
    family = "AF_INET" if isinstance(address, tuple) else "AF_UNIX"
    put(work / "connect.py", f"import _socket as s; s.socket(s.{family}).connect({address!r}); print('yes')")
    read = [sys.prefix, *settings.pop("read", ())]
    said = shell(work, f"{sys.executable} -IS connect.py", read=read, **settings).content
    assert said == "yes\n" or "Error: [Errno" in said
    return said == "yes\n"


def test_there_is_no_network_unless_it_is_allowed(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert not connects(work, server.getsockname())
        assert connects(work, server.getsockname(), network=True)


def test_a_unix_socket_is_out_of_reach_unless_it_is_listed(work, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.create_server(str(path), family=socket.AF_UNIX):
        assert not connects(work, str(path), read=[path.parent], network=True)
        assert connects(work, str(path), write=[path])
    with socket.create_server(name := f"\0taktio-{os.urandom(8).hex()}", family=socket.AF_UNIX):
        assert not connects(work, name)


def test_git_reads_a_worktree_and_nothing_is_left_for_it_to_run(work):
    repository(main := work.parent / "main")
    git(main, "config", "core.hooksPath", "tools/hooks")
    git(main, "worktree", "add", "-q", tree := main / ".taktio/worktrees/w")
    put(main / ".taktio/runs.db")
    for folder in main, tree:
        put(folder / "tools/hooks/kept")
        before = git(folder, "config", "--list")
        said = shell(folder, "echo two > a.txt && git diff && git status --short && git log --oneline")
        assert not said.is_error and "+two" in said.content
        command = f"""git config core.fsmonitor x; touch {main}/.git/hooks/x tools/hooks/x; mv tools t
            mv .git g; echo > .git; cat {main}/.taktio/runs.db"""
        assert SECRET not in shell(folder, command).content
        assert git(folder, "config", "--list") == before and not (main / ".git/hooks/x").exists()
        assert os.listdir(folder / "tools/hooks") == ["kept"]
        assert Exec(calling(folder, "write", {"path": "tools/hooks/x", "content": ""})).is_error


def test_a_submodule_s_git_folder_cannot_be_replaced(work):
    repository(work), repository(work.parent / "library")
    git(work, "submodule", "add", "-q", work.parent / "library", "deps/library")
    before = (work / "deps/library/.git").read_text()
    shell(work, "echo > .gitmodules; echo > deps/library/.git; mv deps d; touch deps/library/new")
    assert (work / "deps/library/.git").read_text() == before and (work / "deps/library/new").exists()
    assert "library" in (work / ".gitmodules").read_text()


def test_no_repository_or_queue_can_be_planted_even_as_another_command_ends(work):
    async def quick():
        await line_written(work / "started")
        await calling(work, "shell", {"command": "true"})
        (work / "go").write_text("")

    command = "echo > started; until rm go; do sleep 0.01; done; rm started; git init; mkdir -p .taktio/queue"
    Exec(gather(calling(work, "shell", {"command": command}), quick()))
    assert os.listdir(work) == []


def test_a_link_that_a_command_made_widens_no_rule(work):
    beside = put(work.parent / "beside/file").parent
    settings = {"write": ["build"], "read": ["docs"]}
    shell(work, f"ln -s {beside} build; ln -s {put(work.parent / 'home/.ssh/id').parent} docs", **settings)
    assert SECRET not in shell(work, "touch build/new; cat docs/id", **settings).content
    assert os.listdir(beside) == ["file"]


@pytest.mark.parametrize("permission", ["edit", "full"])
@pytest.mark.parametrize("ending", ["exit", "cancel", pytest.param("kill", marks=pytest.mark.slow)])
def test_a_daemon_dies_with_its_command(work, permission, ending):
    os.mkfifo(work / "held")  # It ends when its last writer has died.
    held = os.open(work / "held", os.O_RDONLY | os.O_NONBLOCK)
    command = "(setsid sh -c 'echo > started; exec sleep 600' 3> held &); "
    command += "until test -s started; do sleep 0.01; done" if ending == "exit" else "sleep 600"
    if ending == "kill":
        arguments = str(work), "shell", {"command": command}, permission
        program = f"from {__name__} import *; module._LAUNCHER = {module._LAUNCHER!r}\n"
        program += f"Exec(calling{arguments!r})"
        with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[2]) as parent:
            Exec(line_written(work / "started"))
            parent.kill()
    else:
        call = calling(work, "shell", {"command": command}, permission)
        Exec(call if ending == "exit" else race(call, line_written(work / "started")))
    os.set_blocking(held, True)
    with open(held, "rb") as pipe:
        assert (work / "started").exists() and pipe.read() == b""


@pytest.mark.parametrize("permission", ["edit", "full"])
def test_a_command_s_status_signals_and_variables_are_its_own(work, permission, monkeypatch):
    def said(command):
        return Exec(calling(work, "shell", {"command": command}, permission)).content

    for name in "LANG", "LC_ALL", "LC_CTYPE":
        monkeypatch.delenv(name, raising=False)
    assert said("yes | head -1; echo $LC_CTYPE; exit 3") == "y\n\n\n[exit status 3]"
    assert said("kill $$") in ("[exit status -15]", "[exit status 143]")  # The second is bubblewrap's.


def test_a_program_that_may_only_read_cannot_write_in_its_workspace(work):
    program = Command(["sh", "-ec", f"touch {work.parent}/own; touch new"])
    with pytest.raises(PermanentError, match="Read-only file system"):
        Exec(Ask(program, "?", workspace=work))
    assert (work.parent / "own").exists() and os.listdir(work) == []
    Exec(Ask(program, "?", workspace=work, permission="edit"))
    assert os.listdir(work) == ["new"]


def test_where_there_is_no_sandbox_edit_has_no_shell(machine, tmp_path):
    machine("launcher", "bubblewrap")
    assert "no tool named shell" in shell(tmp_path, "true").content
    assert sys.platform != "linux" or "install bubblewrap" in sandbox_support().detail
    assert Exec(calling(tmp_path, "shell", {"command": "echo hi"}, "full")).content == "hi\n"


# Docker's default profile refuses these two calls, if they are for a namespace.
AS_IN_DOCKER = """
import ctypes, os, struct, sys
unshare, clone = {"x86_64": (272, 56), "aarch64": (97, 220)}[os.uname().machine]
rules = [(0x20, 0, 0, 0), (0x15, 1, 0, unshare), (0x15, 0, 3, clone), (0x20, 0, 0, 16)]
rules += [(0x45, 0, 1, 0x7E020000), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
OBSTACLES = {
    "seccomp=unconfined": [sys.executable, "-c", AS_IN_DOCKER],
    "max_user_namespaces": ["sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "sh"],
    "systempaths=unconfined": ["sh", "-c", 'mount --bind /dev/null /proc/version && exec "$@"', "sh"],
}


@pytest.mark.slow
@pytest.mark.parametrize("remedy", OBSTACLES)
def test_doctor_says_what_forbids_the_sandbox(remedy, tmp_path):
    if not sandbox_support().program:
        pytest.skip(sandbox_support().detail)
    # Each obstacle is set up in namespaces of the test's own.
    argv = ["unshare", "--map-root-user", "--mount", *OBSTACLES[remedy], sys.executable, "-m", "taktio"]
    env = {"PATH": os.defpath, "HOME": str(tmp_path)}
    found = json.loads(subprocess.check_output([*argv, "doctor", "--json"], cwd=tmp_path, env=env))["sandbox"]
    assert found["status"] == "warning" and "`edit` has no shell" in found["detail"]
    assert remedy in found["detail"]


def test_a_run_replays_where_there_is_no_sandbox(machine, tmp_path):
    def identity():
        Exec(Agent(model := Mock(["done"]), workspace=tmp_path, permission="edit").run("go"))
        return model.asks[0].identity

    before = identity()
    machine("launcher", "bubblewrap")
    assert identity() == before


def test_a_setting_that_cannot_be_obeyed_is_refused():
    with pytest.raises(TypeError, match="list of paths"):
        Sandbox(write="/data")
    with pytest.raises(ValueError, match="no pattern"):
        Sandbox(hide=["*.pem"])
    with pytest.raises(ValueError, match="nothing is confined"):
        Agent(Mock([]), permission="full", sandbox=Sandbox())


PYTHON_TEST = """
import multiprocessing, os, socket
def test(tmp_path):
    (tmp_path / "f").write_text("x")
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as server, context.Pool(1) as pool:
        socket.create_connection(server.getsockname()).close()
        assert pool.map(abs, [-1]) == [1] and os.openpty()
"""
JOBS = {
    "pytest": (
        {"test_a.py": PYTHON_TEST},
        f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest",
        "1 passed",
    ),
    "npm": (
        {
            "package.json": '{"scripts": {"test": "node --test"}}',
            "a.test.js": "require('node:test')('t', () => {})",
        },
        "npm install --offline --no-audit && npm test",
        "pass 1",
    ),
    "cargo": (
        {"Cargo.toml": '[package]\nname = "a"\nversion = "0.1.0"\n', "src/lib.rs": "#[test] fn t() {}"},
        "cargo test --offline",
        "1 passed",
    ),
}
RUSTUP_HOME = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_real_job_passes_in_a_worktree(work, job, monkeypatch):
    if job != "pytest" and not shutil.which(job):
        pytest.skip(f"{job} is not installed")
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    files, command, passed = JOBS[job]
    for name, text in files.items():
        put(work / name, text)
    repository(work)
    git(work, "worktree", "add", "-q", tree := work / ".taktio/worktrees/w")
    said = shell(tree, command, read=[sys.prefix, put(work.parent / "home/notes").parent])
    assert not said.is_error and passed in said.content, said.content
