import logging
import os
import re
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import pytest

from taktio import loops


@pytest.fixture
def tmp_path():
    """In memory where that is possible: on a disk, these tests mostly wait for `fsync`."""
    with TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder).resolve()


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty folder to work in, a home of its own, and the mock for any agent that names no provider."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TAKT_PROVIDER", "mock")
    monkeypatch.delenv("TAKTIO_STORE", raising=False)
    return folder


@pytest.fixture
def make():
    """A loop of `count` items that passes, but for the fields given."""

    def make(count=1, **fields):
        plain = {"action": lambda attempt: "ok", "gates": lambda attempt: True, "objective": "Do it."}
        return loops.define("job", **{"intake": lambda: [{"id": n} for n in range(count)], **plain, **fields})

    return make


@pytest.fixture
def hear(caplog):
    """Blocks until a loop logs a line that matches, and gives the match."""
    caplog.set_level(logging.INFO, "taktio.loops")
    logger, handler = logging.getLogger("taktio.loops"), QueueHandler(SimpleQueue())

    def hear(pattern):
        while not (found := re.search(pattern, handler.queue.get(timeout=50).getMessage())):
            pass
        return found

    logger.addHandler(handler)
    yield hear
    logger.removeHandler(handler)
