import shutil

import pytest

from taktio._guard import sandbox as module
from taktio._guard import sandbox_support


@pytest.fixture
def machine(monkeypatch):
    """Call it to have this machine look like one without the launcher, or without any sandbox."""

    def without(*programs):
        monkeypatch.setattr(module, "_LAUNCHER", "/no/launcher")
        if "bubblewrap" in programs:
            which = shutil.which
            monkeypatch.setattr(
                shutil, "which", lambda name, **k: None if name == "bwrap" else which(name, **k)
            )
        forget()

    def forget():
        sandbox_support.cache_clear()
        module._has_launcher.cache_clear()

    yield without
    forget()
