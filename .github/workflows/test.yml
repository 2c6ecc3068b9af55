name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # Some tests read the last release's manual.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test demo test-plain crash-short
      - run: make lint docs test-slow test-install
        if: matrix.python == '3.11'
      - run: sudo apt-get update && sudo apt-get install -y qemu-user && make test-emulated sanitize-short
        if: matrix.python == '3.11'

  temporal:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: temporalio/setup-temporal@v0
      - run: make test-temporal
