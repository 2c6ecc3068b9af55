"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import shutil
import subprocess
from itertools import count

import pytest

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --remote-debugging-pipe""".split()  # noqa: SIM905


class Page:
    def __init__(self, process, folder):
        self.events = []
        self._process, self._folder = process, folder
        self._ids, self._received, self._session = count(1), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call(
            "Emulation.setDeviceMetricsOverride", width=1280, height=720, deviceScaleFactor=1, mobile=False
        )

    def call(self, method, **params):
        number = next(self._ids)
        request = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._next()).get("id") != number:
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, html):
        (file := self._folder / f"{next(self._ids)}.html").write_text(html, "utf-8")
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._next()

    def value(self, expression):
        """Evaluate it once what was done before has been drawn."""
        drawn = f"new Promise(requestAnimationFrame).then(() => {expression})"
        answer = self.call("Runtime.evaluate", expression=drawn, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({selector!r})].map((node) => node.textContent)")

    def click(self, x, y, times=1):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=times)

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def _next(self):
        while b"\0" not in self._received:
            chunk = self._process.stdout.read(1 << 16)
            assert chunk, "Chromium has exited"
            self._received += chunk
        message, self._received = self._received.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    folder = tmp_path_factory.mktemp("chromium")
    flags = [*FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", chromium, *flags]  # It talks on 3 and 4.
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Page(process, folder)
        finally:
            process.terminate()


@pytest.fixture
def page(browser):
    """Whatever a test shows must raise no error, and fetch nothing but itself."""
    yield browser
    assert not browser.seen("Runtime.exceptionThrown", "Page.javascriptDialogOpening")
    assert not [log for log in browser.seen("Log.entryAdded") if log["entry"]["level"] == "error"]
    assert len(browser.seen("Network.requestWillBeSent")) == 1
