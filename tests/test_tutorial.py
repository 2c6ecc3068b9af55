"""The tutorial's agent survives kill -9, as its page says."""

import shlex
import subprocess
import sys

import pytest

from examples import stand_in_model
from taktio import Exec
from taktio.agents import Agent, OpenAI, PermanentError
from tests.test_docs import blocks
from tests.test_examples import ROOT, output, scrubbed

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs/tutorial.md"


def test_the_customer_is_paid_once(tmp_path):
    (script,) = blocks(PAGE, "py")
    (tmp_path / "support.py").write_text(script)
    calls = []
    with stand_in_model.serving(on_reply=calls.append) as url:
        here = {
            "cwd": tmp_path,
            "env": scrubbed(tmp_path) | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "dummy"},
        }
        command = [sys.executable, "-u", "support.py"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **here) as first:
            try:
                assert first.stdout.readline() == "paying for A-17\n"
                assert first.stdout.readline().startswith("waiting for the bank")
            finally:
                first.kill()
        (tmp_path / "support.py").write_text(script.replace("Sleep(20)", "Sleep(0)"))
        waiting, answer = output(command, **here).splitlines()
        assert waiting.startswith("waiting for the bank")
        assert answer == "Refunded A-17. The bank has confirmed it."
        assert output(command, **here) == answer + "\n"
    assert len(calls) == 3
    for line in blocks(PAGE, "sh")[-1].splitlines():
        assert "ticket-1" in output([sys.executable, "-m", *shlex.split(line, comments=True)], **here)


def test_the_stand_in_names_an_api_that_it_lacks():
    with stand_in_model.serving() as url, pytest.raises(PermanentError, match="serves chat completions"):
        Exec(Agent(OpenAI("stand-in", api="responses", base_url=url, api_key="dummy")).run("Hi"))
