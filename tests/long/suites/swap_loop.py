"""A pytest plugin that points another project's tests at one event loop, and records how they end."""

import asyncio
import gc
import json
import os
import re
import threading
import time
import warnings
from pathlib import Path

import pytest
import uvloop
from exceptions import OFF_LOOPBACK, WOULD_HANG, reason_for

from taktio.hosts.eventloop.loop import EventLoop

JOB = json.loads(Path(os.environ["SUITE_JOB"]).read_text())
SUITE, OURS = JOB["suite"], JOB["loop"] == "taktio"
LOOP = EventLoop if OURS else uvloop.Loop
# The same tests again, on loops that the suite names itself.
OTHER_LOOPS = re.compile(r"AIO|::(Select|Poll)EventLoopTests|Proactor|test_sourcecode|test_testbase")

results = {}
loops_made = 0


def new_loop(selector=None):
    global loops_made
    loops_made += 1
    return LOOP()


uvloop.new_event_loop = new_loop
uvloop.run.__kwdefaults__["loop_factory"] = new_loop
with warnings.catch_warnings(action="ignore"):
    if SUITE == "uvloop":
        uvloop.EventLoopPolicy._loop_factory = staticmethod(new_loop)
    elif SUITE == "cpython":
        asyncio.SelectorEventLoop = asyncio.EventLoop = new_loop
        type(asyncio.get_event_loop_policy())._loop_factory = staticmethod(new_loop)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    chosen = []
    for item in items:
        if OTHER_LOOPS.search(item.nodeid) or (SUITE.startswith("anyio") and "uvloop" not in item.name):
            continue
        if reason_for(item.nodeid, OFF_LOOPBACK):
            results[item.nodeid] = "off loopback"
        elif OURS and reason_for(item.nodeid, WOULD_HANG):
            results[item.nodeid] = "failed"
        elif JOB["only"] is None or item.nodeid in JOB["only"]:
            chosen.append(item)
        if OURS and hasattr(item.cls, "NEW_LOOP"):  # The source with which a child process makes its loop.
            item.cls.NEW_LOOP = "__import__('taktio.aio').aio.new_event_loop()"
        backend = getattr(item, "callspec", None) and item.callspec.params.get("anyio_backend")
        if SUITE == "anyio" and isinstance(backend, tuple):
            backend[1]["debug"] = False  # Its tests run in debug mode, which avoids the compiled callbacks.
    items[:] = chosen
    gc.freeze()  # These suites collect after every test.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    before = loops_made
    result = yield
    in_child = hasattr(item.cls, "NEW_LOOP")
    if results.get(item.nodeid) == "passed" and loops_made == before and not in_child:
        results[item.nodeid] = "passed without the loop"
    return result


def pytest_runtest_logreport(report):
    if results.get(report.nodeid, "passed") == "passed" or report.failed:
        results[report.nodeid] = report.outcome


def pytest_sessionfinish(exitstatus):
    Path(JOB["results"]).write_text(json.dumps(results, indent=1))
    threading.Thread(target=exit_anyway, args=[exitstatus], daemon=True).start()


def exit_anyway(status):
    """A test that failed may have left a thread waiting for ever."""
    time.sleep(15)
    os._exit(status)
