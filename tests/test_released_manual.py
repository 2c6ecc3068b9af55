"""A program that follows the manual of the last release keeps working. That manual is read from git."""

import importlib
import re
import subprocess
import sys

import pytest

from tests.test_examples import ROOT, output, scrubbed

pytestmark = pytest.mark.slow

RELEASE = "4a6959947a5294353e9c8a18c0875b78b2a40f08"
PAGES = "agents durable effects embedding http loops observability programs workflows workflow-format"


def released(path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy has no history")
    shown = subprocess.run(["git", "show", f"{RELEASE}:{path}"], cwd=ROOT, capture_output=True, text=True)
    assert shown.returncode == 0, f"fetch the whole history: {shown.stderr}"
    return shown.stdout


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{page}.md" for page in PAGES.split())])
def test_its_scripts_run(page, tmp_path_factory):
    scripts = re.findall(r"^```python\n(.*?)^```", released(page), re.M | re.S)
    assert scripts
    for script in scripts:
        folder = tmp_path_factory.mktemp("script")
        (folder / "script.py").write_text(script)
        output([sys.executable, "script.py"], cwd=folder, env=scrubbed(folder))


def test_its_names_are_there():
    sections = re.findall(r"^## \[(\S+)\].*\n\n((?:- .*\n)+)", released("docs/api.md"), re.M)
    names = [(module, name) for module, lines in sections for name in re.findall(r"^- `(\w+)", lines, re.M)]
    assert len(names) > 200
    assert [name for module, name in names if not hasattr(importlib.import_module(module), name)] == []
