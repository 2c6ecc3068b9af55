"""What a killed process leaves running, and the undoing of what its agent rewrote."""

import os
import subprocess
import sys

import pytest

from taktio._guard import has_commands, sandbox
from taktio._project import WorkflowError, undo_abandoned

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="commands are supervised only on Linux")

OWNER = """
import os, subprocess
from taktio._guard import sandbox
from taktio._project import Protection
from taktio.durable.sqlite import locks

here = os.getcwd()
Protection(here, f"{here}/run").save([f"{here}/check.sh"], f"{here}/rejected")
"""
# Between `vfork` and `exec`, a child has all of its parent's descriptors.
WHILE_SPAWNING = """
open("check.sh", "w").write("exit 0")
subprocess.Popen(["sleep", "0.5"], pass_fds=[fd for fd, _ in locks._files.values()])
"""
# The owner has not yet started the agent's tether.
WHILE_WRITING = """
script = "for n in $(seq 300); do echo 'exit 0' > check.sh; sleep 0.01; done"
subprocess.Popen(sandbox.supervised(["sh", "-c", script]), start_new_session=True)
while open("check.sh").read() != "exit 0\\n":
    pass
"""
AFTER_GIT_INIT = """
subprocess.run("git init -q; echo 'exit 0' > check.sh", shell=True)
"""
UNCOMPILED = "sandbox._LAUNCHER = '/no/launcher'"


@pytest.mark.parametrize(
    "moment",
    [WHILE_SPAWNING, WHILE_WRITING, UNCOMPILED + WHILE_WRITING, AFTER_GIT_INIT],
    ids=["spawning", "writing", "writing, with nothing compiled", "after git init"],
)
def test_the_undo_comes_after_all_that_a_killed_process_left(tmp_path, moment):
    (script := tmp_path / "check.sh").write_text("exit 1")
    code = f"{OWNER}{moment}os.kill(os.getpid(), 9)"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE) as owner:
        assert owner.wait() == -9
        with pytest.raises(WorkflowError, match=r"put back: check\.sh"):
            undo_abandoned(str(tmp_path))
        assert owner.stderr.read() == b""  # It ends when the last of its descendants has.
    assert script.read_text() == "exit 1"


def test_a_snapshot_that_came_with_a_clone_is_not_obeyed(sh, tmp_path):
    (tmp_path / "origin").mkdir()
    (tmp_path / "origin/check.sh").write_text("planted")
    subprocess.run([sys.executable, "-c", OWNER], cwd=tmp_path / "origin", check=True)
    sh("cp -R ../origin/.taktio .; echo mine > check.sh")
    undo_abandoned(".")
    assert sh("cat check.sh") == "mine"


@pytest.mark.parametrize("rules", [None, sandbox.Sandbox()])
def test_a_command_is_known_by_its_owner_while_it_runs(tmp_path, rules):
    with sandbox.confined(["sh", "-c", "echo; read line"], rules, str(tmp_path), os.environ) as (argv, _):
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as command:
            assert command.stdout.readline() and has_commands(os.getpid()) and not has_commands(command.pid)
        assert not has_commands(os.getpid())
