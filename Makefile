# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CORE_TESTS := tests/core tests/ops tests/backends tests/hosts tests/testing
SOURCES := $(shell find src -name '*.py' -o -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]')
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs bench soak sanitize sanitize-short test-plain test-install test-emulated crash crash-short test-streams test-llm test-agent-commands \
	test-event-loop test-frameworks test-cassettes loop-soak test-temporal test-temporal-long clean

demo: $(VENV)/compiled
	$(BIN)/python examples/audit.py $(FOLDER)
	$(BIN)/python examples/agent.py $(AGENT)

test: $(VENV)/base
	@$(MAKE) --no-print-directory -j2 $(VENV)/test $(VENV)/compiled
	$(BIN)/pytest -q -n 3 --dist worksteal -m 'not slow'

# Tests marked `slow`, which every test in a slow_*.py file is.
test-slow: $(VENV)/test $(VENV)/slow $(VENV)/compiled
	$(BIN)/pytest -q -n 3 --dist worksteal --timeout=300 -m slow -o 'python_files=test_*.py slow_*.py'

lint: $(VENV)/test $(VENV)/lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PATH=$(abspath $(BIN)):$$PATH cython-lint $(filter %.pyx %.pxd,$(SOURCES))
	$(BIN)/lint-imports

# The manual, in build/site. A broken link is an error. `make test-slow` runs its examples.
docs: $(VENV)/docs
	$(BIN)/python docs/stage.py
	$(BIN)/python -m zensical build --strict --clean

# SUITES="core eventloop http agents durable workflows sandbox temporal" runs them all; "core:echo" runs one work.
bench: $(VENV)/test $(VENV)/bench $(VENV)/compiled
	$(BIN)/python -m benches $(SUITES)

soak: $(VENV)/test $(VENV)/compiled
	$(BIN)/python -m tests.long.soak

# The suite, on a copy of the package built under AddressSanitizer. Python frees little at exit, so leaks are not counted.
sanitize: SANITIZED = $(CORE_TESTS) $(MORE_TESTS)
# For CI: only what lends memory to the kernel, on the ring that is compiled.
sanitize-short: SANITIZED = tests/backends tests/ops tests/hosts/eventloop tests/core/test_subscription.py -m 'not slow' $(MORE_TESTS)
sanitize-short: export TAKTIO_TEST_BACKENDS = native
sanitize sanitize-short: $(VENV)/test
	CFLAGS='-fsanitize=address -fno-omit-frame-pointer' TAKTIO_COMPILE=always \
		$(BIN)/python setup.py -q build --build-base build/asan --build-lib build/asan/lib
	LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		PYTHONPATH=$(CURDIR)/build/asan/lib $(BIN)/pytest -q -n 2 $(SANITIZED)

# The proactor's tests with nothing compiled, as on a machine with no compiler.
test-plain: $(VENV)/test
	TAKTIO_COMPILE=never $(BIN)/python setup.py -q build --build-base build/plain --build-lib build/plain/lib
	TAKTIO_TEST_BACKENDS=liburing,selectors PYTHONPATH=$(CURDIR)/build/plain/lib \
		$(BIN)/pytest -q -n 2 $(CORE_TESTS) -k 'not native_ring and not native-'

# Others' tests and real libraries, on our event loop. Needs unshare, ip, PostgreSQL and redis-server.
# For another Python: make test-event-loop PYTHON=python3.14 VENV=/tmp/3.14
test-event-loop: $(VENV)/test $(VENV)/event-loop $(VENV)/compiled
	$(BIN)/pytest -q --timeout=300 tests/hosts/eventloop/test_*.py tests/hosts/eventloop/real_stacks.py
	$(BIN)/python -m tests.long.suites $(SUITES)

# Agents of pydantic-ai, the OpenAI Agents SDK and LangGraph, killed at every place. `test-slow` tries a few.
test-frameworks: $(VENV)/test $(VENV)/slow $(VENV)/compiled
	TAKTIO_TEST_STRIDE=1 $(BIN)/pytest -q -n 3 --timeout=900 tests/durable/slow_frameworks.py
	tests/temporal/with_temporal.sh $(BIN)/pytest -q --timeout=900 tests/temporal/frameworks.py

test-install:
	PYTHON=$(PYTHON) tests/long/install.sh

# The demo, installed with no compiler, on a CPU without AVX-512. Needs qemu-user.
test-emulated:
	PYTHON=$(PYTHON) tests/long/emulated.sh

crash: $(VENV)/test $(VENV)/compiled
	$(BIN)/python tests/long/crash.py
	$(BIN)/python tests/long/workflow_kills.py

crash-short: $(VENV)/test $(VENV)/compiled
	$(BIN)/python tests/long/crash.py --kills 100
	$(BIN)/python tests/long/workflow_kills.py 4

test-streams: $(VENV)/test $(VENV)/compiled
	$(BIN)/python -m tests.long.streams

test-llm: $(VENV)/test $(VENV)/compiled
	tests/llm/run.sh

# CASSETTES is a checkout of pydantic/pydantic-ai, whose tests hold recorded replies.
test-cassettes: $(VENV)/test $(VENV)/slow $(VENV)/compiled
	$(BIN)/python -m tests.llm.cassettes $(CASSETTES)

test-agent-commands: $(VENV)/test $(VENV)/compiled
	$(BIN)/python tests/long/command_line_agents.py

loop-soak: $(VENV)/test $(VENV)/compiled
	$(BIN)/python tests/long/loops.py

test-temporal: $(VENV)/test $(VENV)/slow $(VENV)/compiled
	tests/temporal/with_temporal.sh $(BIN)/pytest -q -n 3 --dist worksteal --timeout=150 \
		-o 'python_files=server_*.py' tests/temporal

test-temporal-long: $(VENV)/test $(VENV)/compiled
	tests/temporal/with_temporal.sh $(BIN)/python -m tests.long.temporal_crash
	$(BIN)/python -m tests.long.temporal_limits

clean:
	rm -rf build $(VENV)
	find src -name '*.so' -delete

$(VENV)/base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	TAKTIO_COMPILE=never $(BIN)/pip install --quiet --no-compile --group build --editable .
	touch $@

$(VENV)/test $(VENV)/slow $(VENV)/lint $(VENV)/docs $(VENV)/bench $(VENV)/event-loop: $(VENV)/base
	$(BIN)/pip install --quiet --no-compile --group $(@F)
	touch $@

$(VENV)/compiled: $(VENV)/base setup.py $(SOURCES)
	TAKTIO_COMPILE=always $(BIN)/python setup.py -q build_ext --inplace
	touch $@
