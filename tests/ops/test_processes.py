import errno
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from taktio import Exec, gather, ops, race, shield, timeout
from tests.support import caught, children, eventually, is_dead, no_leaks, pipe, python, turns, until


def shell(script, **options):
    return ops.Run(["sh", "-c", script], **options)


def test_status_output_input_folder_and_environment(run, tmp_path):
    script = 'cat; pwd; echo "$ONLY $HOME" >&2; exit 3'
    done = run(shell(script, input=b"in\n", cwd=tmp_path, env={"ONLY": "this", "PATH": os.environ["PATH"]}))
    assert done == ops.RunResult(3, f"in\n{tmp_path}\n".encode(), b"this \n")


def test_a_line_longer_than_a_pipe_and_input_that_goes_unread(run):
    line = b"x" * 1_000_000
    echoed, ignored, unfed, killed = run(
        gather(
            ops.Run(["cat"], input=line), ops.Run(["true"], input=line), ops.Run(["cat"]), shell("kill -9 $$")
        )
    )
    assert (echoed.stdout, ignored.returncode, unfed.stdout, killed.returncode) == (line, 0, b"", -9)


def test_output_past_the_cap_is_dropped_and_flagged(backend):
    capped, exact = Exec(
        gather(shell("head -c 3000000 /dev/zero", max_output=10), shell("printf 12345", max_output=5))
    )
    assert (capped.returncode, capped.stdout, capped.truncated) == (0, bytes(10), True)
    assert (exact.stdout, exact.truncated) == (b"12345", False)


def test_a_timeout_kills_a_grandchild_that_holds_the_output(run):
    seconds = 0.03
    while not (error := run(caught(shell("sleep 300 & echo $!", timeout=seconds)))).stdout:
        seconds *= 4  # The machine was too busy for the shell to get that far.
    assert isinstance(error, TimeoutError) and "sh was killed" in str(error)
    eventually(lambda: is_dead(int(error.stdout)))


def test_cancelling_kills_the_whole_group(run, tmp_path):
    pids = tmp_path / "pids"
    script = f"trap '' TERM; sleep 300 & echo $$ $! > {pids}.new; mv {pids}.new {pids}; wait"
    run(race(shell(script), until(pids.exists)))
    eventually(lambda: all(is_dead(int(pid)) for pid in pids.read_text().split()))


def test_cancelling_at_any_moment_of_a_spawn_leaves_no_child(run):
    async def program():
        before = children()
        with no_leaks():
            for count in range(6):
                await race(
                    ops.Run(["sleep", "300"], input=b"x" * 100_000, tether=count % 2 == 1), turns(count)
                )
            await caught(gather(ops.Spawn(["sleep", "300"]), ops.Read(-1, 1, 0)))
        return children() - before

    assert run(program()) == set()


def test_a_missing_program_or_folder(run):
    async def program():
        with no_leaks():
            unknown = ops.Run(["no-such-tool"], env={"PATH": os.defpath})  # No folder on it is forbidden.
            return await gather(caught(unknown), caught(ops.Run(["true"], cwd="/no/such")))

    assert [(type(error), error.filename) for error in run(program())] == [
        (FileNotFoundError, "no-such-tool"),
        (FileNotFoundError, "/no/such"),
    ]


def test_a_long_lived_process(run):
    async def program():
        before = children()
        with no_leaks():
            async with await ops.Spawn(["cat"]) as child:
                assert str(child.pid) in children()
                await ops.Write(child.stdin, b"ping")
                assert await ops.Read(child.stdout, 10) == b"ping"
                await child.close_stdin()
                assert await gather(child.wait(), child.wait()) == [0, 0]
            async with await ops.Spawn(["cat"]) as child:
                child.kill(signal.SIGTERM)
                assert await child.wait() == -signal.SIGTERM
        return children() - before

    assert run(program()) == set()


def test_a_tethered_child_dies_with_a_parent_that_is_killed_though_a_fork_lives_on():
    script = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        from taktio import Exec, ops
        async def main():
            child = await ops.Spawn(["sh", "-c", "sleep 300 & echo $$ $!; wait"])
            if not os.fork():
                os.read(0, 1)
                os._exit(0)
            print((await ops.Read(child.stdout, 100)).decode(), flush=True)
            await ops.Sleep(300)
        Exec(main())
    """
    with python(script, stdin=subprocess.PIPE) as parent:
        pids = parent.stdout.readline().split()
        parent.kill()
        assert len(pids) == 2
        eventually(lambda: all(is_dead(int(pid)) for pid in pids))


@pytest.mark.parametrize(
    ("platform", "missing"), [("linux", "pidfd_open"), ("darwin", "pidfd_open"), ("darwin", "waitid")]
)
def test_without_the_calls_that_some_pythons_lack(monkeypatch, platform, missing):
    monkeypatch.setattr("taktio.ops.process.sys", SimpleNamespace(platform=platform))
    monkeypatch.delattr(os, missing, raising=False)
    assert (
        Exec(ops.Run([sys.executable, "-S", "-c", "raise SystemExit(4)"]), backend="selectors").returncode
        == 4
    )
    assert isinstance(
        Exec(caught(ops.Run(["sleep", "300"], timeout=0.01)), backend="selectors"), TimeoutError
    )


def test_a_cancellation_that_is_owed_comes_before_a_tool_starts(host, monkeypatch):
    async def program():
        async with timeout(0):
            await shield(turns(5))
            await ops.Run(["true"])

    monkeypatch.setattr("taktio.ops.process.launch", lambda *_, **__: pytest.fail("it started"))
    assert isinstance(host(caught(program())), TimeoutError)


@pytest.mark.parametrize(("redirect", "stream"), [("", "output"), (">&2", "error")])
def test_output_past_the_default_limit_is_an_error(run, monkeypatch, redirect, stream):
    monkeypatch.setattr("taktio.ops.run._OUTPUT_BYTES_MAX", 1 << 20)
    before = children()
    assert len(run(shell(f"head -c {1 << 20} /dev/zero")).stdout) == 1 << 20
    error = run(caught(shell(f"cat /dev/zero {redirect}")))
    assert error.errno == errno.EFBIG and f"1 MiB to standard {stream}; pass max_output" in str(error)
    assert children() <= before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_keep_a_childs_input_open(backend):
    async def program():
        async with await ops.Spawn(["cat"]) as child:
            if (worker := os.fork()) == 0:
                signal.pause()
            try:
                await child.close_stdin()
                return await child.wait()
            finally:
                os.kill(worker, signal.SIGKILL)
                os.waitpid(worker, 0)

    assert Exec(program()) == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_keeps_a_file_that_took_the_number_of_a_closed_pipe():
    Exec(ops.Run(["cat"], input=b"x"))
    with pipe() as (reading, writing), pipe() as (_, other):
        if (worker := os.fork()) == 0:
            try:
                os.write(other, b"x")
                os.write(writing, b"kept")
            finally:
                os._exit(0)
        os.waitpid(worker, 0)
        os.set_blocking(reading, False)
        assert os.read(reading, 9) == b"kept"


def test_a_loop_that_waits_for_a_finished_child_can_be_timed_out(run):
    async def program():
        async with await ops.Spawn(["true"]) as child:
            await child.wait()
            with pytest.raises(TimeoutError):
                async with timeout(0.001):
                    for _ in range(10**6):
                        await child.wait()

    run(program())
