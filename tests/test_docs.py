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


def save_files(page, bench):  # noqa: F811
    """Those that the page says to save under a name."""
    for name, text in re.findall(rf"[Ss]ave this as `(\S+)`:\n\n```\w+\n{BODY}", page.read_text()):
        bench.write(name, text)


@pytest.mark.parametrize("name", ["workflows.md", "moving-from-takt.md", "loops.md"])
def test_a_guides_commands_print_what_is_shown(name, bench):  # noqa: F811
    """They run in one shell, and `...` stands for what differs from run to run."""
    save_files(page := ROOT / "docs" / name, bench)
    bench.write("../home/.gitconfig", "[user]\nname = t\nemail = t@localhost")
    typed = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks(page, "console")), re.M)
    start = f'exec 2>&1; taktio() {{ {shlex.quote(sys.executable)} -m taktio "$@"; }}\n'
    printed = output(["sh", "-ec", start + "".join(f"{command}\necho ====\n" for command, _ in typed)])
    for (command, shown), found in zip(typed, printed.split("====\n")[:-1], strict=True):
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), found, re.S), (command, found)


@pytest.mark.parametrize(
    "name", ["workflows", "loops", "moving-from-takt", "sandbox", "reference/workflow-format"]
)
def test_the_yaml_in_the_docs_loads(name, bench):  # noqa: F811
    save_files(page := ROOT / "docs" / f"{name}.md", bench)
    assert blocks(page, "yaml")
    for text in blocks(page, "yaml"):
        fields = yaml.safe_load(text)
        if "objective" in fields:
            assert loops.load(bench.write("loop.yaml", text)).objective
        elif "steps" in fields:
            assert workflows.load(bench.write("w.yaml", text)).warnings == ()
        else:
            settings = bench.write(".takt/runtime.yaml" if "version" in fields else ".takt/config.yaml", text)
            assert workflows.load("mini").warnings == ()
            settings.unlink()
