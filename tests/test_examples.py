import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from taktio import loops, workflows
from tests.workflows.conftest import bench  # noqa: F401

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


SCRIPTS = {
    f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(blocks(page, "python"), 1)
}


def scrubbed(home):
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "TAKTIO_BACKEND") if name in os.environ}
    return kept | {"HOME": str(home)}


def example(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]


def output(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def test_the_audit(backend, tmp_path):
    (tmp_path / "long.txt").write_text("line\n" * 500)
    (tmp_path / "merged.txt").write_text("a\n<<<<<<< ours\n")
    assert "not a git repository" in output(example("audit.py", tmp_path))
    output(["git", "init", "-q"], cwd=tmp_path)
    report = output(example("audit.py", tmp_path))
    for finding in (
        "500 lines, last committed never",
        "merge conflict",
        "2 files, 2,515 bytes",
        "2 uncommitted",
    ):
        assert finding in report
    assert backend in report


def test_the_echo_server():
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(example("echo_server.py"), stdout=subprocess.PIPE, **interruptible) as server:
        try:
            with socket.create_connection(("127.0.0.1", int(server.stdout.readline().split()[-1]))) as client:
                client.sendall(b"hello")
                assert client.recv(5) == b"hello"
                server.send_signal(signal.SIGINT)
                assert (client.recv(1), server.wait()) == (b"", 0)
        finally:
            server.kill()


def test_the_custom_backend():
    assert output(example("custom_backend.py")) == "[4, 9, 16, None]\nbatches: [3]\nit conforms\n"


def test_the_foreign_runtime():
    assert output(example("foreign_runtime.py")).splitlines() == [
        "taktio under stateless: 11",
        "stateless under taktio: b'hello'",
        "advanced by a dispatcher: True b'canned'",
    ]


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_script_in_the_docs_runs(name, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPTS[name])
    output([sys.executable, "script.py"], cwd=tmp_path, env=scrubbed(tmp_path))


def test_only_what_needs_a_temporal_server_is_not_run():
    assert {page.name for page in PAGES if blocks(page, "py")} <= {"temporal.md"}


def test_the_session_in_the_docs_goes_as_shown(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (session,) = blocks(ROOT / "docs/command-line.md", "console")
    programs = {"python": [sys.executable], "taktio": [sys.executable, "-m", "taktio"]}
    for typed, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.M):
        program, *arguments = shlex.split(typed)
        assert output([*programs[program], *arguments], cwd=tmp_path, env=scrubbed(tmp_path)) == shown
    assert (tmp_path / ".taktio/runs.db").exists()


def test_the_yaml_in_the_docs_loads(bench):  # noqa: F811
    docs = ROOT / "docs"
    for loop in blocks(docs / "loops.md", "yaml"):
        assert loops.load(bench.write("loop.yaml", loop)).objective
    monitors, callee, runtime = blocks(docs / "workflow-format.md", "yaml")
    (config,) = blocks(docs / "workflows.md", "yaml")
    bench.write(".takt/workflows/proofread.yaml", callee)
    call = bench.step("fix", "COMPLETE>review", "rewrite>review", call="proofread", args={"who": "planner"})
    bench.workflow(
        bench.step("review", "ok>COMPLETE", "bad>fix", persona="coder"), call, **yaml.safe_load(monitors)
    )
    for name, settings in ("runtime.yaml", runtime), ("config.yaml", config):
        file = bench.write(f".takt/{name}", settings)
        assert workflows.load("w").warnings == ()
        file.unlink()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
