#!/usr/bin/env bash
# Installs the committed tree outside the checkout, each way that users will, and runs it there.
set -euo pipefail
root=$(git rev-parse --show-toplevel)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

check() {  # NAME RING SOURCE
    "$python" -m venv "$1"
    "$1/bin/pip" install --quiet --no-cache-dir "$3"
    "$1/bin/python" - "$2" <<'PYTHON'
import sys
import taktio, taktio.testing, taktio.workflows

assert str(taktio.backend_info().ring) == sys.argv[1], taktio.backend_info()
taktio.testing.check_backend(taktio.open_backend)
taktio.workflows.load("default")
PYTHON
    "$1/bin/taktio" doctor > /dev/null
    echo "$1: installed, ring: $2"
}

git clone --quiet "$root" tree
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist tree > build.log 2>&1 || { cat build.log; exit 1; }

check wheel native dist/*.whl  # Built from the sdist.
check git-url native "git+file://$root"
if grep -qw avx512vl /proc/cpuinfo; then ring=liburing; else ring=None; fi
CC=/no/compiler check sdist-without-compiler $ring dist/*.tar.gz
