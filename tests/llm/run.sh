#!/bin/sh
# Tests both HTTP providers against a real model: SmolLM2-135M on llama.cpp, on loopback.
# The first run needs micromamba and fetches about 1.4 GB into .cache/llm. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
cache=$PWD/.cache/llm
mkdir -p "$cache"

if [ ! -x "$cache/llama/bin/llama-server" ]; then
    command -v micromamba >/dev/null || {
        echo "micromamba is needed to install llama.cpp; put it on PATH and run this again" >&2
        exit 1
    }
    micromamba create -q -y -p "$cache/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi

if [ ! -f "$cache/smol.gguf" ]; then
    "$python" -m venv "$cache/venv"
    "$cache/venv/bin/pip" install -q huggingface_hub gguf
    "$cache/venv/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct \
        config.json tokenizer.json model.safetensors --local-dir "$cache/smol"
    "$cache/venv/bin/python" tests/llm/to_gguf.py "$cache/smol" "$cache/f16.gguf"
    "$cache/llama/bin/llama-quantize" "$cache/f16.gguf" "$cache/draft.gguf" Q8_0 1 >"$cache/quantize.log" 2>&1
    mv "$cache/draft.gguf" "$cache/smol.gguf"
    rm -r "$cache/f16.gguf" "$cache/smol" "$cache/venv"
fi

exec "$python" -m pytest tests/llm/real_model.py "$@"
