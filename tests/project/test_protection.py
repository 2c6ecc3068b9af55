import os
from pathlib import Path

import pytest

from taktio import Exec
from taktio._project import (
    Protection,
    put_back,
    scripts_of,
    set_aside,
    settings_files,
    submodule_problem,
)


@pytest.mark.parametrize(
    ("command", "scripts"),
    [
        ("test -f work.py && grep -q x work.py; pytest work.py", []),
        ("python3 -m pytest work.py", []),
        ("# It's a gate.\nCI=1 timeout 5m bash -e check.sh work.py | tail", ["check.sh"]),
        ("true\n./check.sh && cd sub && uv run python 'a b.py'", ["check.sh", "sub/a b.py"]),
        ('"$TOP/check.sh" 2>&1', ["check.sh"]),
        (["/bin/sh", "-ec", ". ./check.sh"], ["check.sh"]),
        ("make -C sub -f rules test", ["sub/rules"]),
        ("make test", ["GNUmakefile", "makefile", "Makefile"]),
    ],
)
def test_a_gates_scripts_are_told_from_the_work(tmp_path, command, scripts):
    (tmp_path / "sub").mkdir()
    for name in "work.py", "check.sh", "sub/a b.py", "sub/rules", "Makefile":
        (tmp_path / name).touch()
    assert scripts_of(command, str(tmp_path), {"TOP": str(tmp_path)}) == [f"{tmp_path}/{n}" for n in scripts]


def test_changes_are_undone_and_kept_though_the_project_has_moved(sh, tmp_path):
    sh("mkdir .takt; echo a > .takt/config.yaml; echo b > gate; chmod +x gate")
    sh("echo c > real; ln -s real link")
    top, moved = os.getcwd(), f"{tmp_path}/moved"
    Protection(top, f"{top}/saved").save(
        [*settings_files(top), f"{top}/gate", f"{top}/link"], f"{tmp_path}/kept"
    )
    sh("echo x > .takt/config.yaml; mkdir .takt/workflows .takt/runs; touch .takt/workflows/new .takt/runs/1")
    sh("rm gate; echo y > link")
    os.rename(top, moved)
    changed = [f"{moved}/{name}" for name in (".takt/config.yaml", ".takt/workflows/new", "gate", "real")]
    protection = Protection(moved, f"{moved}/saved")
    assert [protection.undo() for _ in range(2)] == [changed] * 2
    assert sh("test -x gate; ls .takt/workflows; cat .takt/config.yaml gate link") == "a\nb\nc"
    assert sh("cd ../kept; cat .takt/config.yaml real") == "x\ny"
    protection.end()
    sh("echo mine > gate")
    assert protection.undo() == changed and Path("gate").read_text() == "mine\n"


def test_a_second_agents_snapshot_does_not_take_up_the_firsts_change(sh):
    top, gate = os.getcwd(), Path("gate").absolute()
    gate.write_text("honest")
    first, second = Protection(top, f"{top}/first"), Protection(top, f"{top}/second")
    first.save([str(gate)], "kept")
    gate.write_text("rigged")
    second.save([str(gate)], "kept")
    assert first.undo() == second.undo() == [str(gate)]
    assert gate.read_text() == "honest"


def test_ignored_files_are_out_of_sight_until_they_are_put_back(sh):
    sh("printf 'lib/\\n*.log\\ndeps/' > .gitignore; mkdir lib deps new")
    sh("echo a > lib/a; touch deps/b new/c new/d.log")
    assert Exec(set_aside("new", ["deps"])) == ["lib", "new/d.log"]
    assert sh("find * -type f | sort; mkdir lib; echo gate > lib/a") == "deps/b\nnew/c"
    Exec(set_aside(".", ["deps"]))
    Exec(put_back("."))
    assert sh("cat lib/a new/d.log") == "a"


@pytest.mark.parametrize(
    ("work", "lost"),
    [
        ("true", None),
        ("echo x > sub/new", "sub"),
        ("git -C sub commit -q --allow-empty -m Fix; git commit -qam Fix", "sub"),
        ("git submodule -q deinit sub", None),
        ("git submodule -q deinit sub; touch sub/new", "sub"),
        ("git init -q inner; touch inner/new", "inner"),
    ],
)
@pytest.mark.slow
def test_work_that_a_commit_cannot_carry_is_named(sh, work, lost):
    sh("git clone -q . ../sub; git -c protocol.file.allow=always submodule -q add ../sub; git commit -qm Sub")
    base = sh(f"git rev-parse HEAD; {work}")
    problem = Exec(submodule_problem(".", base))
    assert (problem and problem.partition(":")[0]) == lost
