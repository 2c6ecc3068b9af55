"""Lets the liburing ring be tested on a CPU without AVX-512.

The package has no source release to build. Only two of the routines that the ring calls hold AVX-512
instructions, so the tests load a copy in which those are rewritten for AVX2. The copy is for tests alone.
"""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from taktio.backends.uring.compatibility import PUBLISHED_SHA256, has_avx512, installed_library

FOLDER = Path(__file__).parent.parent / "build" / "portable-liburing"
# By offset in the published file. Each is as long as the instructions that it replaces.
REWRITES = {
    # Comparing strings: vpxor (%rdx),%xmm0; vpxor -16(%rdx,%rsi),%xmm1; vpor; vptest; nop
    0x49A50: "c5f9ef02 c5f1ef4c32f0 c5f9ebc1 c4e27917c0 90",
    # Zeroing a new Ring: push %rcx; mov $184,%ecx; 1: vmovups %ymm0,(%rax,%rcx); sub $8,%ecx; jns 1b; pop
    0x67F7A: "51 b9b8000000 c5fc110408 83e908 79f6 59" + "90" * 13,
}


def use_where_needed():
    """Have this process and its children load the copy, if the published build would not run."""
    try:
        published = installed_library()
    except ImportError:
        return
    code = bytearray(published.read_bytes())
    if has_avx512() or hashlib.sha256(code).hexdigest() != PUBLISHED_SHA256:
        return
    for offset, text in REWRITES.items():
        instructions = bytes.fromhex(text)
        code[offset : offset + len(instructions)] = instructions
    digest = hashlib.sha256(code).hexdigest()
    folder = FOLDER / digest[:16]
    if not folder.exists():
        draft = FOLDER / f"draft-{os.getpid()}"
        shutil.copytree(published.parent, draft / "liburing", dirs_exist_ok=True)
        (draft / "liburing" / published.name).write_bytes(code)
        try:
            draft.rename(folder)
        except OSError:  # Another process was first.
            shutil.rmtree(draft)
    sys.path.insert(0, str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    os.environ["TAKTIO_LIBURING_SHA256"] = digest
