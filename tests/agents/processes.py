"""Waiting on the children that a test started."""

import subprocess
import time

from taktio import ops


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_dead(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def has_line(path):
    return path.exists() and path.read_text().endswith("\n")


async def line_written(path):
    while not has_line(path):
        await ops.Sleep(0.005)


def assert_dies(pid_file):
    pid = int(pid_file.read_text())
    wait_until(lambda: is_dead(pid))


def assert_dies_with_its_parent(argv, pid_file):
    with subprocess.Popen(argv) as parent:
        try:
            wait_until(lambda: has_line(pid_file))
            assert not is_dead(int(pid_file.read_text()))
        finally:
            parent.kill()
    assert_dies(pid_file)
