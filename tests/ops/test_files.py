import errno
import os
import select
import threading
from random import Random

import pytest

from taktio import Exec, gather, ops, race
from taktio.core.either import attempt
from taktio.testing import SimulatedBackend
from tests.support import caught, no_leaks, pipe, turns, until

DATA = Random(0).randbytes(2_500_000)


def test_files_round_trip(run, tmp_path):
    async def round_trip(name, data):
        await ops.WriteFile(tmp_path / name, data)
        assert (await ops.Stat(tmp_path / name)).st_size == len(data)
        return await ops.ReadFile(str(tmp_path / name))

    cases = {"empty": b"", "large": DATA, "naïve 名": b"unicode", os.fsdecode(b"\xff"): b"not UTF-8"}
    assert run(gather(*map(round_trip, cases, cases.values()))) == list(cases.values())
    assert sorted(os.listdir(tmp_path)) == sorted(cases)


def test_positions_and_offsets(run, tmp_path):
    async def program():
        fd = await ops.Open(tmp_path / "file", os.O_RDWR | os.O_CREAT, 0o600)
        assert not os.get_inheritable(fd)
        assert [await ops.Write(fd, b"abc"), await ops.Write(fd, bytearray(b"def"))] == [3, 3]
        await ops.Write(fd, memoryview(b"X"), 1)
        await ops.Fsync(fd)
        os.lseek(fd, 2, os.SEEK_SET)
        reads = [(2,), (3, 0), (0,), (2**60,), (5,), (5, 99), (2**60, 4), (0, 0)]
        results = [await ops.Read(fd, *arguments) for arguments in reads]
        await ops.Close(fd)
        return results

    assert run(program()) == [b"cd", b"aXc", b"", b"ef", b"", b"", b"ef", b""]


def test_files_without_a_size_and_fifos(backend, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    status, piped, _, _ = Exec(
        gather(
            ops.ReadFile("/proc/self/status"),
            ops.ReadFile(fifo),
            ops.WriteFile(fifo, DATA),
            ops.WriteFile(os.devnull, b"x"),
        )
    )
    assert b"Pid:" in status and piped == DATA and fifo.is_fifo()


def test_write_file_keeps_permissions_and_links(backend, tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o751)
    (link := tmp_path / "link").symlink_to(target)
    Exec(ops.WriteFile(link, b"new"))
    assert link.is_symlink() and target.read_bytes() == b"new" and target.stat().st_mode & 0o777 == 0o751


def test_a_reader_sees_one_whole_version_or_another(backend, tmp_path):
    versions = [bytes([number]) * 200_000 for number in range(8)]
    (path := tmp_path / "file").write_bytes(versions[0])
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.is_set():
            seen.add(path.read_bytes())

    (watcher := threading.Thread(target=watch)).start()
    Exec(gather(*(ops.WriteFile(path, version) for version in versions)))
    stop.set()
    watcher.join()
    assert seen and seen <= set(versions)


def test_a_failed_or_cancelled_write_leaves_the_old_file_and_no_draft(backend, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    error = Exec(caught(ops.WriteFile(path, b"new")), backend=SimulatedBackend(errors=1))
    assert (error.errno, error.filename, path.read_bytes()) == (errno.ENOSPC, str(path), b"old")
    for count in range(0, 200, 7):
        Exec(race(ops.WriteFile(path, b"new"), turns(count)))
        assert os.listdir(tmp_path) == ["file"] and path.read_bytes() in (b"old", b"new")


def test_errors_are_pythons_and_touch_no_other_program(run, tmp_path):
    missing = str(tmp_path / "no" / "file")

    async def program():
        with no_leaks(), pipe() as (_, write_end):
            failing = {
                ops.ReadFile(missing): errno.ENOENT,
                ops.WriteFile(missing, b""): errno.ENOENT,
                ops.Stat(missing): errno.ENOENT,
                ops.ReadFile(tmp_path): errno.EISDIR,
                ops.WriteFile(tmp_path, b""): errno.EISDIR,
                ops.WriteFile("/dev/full", b"x"): errno.ENOSPC,
                ops.Read(19_999, 1): errno.EBADF,
                ops.Read(19_999, 1, 0): errno.EBADF,
                ops.Read(2**70, 1): errno.EBADF,
                ops.Read(write_end, 1): errno.EBADF,
                ops.Write(-1, b"x", 0): errno.EBADF,
                ops.Fsync(-1): errno.EBADF,
                ops.Close(19_999): errno.EBADF,
            }
            *errors, healthy = await gather(*map(caught, failing), ops.ReadFile(__file__))
        assert [error.errno for error in errors] == list(failing.values())
        assert [error.filename for error in errors[:3]] == [missing] * 3
        return healthy

    assert b"healthy" in run(program())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ops.Read(0, -1), ValueError, "size must be zero or more"),
        (lambda: ops.Read(0, 1, -1), ValueError, "offset"),
        (lambda: ops.Read(0, 1.0), TypeError, "size must be an int"),
        (lambda: ops.Read("0", 1), TypeError, "fileno"),
        (lambda: ops.Write(1, "text"), TypeError, "encode"),
        (lambda: ops.WriteFile("f", 3), TypeError, "bytes"),
        (lambda: ops.ReadFile(None), TypeError, "PathLike"),
        (lambda: ops.ReadFile("a\0b"), ValueError, "null"),
        (lambda: ops.Sleep(-1), ValueError, "zero or more"),
        (lambda: ops.Sleep(float("nan")), ValueError, "zero or more"),
        (lambda: ops.Sleep("1"), TypeError, "seconds"),
        (lambda: ops.Recv(3, 1), TypeError, "socket"),
        (lambda: ops.Nop(1), TypeError, "arguments"),
        (lambda: ops.Call(3), TypeError, "function"),
        (lambda: ops.Run("ls -l"), TypeError, "list"),
        (lambda: ops.Run([]), ValueError, "empty"),
        (lambda: ops.Run(["cat"], input="text"), TypeError, "encode"),
        (lambda: ops.Run(["ls"], timeout=-1), ValueError, "timeout"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_reprs_show_no_payload():
    shown = [
        ops.Write(1, b"secret"),
        ops.WriteFile("f", b"secret"),
        ops.Run(["x"], input=b"secret", env={"K": "secret"}),
    ]
    assert [repr(op) for op in shown] == [
        "Write(1, <6 bytes>, None)",
        "WriteFile('f', <6 bytes>)",
        "Run(['x'])",
    ]


def test_writing_to_dev_stdout_appends_to_the_file_behind_it(tmp_path):
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"before ")
        Exec(ops.WriteFile(f"/dev/fd/{log.fileno()}", b"during "))
        log.write(b"after")
    assert (tmp_path / "log").read_bytes() == b"before during after"


def test_a_write_never_goes_on_into_the_heir_of_its_descriptor(backend, tmp_path):
    async def close_and_reopen(fd):
        await ops.Nop()
        await ops.Close(fd)
        return os.open(tmp_path / "other", os.O_WRONLY | os.O_CREAT)

    fd = os.open(tmp_path / "file", os.O_WRONLY | os.O_CREAT)
    writes = [attempt(ops.Write(fd, DATA, number * len(DATA))) for number in range(4)]
    os.close(Exec(gather(*writes, close_and_reopen(fd)))[-1])
    assert (tmp_path / "other").read_bytes() == b""


def test_a_stalled_terminal_does_not_stall_the_loop(backend):
    controller, terminal = os.openpty()
    try:
        assert (
            Exec(race(ops.Write(terminal, DATA), until(lambda: not select.select([], [terminal], [], 0)[1])))
            is None
        )
    finally:
        os.close(controller)
        os.close(terminal)
