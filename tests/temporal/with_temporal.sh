#!/bin/sh
# Runs a command once `temporal` is installed. The tests start their own servers, on loopback.
set -eu
cd "$(dirname "$0")/../.."

if ! command -v temporal >/dev/null && [ ! -x .cache/temporal/bin/temporal ]; then
    command -v micromamba >/dev/null || {
        echo "These tests need \`temporal\` on PATH, or micromamba to install it from conda-forge." >&2
        exit 1
    }
    micromamba create --yes --quiet --prefix "$PWD/.cache/temporal" \
        --override-channels --channel conda-forge temporalio-cli
fi

exec "$@"
