import os

import pytest

from taktio import Exec
from taktio._project import LOG_BYTES, run_command, strict_shell


def gate(script):
    argv = strict_shell(f"exec 2>&1; {script}")
    return Exec(run_command(argv, "/", os.environ, timeout=30, output_bytes=LOG_BYTES))


def test_only_the_status_decides_and_both_ends_of_the_output_are_kept():
    assert gate("seq 100000").failure is None
    failed = gate("seq 100000; echo last >&2; exit 3")
    assert failed.failure == "exit code 3" and len(failed.output) < 70_000
    assert failed.output.startswith("1\n2\n") and failed.output.endswith("100000\nlast\n")


@pytest.mark.parametrize(
    "script",
    [
        "false\ntrue",
        "false; true",
        "false && true  # It's a comment.\ntrue",
        "false &&\n  true\ntrue",
        "false 2>&1 && echo 'a\nb' \\\n  c\n\ntrue\n",
        "! true\ntrue",
        "false | cat",
        "true | false |\n  cat >/dev/null || exit 1",
        "f() { false; true; }\nf 2>&1 | tail -n 5",
        "for n in 1; do false; done | cat",
        "x=$(false | cat)",
        "! sh -c 'echo FAILED; exit 2' | grep FAILED",
        "if sh -c 'echo FAILED; exit 2' | grep -q FAILED; then exit 1; fi",
        "false\necho status $?",
        "for n in 1 2; do\n  test $n = 2 && true\ndone",
        "cat <<'END'\nit's\nEND\nfalse && true\ntrue",
        "false\nstatus=$?\ntrue\nexit $status",
    ],
)
def test_a_gate_fails_with_any_of_its_commands(script):
    assert gate(script).failure == "exit code 1"


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("false || true\necho a", "a"),
        ("yes a | cat | head -n 1", "a"),
        ("x=$(A=1 yes a | head -n 1); echo $x 'b|c' | tr a z", "z b|c"),
        ("false | cat || true; (echo a; echo b) | tail -n 1", "b"),
        ("case b in\n a|b) echo a | cat ;;\nesac", "a"),
        ("cat <<END | tr a z\na | b\nEND\necho c >| /dev/null", "z | b"),
        ("false\nstatus=$?\necho $status", "1"),
        ("false; test $? = 1; case a in\n b) ;;\n a)\n s=$?\nesac", ""),
        ("set +e\nfalse && true\necho a", "a"),
        ("if false && true\nthen echo a\nelse echo b\nfi", "b"),
        ("f() {\n false && true\n}\nf || echo a", "a"),
        ("cat <<END\na && b\nEND\necho c", "a && b\nc"),
        ("echo 'a && b\nc' \"d && e\nf\"\ntrue", "a && b\nc d && e\nf"),
        ("case a in\n a) true && echo a ;;\n b) true ;;\nesac\necho $((1 && 1\n))", "a\n1"),
        ("true && {\n echo a#b\n}\ntrue && true &\nwait", "a#b"),
    ],
)
def test_a_script_that_handles_its_failures_means_what_it_did(script, output):
    done = gate(script)
    assert (done.failure, done.output.strip()) == (None, output)
