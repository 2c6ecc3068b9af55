#!/bin/sh
# The tests that need a Temporal server. They start their own, on loopback. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."

if ! command -v temporal >/dev/null && [ ! -x .cache/temporal/bin/temporal ]; then
    command -v micromamba >/dev/null || {
        echo "These tests need \`temporal\` on PATH, or micromamba to install it from conda-forge." >&2
        exit 1
    }
    micromamba create --yes --quiet --prefix "$PWD/.cache/temporal" --channel conda-forge temporalio-cli
fi

exec "${PYTHON:-.venv/bin/python}" -m pytest -o 'python_files=server_*.py' --timeout=150 tests/temporal "$@"
