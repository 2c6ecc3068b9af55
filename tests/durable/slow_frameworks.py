"""Real frameworks' agents, killed with SIGKILL. `make test-frameworks` kills each at every place."""

import os
import signal
import subprocess
from contextlib import suppress
from importlib import import_module
from itertools import count

import pytest

from examples import stand_in_model
from taktio.durable import Parked
from tests.conftest import HOSTS
from tests.durable.frameworks.trial import Setting, servers, try_out
from tests.durable.stand_in import KEY
from tests.durable.support import fork, wait
from tests.test_examples import example, output, scrubbed

FRAMEWORKS = "pydantic_ai", "openai_agents", "langgraph"
STRIDE = int(os.environ.get("TAKTIO_TEST_STRIDE", 11))


def framework_called(name):
    return import_module(f"tests.durable.frameworks.with_{name}")


@pytest.mark.parametrize(("is_streamed", "host"), [(False, "exec"), (True, "asyncio")])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_nothing_that_finished_runs_twice(name, is_streamed, host, store, folder):
    framework = framework_called(name)

    def run():
        return HOSTS[host](store.run(run_id, framework.ticket, setting))

    def run_until_parked():
        with suppress(Parked):
            run()

    def drive():
        if not setting.fatal:  # In this process, so that the others need not import what it imports.
            return run()
        status = wait(fork(run_until_parked))
        assert status in (0, -signal.SIGKILL)
        if status == 0 and (info := store.status(run_id)).status == "parked":
            halt = Parked("")
            halt.waiting = info.waiting
            raise halt
        return None if status else run()

    with servers(folder) as urls:
        for fatal in count(0, STRIDE):
            run_id, setting = f"killed-at-{fatal}", Setting(folder, *urls, is_streamed, fatal)
            if not try_out(store, run_id, framework, setting, drive) and fatal:
                break
    assert fatal > 28  # Two places in each model call and each tool.


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_example(name, tmp_path):
    replies = []
    with stand_in_model.serving(on_reply=replies.append) as url:
        options = {
            "cwd": tmp_path,
            "env": scrubbed(tmp_path) | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": KEY},
        }
        first = subprocess.run(example(f"durable_{name}.py", "--crash"), capture_output=True, **options)
        assert (first.returncode, first.stdout) == (-signal.SIGKILL, b"refunding A7\n"), first.stderr
        assert output(example(f"durable_{name}.py"), **options) == "Refunded A7. Closed the ticket.\n"
    assert len(replies) == 3
