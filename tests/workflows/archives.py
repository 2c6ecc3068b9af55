"""Whole projects, as a release left them on disk.

Each was made at a fixed path, and is unpacked there or, as a project that has moved, anywhere else.
"""

import fcntl
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

STORE = ".taktio/runs.db"


@contextmanager
def project_at(top, archive=None):
    """Work in `top`/project, in an environment that names nobody and reaches no agent."""
    project = Path(top, "project")
    env = {"PATH": os.defpath, "HOME": f"{top}/home", "GIT_CONFIG_NOSYSTEM": "1", "USER": "owner"}
    env["PATH"] += os.pathsep + os.path.dirname(shutil.which("git"))
    env |= {f"TAKT_{client}_CLI_PATH": f"{top}/absent" for client in ("CLAUDE", "CODEX")}
    env |= {name: os.environ[name] for name in ("PYTHONPATH", "TAKTIO_BACKEND") if name in os.environ}
    with ExitStack() as stack:
        lock = os.open(os.path.dirname(top), os.O_RDONLY)  # A lock file would be left for another user.
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run in several processes.
        shutil.rmtree(top, ignore_errors=True)
        os.mkdir(top, 0o700)
        stack.callback(shutil.rmtree, top)
        project.mkdir()
        if archive:
            shutil.unpack_archive(archive, project)
        with patch.dict(os.environ, env, clear=True), chdir(project):
            yield project


def taktio(*words):
    """In a new process, which has loaded only the classes that the command itself loads."""
    argv = [sys.executable, "-m", "taktio", *words]
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def git(*words):
    return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.strip()


def sql(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def swap(table, where, old, new):
    """Make stored values look like a later release's."""
    sql(STORE, f"UPDATE {table} SET value = CAST(replace(value, ?, ?) AS BLOB) WHERE {where}", old, new)


def begin(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(text).lstrip())
    git("init", "--quiet", "--template=", "--initial-branch=main")
    git("config", "user.name", "taktio")
    git("config", "user.email", "taktio@localhost")
    git("add", "--all")
    git("commit", "--quiet", "--message=Start")


def pack(archive):
    sql(STORE, "UPDATE runs SET script = NULL")  # It names the folder that taktio is installed in.
    for path in Path(".taktio").rglob("*.db"):
        sql(path, "VACUUM")
    shutil.rmtree(f"{STORE}-owners")
    source = os.fsencode(Path(__file__).parents[2])
    for path in filter(Path.is_file, Path().rglob("*")):
        assert source not in path.read_bytes(), f"{path} names this checkout"
    shutil.make_archive(str(archive.with_suffix("")), "zip")
