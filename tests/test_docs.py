"""The manual's examples run, and print what it says. `make docs` checks its links."""

import re
import shlex
import sys

import pytest
import yaml

from examples import stand_in_model
from taktio import loops, workflows
from tests.test_examples import ROOT, output, scrubbed
from tests.workflows.conftest import bench  # noqa: F401

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BODY = r"((?:(?!```).*\n)*)```\n"
# A script, and the output that is shown within a paragraph of it.
SCRIPT = re.compile(rf"^```python\n{BODY}(?:\n(?:(?:[^`#\n].*\n)+\n)?```text\n{BODY})?", re.M)
SCRIPTS = [
    pytest.param(page, *match.groups(), id=f"{page.name}-{number}")
    for page in PAGES
    for number, match in enumerate(SCRIPT.finditer(page.read_text()), 1)
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n{BODY}", page.read_text(), re.M)


@pytest.fixture(scope="module")
def model():
    with stand_in_model.serving() as url:
        yield {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "dummy"}


@pytest.mark.parametrize(("page", "code", "shown"), SCRIPTS)
def test_each_script_runs_and_prints_what_is_shown(page, code, shown, model, tmp_path):
    (tmp_path / "script.py").write_text(code)
    environment = scrubbed(tmp_path) | (model if "stand_in_model.py" in page.read_text() else {})
    printed = output([sys.executable, "script.py"], cwd=tmp_path, env=environment)
    assert shown in (None, printed), printed


def test_no_script_is_missed():
    assert len(SCRIPTS) == sum(page.read_text().count("```python") for page in PAGES)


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
