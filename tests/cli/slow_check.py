import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.test_examples import ROOT, scrubbed

MODULE = """
from taktio.durable import Approval, step

def pay(order):
    open("paid", "a").write(order)

async def refund(order):
    await step(pay, order)
    if await Approval("Again?"):
        await step(pay, "again")
"""
START = """
from contextlib import suppress
from taktio import Exec, durable
with suppress(durable.Parked):
    Exec(durable.Store("runs.db").run("r", refund, "7"))
"""


def python(folder, *words):
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=scrubbed(folder), capture_output=True, text=True
    )


def check(folder, store, *words):
    return python(folder, "-P", "-m", "taktio", "check", "--store", store, *words)


@pytest.fixture
def store(tmp_path):
    """Has a run that was answered, and that began with the code in `tmp_path`."""
    (tmp_path / "shop.py").write_text(MODULE)
    assert python(tmp_path, "-c", f"from shop import refund{START}").returncode == 0
    assert python(tmp_path, "-m", "taktio", "approve", "r", "--store", "runs.db").returncode == 0
    return tmp_path / "runs.db"


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"again"', '"once more"', None),
        ("step(pay, order)", "step(pay, order * 2)", "pay with other arguments"),
        ("def refund", "def pay_back", "cannot load shop:refund"),
        ("def refund(order)", "def refund(order, why)", "missing 1 required"),
    ],
)
def test_it_tries_the_code_in_this_folder_and_changes_nothing(store, tmp_path, old, new, problem):
    (release := tmp_path / "next").mkdir()
    (release / "shop.py").write_text(MODULE.replace(old, new))
    before = store.read_bytes()
    done = check(release, store, "--json")
    (result,) = json.loads(done.stdout)["runs"]
    if problem is None:
        assert (done.returncode, result["problem"], result["file"]) == (0, None, str(release / "shop.py"))
    else:
        assert done.returncode == 1 and problem in result["problem"]
    assert store.read_bytes() == before
    assert (tmp_path / "paid").read_text() == "7" and not (release / "paid").exists()


def test_a_script_with_no_guard_is_not_run(tmp_path):
    (tmp_path / "script.py").write_text(MODULE + START)
    python(tmp_path, "script.py")
    python(tmp_path, "-m", "taktio", "approve", "r", "--store", "runs.db")
    done = check(tmp_path, "runs.db")
    assert done.returncode == 1 and "__name__" in done.stdout and "0 of 1 can go on" in done.stdout
    assert (tmp_path / "paid").read_text() == "7"


def test_a_store_of_the_earlier_release_is_not_migrated(tmp_path):
    store = shutil.copy(ROOT / "tests/durable/format-1.db", tmp_path)
    assert json.loads(check(ROOT, store, "--json").stdout)["runs"]
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
