"""One owner at a time, and stopping it from outside."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import taktio
from taktio import Exec, ops
from taktio.agents import CallTool, ToolCall, tool
from taktio.durable import AlreadyRunning, Approval, Stopped, Store, step
from tests.durable.cases import effects, note
from tests.durable.support import elsewhere, fork, once, park, until, wait
from tests.support import state_and_parent


async def slow_the_first_time(folder):
    async def work():
        note(folder, os.getpid())
        if len(effects(folder)) == 1:
            await ops.Sleep(60)

    await step(work, idempotent=True)
    return "finished"


def test_a_second_process_is_refused_until_the_owner_dies(store, folder):
    program = store.run("r", slow_the_first_time, folder)
    with elsewhere(lambda: Exec(program)):
        until(lambda: effects(folder))
        assert store.status("r").status == "running"
        with pytest.raises(AlreadyRunning, match="'r'"):
            Exec(program)
    assert store.status("r").status == "interrupted"
    assert Exec(program) == "finished"


def test_a_second_task_or_thread_is_refused_and_the_lock_survives_it(store, folder):
    def refused():
        with pytest.raises(AlreadyRunning), Store(store.path) as other:
            Exec(other.run("r", slow_the_first_time, folder))

    async def rivals():
        await once(lambda: effects(folder))
        with pytest.raises(AlreadyRunning):
            await store.run("r", slow_the_first_time, folder)
        await ops.Call(refused)
        assert await ops.Call(lambda: wait(fork(refused))) == 0

    Exec(taktio.race(store.run("r", slow_the_first_time, folder), rivals()))
    assert len(effects(folder)) == 1


def test_a_dead_owners_forked_child_does_not_keep_the_run(store, folder):
    def leave_a_child():
        if not effects(folder):
            note(folder, fork(lambda: time.sleep(30)))
            os.kill(os.getpid(), signal.SIGKILL)

    program = store.run("r", lambda: step(leave_a_child, idempotent=True))
    wait(fork(lambda: Exec(program)))
    try:
        Exec(program)
    finally:
        os.kill(int(effects(folder)[0]), signal.SIGKILL)
    assert store.status("r").status == "done"


def test_threads_share_a_store(store):
    async def count():
        return sum([await step(abs, -1) for _ in range(20)])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda id: Exec(store.run(id, count)), "abcdefgh")) == [20] * 8


def shell(folder):
    return ops.Run(["sh", "-c", "sleep 60 & echo $! > pid.tmp; mv pid.tmp pid; wait"], cwd=folder)


@tool
async def build(folder: str) -> str:
    return str(await shell(folder))


async def with_a_command(folder):
    await shell(folder)


async def with_a_tool_in_a_step(folder):
    await step(CallTool, build, ToolCall("1", "build", f'{{"folder": "{folder}"}}'))


def is_dead(folder):
    stat = Path(f"/proc/{int(Path(folder, 'pid').read_text())}/stat")
    try:
        return stat.read_text().split()[2] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize("program", [with_a_command, with_a_tool_in_a_step])
@pytest.mark.parametrize("handlers", [{}, {taktio.Op: lambda op: op}])
def test_tools_die_with_a_killed_run(store, folder, program, handlers):
    def tethered(pid):
        parents = [state_and_parent(other)[1] for other in os.listdir("/proc") if other.isdigit()]
        return parents.count(str(pid)) == 2  # The command, and what watches over it.

    with elsewhere(lambda: Exec(taktio.handle(store.run("r", program, folder), handlers))) as pid:
        until(lambda: not is_dead(folder) and tethered(pid))
    until(lambda: is_dead(folder))


def test_a_stop_from_another_process_kills_the_tools_and_is_final(store, folder, host):
    def operator():
        until(lambda: not is_dead(folder))
        store.stop("r", by="ops", note="wrong branch")

    with elsewhere(operator), pytest.raises(Stopped, match="stopped by ops: wrong branch"):
        host(store.run("r", with_a_command, folder))
    until(lambda: is_dead(folder))
    with pytest.raises(Stopped):
        host(store.run("r", with_a_command, folder))
    assert store.status("r").status == "stopped" and not store.stop("r")


def test_a_parked_run_can_be_stopped(store):
    park(store.run("r", Approval, "?"))
    assert store.stop("r") and store.status("r").waiting == ()
    with pytest.raises(Stopped):
        Exec(store.run("r", Approval, "?"))


def test_runs_leave_no_descriptor_and_no_bell(store, backend):
    Exec(store.run("warm", step, abs, 1))
    before = len(os.listdir("/dev/fd"))
    for index in range(3):
        Exec(store.run(str(index), step, abs, 1))
    assert len(os.listdir("/dev/fd")) <= before
    assert os.listdir(f"{store.path}-owners") == ["locks"]
