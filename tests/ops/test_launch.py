"""The direct way to start a child must give what `subprocess.Popen` gives."""

import os
import platform
import signal
import subprocess
import sys

import pytest

from taktio import Exec, ops
from taktio.ops import launch


@pytest.fixture(params=["direct", "popen"], autouse=True)
def way(request, monkeypatch):
    if request.param == "popen":
        monkeypatch.setattr(launch, "spawn", None)
    elif launch.spawn is None:
        library, version = platform.libc_ver()
        modern = library == "glibc" and tuple(map(int, version.split("."))) >= (2, 34)
        assert not (modern and sys.modules["taktio.core.fiber"].__file__.endswith(".so"))
        pytest.skip("nothing is compiled, or the C library is too old")
    return request.param


def output(argv, **options):
    done = Exec(ops.Run(argv, **options))
    assert (done.returncode, done.stderr) == (0, b"")
    return os.fsdecode(done.stdout)


def script(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {text}\n")
    path.chmod(mode)


def test_the_plain_cases_need_no_popen(way, tmp_path, monkeypatch):
    calls, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **options: calls.append(1) or popen(*args, **options)
    )
    assert output(["pwd", "-P"], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"}) == f"{tmp_path.resolve()}\n"
    assert len(calls) == (way == "popen")


def test_a_child_gets_its_own_session_and_no_other_descriptor():
    with open(__file__) as file:
        secret = os.dup2(file.fileno(), 200, inheritable=True)
    code = f"import os; print(os.getsid(0) == os.getpid(), os.path.exists('/dev/fd/{secret}'))"
    try:
        assert output([sys.executable, "-S", "-c", code]) == "True False\n"
    finally:
        os.close(secret)


def test_a_child_does_not_ignore_the_signals_that_python_does():
    assert Exec(ops.Run(["sh", "-c", "kill -PIPE $$"])).returncode == -signal.SIGPIPE


def test_input_is_empty_unless_given():
    assert (output(["cat"]), output(["cat"], input=b"x")) == ("", "x")


def test_arguments_and_variables_arrive_as_they_are():
    odd = "a b=\udcff é"
    assert output(["/bin/sh", "-c", 'printf %s "$0|$ODD|$HOME"', odd], env={"ODD": odd}) == f"{odd}|{odd}|"


def test_the_childs_own_path_is_searched_past_files_that_cannot_run(tmp_path):
    script(tmp_path / "first/tool", "first", mode=0o644)
    script(tmp_path / "second/tool", "second")
    assert output(["tool"], env={"PATH": f"{tmp_path}/none:{tmp_path}/first:{tmp_path}/second"}) == "second\n"


def test_relative_names_start_from_the_childs_folder(tmp_path):
    script(tmp_path / "bin/tool", "near")
    script(tmp_path / "far/tool", "far")
    assert output(["bin/tool"], cwd=tmp_path) == "near\n"
    assert output(["tool"], cwd=tmp_path, env={"PATH": f"bin:{tmp_path}/far"}) == "near\n"


def test_a_failure_names_the_folder_or_the_program(tmp_path):
    for argv, cwd in (["true"], tmp_path / "gone"), ([tmp_path / "gone"], None):
        with pytest.raises(FileNotFoundError) as caught:
            Exec(ops.Run(argv, cwd=cwd))
        assert caught.value.filename == str(tmp_path / "gone")


@pytest.mark.parametrize(
    ("argv", "options"),
    [
        (["/bin/echo", "a\0b"], {}),
        (["ec\0ho"], {}),
        (["/bin/echo"], {"cwd": "/\0tmp"}),
        (["/bin/echo"], {"env": {"A": "b\0c"}}),
        (["/bin/echo"], {"env": {"A=B": "c"}}),
    ],
)
def test_text_that_the_system_would_cut_is_refused(argv, options):
    with pytest.raises(ValueError, match=r"null byte|illegal environment"):
        Exec(ops.Run(argv, **options))


def test_a_parent_whose_standard_descriptors_are_closed(tmp_path):
    code = (
        "import os, sys; from taktio import Exec, ops; Exec(ops.Nop()); os.closerange(0, 3);"
        "done = Exec(ops.Run(['sh', '-c', 'cat; echo err >&2'], input=b'out'));"
        "open(sys.argv[1], 'wb').write(done.stdout + b'|' + done.stderr)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "seen"], check=True)
    assert (tmp_path / "seen").read_bytes() == b"out|err\n"
