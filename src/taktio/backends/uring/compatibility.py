"""Whether the installed `liburing` package runs on this CPU, found without loading it.

Its wheel was compiled for its builder's CPU, and an instruction that ours lacks kills the process. A
trial run would prove only the paths that it took, so a build counts only if its file is one we know.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
from importlib.util import find_spec
from pathlib import Path

# liburing.so of 2026.3.30. Its disassembly holds nothing beyond x86-64-v4.
PUBLISHED_SHA256 = "47ff9121a8352a805d156dff9a5f1e71fe2784ef2d2b3b70719342dd45db70ed"
_AVX512 = 1 << 16 | 1 << 17 | 1 << 28 | 1 << 30 | 1 << 31  # F, DQ, CD, BW and VL, in EBX of CPUID leaf 7.


def installed_library() -> Path:
    """The package's compiled file."""
    spec = find_spec("liburing")
    if spec is None or spec.origin is None:
        raise ImportError("the liburing package is not installed")
    return Path(spec.origin).with_name("liburing.so")


def check_liburing() -> None:
    """Raise `ImportError` unless the package is known to run here."""
    library = installed_library()
    digest = hashlib.sha256(library.read_bytes()).hexdigest()
    if digest == os.environ.get("TAKTIO_LIBURING_SHA256"):
        return
    if digest != PUBLISHED_SHA256:
        raise ImportError(
            f"{library} is not the published build of liburing 2026.3.30, and may not run on this CPU "
            f"(if it was built for it, set TAKTIO_LIBURING_SHA256={digest})"
        )
    if not has_avx512():
        raise ImportError("the liburing package needs AVX-512, which this CPU is not known to have")


def has_avx512() -> bool:
    """Asks glibc 2.33 or later, which ran CPUID. Under an emulator, /proc/cpuinfo describes another CPU."""
    leaf = getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)
    if leaf is None:
        return False
    leaf.restype = ctypes.POINTER(ctypes.c_uint)
    usable: int = leaf(1)[5]  # Leaf 7 is its second entry: four registers as reported, then four as usable.
    return usable & _AVX512 == _AVX512
