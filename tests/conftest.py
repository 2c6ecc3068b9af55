"""One suite on every backend and host: ask for `backend`, or for `run`, which adds the hosts."""

import asyncio
import gc
import os
import resource
import sys

import pytest
import trio
import uvloop
from hypothesis import HealthCheck, settings

import taktio
from tests import portable_liburing

portable_liburing.use_where_needed()

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

BACKENDS = {"native": ("uring", "native"), "liburing": ("uring", "liburing"), "selectors": ("selectors", "")}
HOSTS = {
    "exec": taktio.Exec,
    "asyncio": lambda program: asyncio.run(taktio.aio.Exec(program)),
    "uvloop": lambda program: uvloop.run(_plain_task(program)),
    "eventloop": lambda program: taktio.aio.run(_plain_task(program)),
    "trio": lambda program: trio.run(taktio.aio.Exec, program),
}

# CI sets nothing here, so there a backend that cannot be had fails its tests.
CHOSEN = os.environ.get(
    "TAKTIO_TEST_BACKENDS", ",".join(BACKENDS) if sys.platform == "linux" else "selectors"
)


async def _plain_task(program):
    return await program


@pytest.fixture(autouse=True)
def scrubbed_environment(monkeypatch):
    """No test may find a real key, endpoint or proxy."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_BASE_URL", "_TOKEN")) or name.startswith(
            ("ANTHROPIC", "CLAUDE", "CODEX", "OPENAI", "TAKT_", "TEMPORAL")
        ):
            monkeypatch.delenv(name)


@pytest.fixture(params=CHOSEN.split(","))
def backend(request, monkeypatch):
    name, ring = BACKENDS[request.param]
    monkeypatch.setenv("TAKTIO_BACKEND", name)
    monkeypatch.setenv("TAKTIO_RING", ring)
    info = taktio.backend_info()
    assert (info.name, info.ring) == (name, ring or None)
    return request.param


@pytest.fixture(params=HOSTS)
def host(request):
    """Runs a program to its end, on the default backend."""
    return HOSTS[request.param]


@pytest.fixture
def run(backend, host):
    """Runs a program to its end, on each backend under each host."""
    return host


def pytest_configure():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # A login shell allows only 1,024 files, or 256.
    if 0 <= soft < 10_000:
        resource.setrlimit(resource.RLIMIT_NOFILE, (10_000 if hard < 0 else min(10_000, hard), hard))


def pytest_itemcollected(item):
    if item.path.name.startswith("slow_"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    def is_uvloop_again(item):  # Which is what `taktio.aio.run` takes without the native ring.
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return (
            "eventloop" in (chosen.get("host"), chosen.get("on_asyncio"))
            and chosen.get("backend", "native") != "native"
        )

    items[:] = [item for item in items if not is_uvloop_again(item)]


def pytest_collection_finish():
    gc.freeze()  # Otherwise each collection walks every SDK that the tests import.
