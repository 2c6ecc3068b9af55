import errno
import hashlib
import platform
import sys
from functools import partial
from pathlib import Path

import pytest

from taktio import BackendError, Exec, Loop, backend_info, open_backend, ops
from taktio.backends.uring import compatibility
from taktio.backends.uring.backend import UringBackend
from taktio.testing import check_backend
from tests.support import output_of, yield_often

# Makes one system call fail, as a container's seccomp profile does.
FORBID = """
import ctypes, struct
def forbid(number, code):
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | code), (0x06, 0, 0, 0x7FFF0000)]
    rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
    assert libc.prctl(22, word(2), struct.pack("HP", 4, ctypes.addressof(rules))) == 0
"""
SETUP, ENTER = 425, 426


@pytest.mark.skipif(platform.system() != "Linux", reason="seccomp")
@pytest.mark.parametrize(
    ("ring", "call", "code"),
    [
        ("native", SETUP, errno.EPERM),
        ("native", SETUP, errno.ENOMEM),
        ("native", SETUP, errno.EINVAL),
        ("native", ENTER, errno.EACCES),
        ("liburing", SETUP, errno.ENOSYS),
        ("liburing", ENTER, errno.EPERM),
    ],
)
def test_auto_falls_back_on_any_error_and_says_why(monkeypatch, ring, call, code):
    monkeypatch.delenv("TAKTIO_RING", raising=False)
    monkeypatch.delenv("TAKTIO_BACKEND", raising=False)
    script = f"""{FORBID}
forbid({call}, {code})
import sys, taktio
if {ring == "liburing"}:
    sys.modules["taktio.backends.uring.native"] = None
assert taktio.Exec(taktio.ops.Run(["echo"])).stdout == b"\\n"
info = taktio.backend_info()
print(info.name, info.ring, info.reason)
try:
    taktio.Exec(taktio.ops.Nop(), backend="uring")
except taktio.BackendError as error:
    print(error)
"""
    fallen_back, refusal = output_of(script).splitlines()
    assert fallen_back.startswith("selectors None") and errno.errorcode[code] in fallen_back
    assert errno.errorcode[code] in refusal and "backend='auto'" in refusal


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="its only wheel")
@pytest.mark.parametrize("cause", ["AVX-512", "TAKTIO_LIBURING_SHA256="])
def test_liburing_is_never_loaded_unless_it_is_known_to_run(monkeypatch, cause):
    monkeypatch.setenv("TAKTIO_LIBURING_SHA256", "of another build")
    for name in ("native", "packaged"):  # Importing either now fails.
        monkeypatch.setitem(sys.modules, f"taktio.backends.uring.{name}", None)
    digest = hashlib.sha256(compatibility.installed_library().read_bytes()).hexdigest()
    monkeypatch.setattr(compatibility, "PUBLISHED_SHA256", digest if cause == "AVX-512" else "")
    monkeypatch.setattr(compatibility, "has_avx512", lambda: cause != "AVX-512")
    monkeypatch.delenv("TAKTIO_BACKEND", raising=False)
    monkeypatch.delenv("TAKTIO_RING", raising=False)

    async def program():
        return backend_info()

    with Loop() as loop:
        info = loop.submit(program()).result()
    assert info.name == "selectors" and cause in info.reason and "C compiler" in info.reason
    with pytest.raises(BackendError, match=cause):
        open_backend("uring")
    monkeypatch.setenv("TAKTIO_RING", "liburing")
    with pytest.raises(BackendError, match=f"{cause}.*unset TAKTIO_RING"):
        open_backend()


@pytest.mark.skipif(platform.system() != "Linux", reason="/proc")
def test_avx512_is_never_claimed_where_the_kernel_does_not_list_it():
    listed = {"avx512f", "avx512bw", "avx512vl"} <= set(Path("/proc/cpuinfo").read_text().split())
    assert listed or not compatibility.has_avx512()


def test_unknown_names_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"backend must be one of .* not 'epoll'"):
        Exec(ops.Nop(), backend="epoll")
    monkeypatch.setenv("TAKTIO_BACKEND", "io_uring")
    with pytest.raises(ValueError, match="TAKTIO_BACKEND"):
        Exec(ops.Nop())


def test_calls_to_exec_share_one_backend(backend):
    before = backend_info().operations
    for _ in range(3):
        Exec(ops.Nop())
    assert backend_info().operations == before + 3


def test_waiting_releases_the_gil_and_does_not_spin(run):
    async def program():
        before = backend_info().kernel_entries
        await ops.Call(yield_often)
        return backend_info().kernel_entries - before

    assert run(program()) < 15


def test_the_native_ring_without_multishot_requests():
    from taktio.backends.uring.native import NativeRing

    kind = partial(NativeRing, oldest=True)
    check_backend(lambda: UringBackend(kind))
