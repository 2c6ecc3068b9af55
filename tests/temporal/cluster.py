"""A dev server and worker processes on loopback, with nothing of this machine's environment."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from taktio import Exec, ops, race
from taktio.durable import NotFound

ROOT = Path(__file__).parents[2]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return found


def abandon_once(condition, program):
    """Start a run, and stop waiting for it."""

    async def holds():
        while not await ops.Call(condition):
            await ops.Sleep(0.02)

    Exec(race(program, holds()))


def begin(store, run_id, function, *args):
    def exists():
        with suppress(NotFound):
            return store.status(run_id)

    abandon_once(exists, store.run(run_id, function, *args))


def tool_of(folder):
    until(Path(folder, "pid").exists)
    return int(Path(folder, "pid").read_text())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(home, **more):
    return {"PATH": os.environ["PATH"], "HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1", **more}


def _launch(argv, log, **options):
    with open(log, "w") as output:
        return subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)


class Server:
    def __init__(self, folder, *options):
        self.options = options
        self.folder = Path(folder)
        self.program = shutil.which("temporal") or shutil.which("temporal", path=ROOT / ".cache/temporal/bin")
        assert self.program, "there is no `temporal` on PATH; `make test-temporal` installs one"
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.start()

    def start(self):
        argv = [self.program, "server", "start-dev", "--headless", "--ip", "127.0.0.1", *self.options]
        argv += ["--port", str(self.port), "--db-filename", str(self.folder / "temporal.db")]
        self.process = _launch(argv, self.folder / "server.log", env=environment(self.folder))
        until(self._is_up)

    def cli(self, *words):
        argv = [self.program, *words, "--address", self.address]
        return subprocess.run(argv, env=environment(self.folder), capture_output=True, text=True, timeout=30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        return self.cli("workflow", "count").returncode == 0


class Worker:
    def __init__(self, server, queue, host, *options, patience=2, cwd=ROOT, **variables):
        self.host = host
        self.log = server.folder / f"{queue}-{host}.log"
        self._argv = [sys.executable, "-m", "taktio", "worker", "--temporal", server.address, *options]
        self._argv += ["--task-queue", queue, "--host", host, "--heartbeat-timeout", str(patience)]
        self._options = {"cwd": cwd, "env": environment(server.folder, WORKER=host, **variables)}
        self.start()

    def start(self):
        self.process = _launch(self._argv, self.log, **self._options)

    def ready(self):
        until(lambda: "Serving" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def revive(self):
        if self.process.poll() is not None:
            self.start()
        return self.ready()

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(60)
