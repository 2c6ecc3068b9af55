#!/usr/bin/env bash
# Installs the committed tree with no compiler, and runs the demo on an emulated CPU that has no AVX-512.
set -euo pipefail
command -v qemu-x86_64 > /dev/null || { echo "qemu-x86_64 was not found; install qemu-user" >&2; exit 1; }
root=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH TAKTIO_BACKEND TAKTIO_COMPILE TAKTIO_LIBURING_SHA256 TAKTIO_RING

git clone --quiet "$root" tree
"${PYTHON:-python3}" -m venv venv
CC=/no/compiler venv/bin/pip install --quiet ./tree

haswell() {  # Without the features that qemu lacks, and would warn of.
    qemu-x86_64 -cpu Haswell-v4,-pcid,-x2apic,-tsc-deadline,-invpcid,-spec-ctrl venv/bin/python "$@"
}

haswell tree/examples/audit.py tree/examples
haswell tree/examples/agent.py
haswell venv/bin/taktio doctor | tee doctor.txt
grep -q '^backend .*selectors.*AVX-512' doctor.txt
haswell - <<'PYTHON'
import os, sys
import taktio

os.environ["TAKTIO_RING"] = "liburing"
try:
    taktio.Exec(taktio.ops.Nop())
except taktio.BackendError as error:
    assert "AVX-512" in str(error) and "liburing" not in sys.modules, error
else:
    sys.exit("asking for the liburing ring by name raised nothing")
PYTHON
echo "The demo runs with no compiler on an emulated Haswell."
