"""A repository with a failing test goes through `default`, over HTTP, to a branch whose tests pass.

The model is a script on loopback. The tools, git, the journal, the processes and the kill are real.
"""

import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

# Not by way of the virtual environment, which a gate would not see if it were under /tmp.
CHECK = f'"{os.path.realpath(sys.executable)}" -BS -m unittest -q'
TEST = """\
import unittest

from mean import mean


class Mean(unittest.TestCase):
    def test(self):
        self.assertEqual(mean({}), {})
"""


class Model:
    """Plays every persona. What it says depends on what the tools have shown it."""

    def __init__(self):
        self.requests = []
        self.stalled = threading.Event()
        self.released = threading.Event()

    def answer(self, messages):
        turn = max(index for index, message in enumerate(messages) if message["role"] == "user")
        prompt = messages[turn]["content"]
        results = [each["content"] for each in messages[turn:] if each["role"] == "tool"]
        if prompt.startswith("## Evidence"):
            evidence, _, outcomes = prompt.rpartition("## Outcomes\n")
            line = next(line for line in outcomes.splitlines() if f"<{line[3:]}>" in evidence)
            return json.dumps({"step": int(line[0]), "reason": "It says so."})
        if prompt.startswith("## Report"):
            return messages[turn - 1]["content"]
        step = prompt.partition("This step: ")[2].partition(",")[0]
        script = getattr(self, step.replace("-", "_"))(prompt)
        reply = next(script)
        for result in results:
            reply = script.send(result)
        return reply

    def plan(self, prompt):
        assert "len(values) + 1" in (yield "read", {"path": "mean.py"})
        if "empty list gives 0" not in prompt:
            yield "What of an empty list? <Only the requester can settle an open point>"
        yield "Fix the divisor; no values give 0. <The plan is ready>"

    def write_tests(self, prompt):
        yield "write", {"path": "test_more.py", "content": TEST.format([5], 5)}
        assert "FAILED (failures=2)" in (yield "shell", {"command": CHECK})
        yield "<The tests are in place, or the change needs none>"

    def implement(self, prompt):
        yield "edit", {"path": "mean.py", "old": "(len(values) + 1)", "new": "len(values)"}
        yield "shell", {"command": "echo implement >> $EFFECTS"}
        if not self.released.is_set():
            self.stalled.set()
            self.released.wait(60)
        assert "OK" in (yield "shell", {"command": CHECK})
        yield "<The change is made and the tests pass>"

    def coding_review(self, prompt):
        assert "- mean.py\n" in prompt and "- test_more.py (new)" in prompt
        reports = prompt.partition("Reports: ")[2].partition("\n")[0]
        assert "no values give 0" in (yield "read", {"path": f"{reports}/plan.md"})
        code = yield "read", {"path": "mean.py"}
        yield "<approved>" if "if values" in code else "An empty list divides by zero. <needs_fix>"

    def testing_review(self, prompt):
        yield "<approved>"

    def security_review(self, prompt):
        assert "no tool named write" in (yield "write", {"path": "mean.py", "content": ""})
        yield "<approved>"

    def fix(self, prompt):
        assert "divides by zero" in prompt
        yield "edit", {"path": "mean.py", "old": "len(values)", "new": "len(values) if values else 0"}
        yield "write", {"path": "test_empty.py", "content": TEST.format([], 0)}
        yield "<Every finding is fixed or answered with evidence>"


@pytest.fixture
def model():
    model = Model()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            model.requests.append(body)
            try:
                reply, status = model.answer(json.loads(body)["messages"]), 200
            except (AssertionError, StopIteration) as error:
                reply, status = repr(error), 400
            message = {"role": "assistant", "content": reply}
            if isinstance(reply, tuple):
                call = {"name": reply[0], "arguments": json.dumps(reply[1])}
                message |= {
                    "content": None,
                    "tool_calls": [{"id": "1", "type": "function", "function": call}],
                }
            usage = {"prompt_tokens": 90, "completion_tokens": 10}
            content = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # The killed client's reply has nowhere to go.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        model.url = f"http://127.0.0.1:{server.server_port}/v1"
        yield model
        model.released.set()
        server.shutdown()


def taktio(*argv):
    done = subprocess.run([sys.executable, "-m", "taktio", *argv, "--json"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_a_failing_test_becomes_a_branch_that_passes(bench, model):
    bench.write("mean.py", "def mean(values):\n    return sum(values) / (len(values) + 1)\n")
    bench.write("test_mean.py", TEST.format([1, 3], 2))
    options = {"base_url": model.url, "api_key_env": "STAND_IN", "prices": {"input": 1, "output": 1}}
    config = {
        "provider": "openai",
        "model": "stand-in",
        "provider_options": {"openai": options},
        "provider_profiles": {"openai": {"default_permission_mode": "full"}},
        "workflow_overrides": {"steps": {"fix": {"quality_gates": [{"type": "command", "command": CHECK}]}}},
    }
    bench.write(".takt/config.yaml", config)
    bench.commit()
    bench.monkeypatch.setenv("STAND_IN", "dummy-key-for-loopback")
    bench.monkeypatch.setenv("EFFECTS", str(bench.outside / "effects"))
    assert subprocess.run(CHECK, shell=True, capture_output=True).returncode == 1

    task = taktio("add", "Make mean() right")[1]
    code, out = taktio("run")
    assert code == 6 and "empty list?" in out["runs"][0]["questions"][0]["text"], out
    assert taktio("approve", task["id"], "--note", "An empty list gives 0")[0] == 0

    with subprocess.Popen([sys.executable, "-m", "taktio", "run"]) as victim:
        stalled = model.stalled.wait(40)
        victim.kill()
    assert stalled and victim.returncode == -9
    model.released.set()

    code, out = taktio("run")
    (run,) = out["runs"]
    assert (code, run["error"]) == (0, None)
    assert run["steps"] == ["plan", "plan", "write_tests", "implement", "review", "fix", "review"]
    # Only the request that the kill cut off was sent twice, and no tool ran twice.
    work = Counter(body for body in model.requests if b"## Evidence" not in body)
    assert [count for count in work.values() if count > 1] == [2]
    assert (bench.outside / "effects").read_text() == "implement\n"
    assert run["tokens"] == 100 * (len(model.requests) - 1) and run["cost"] == pytest.approx(
        run["tokens"] / 1e6
    )

    assert bench.git("status", "--porcelain", "--branch") == "## main"
    stored = b"".join(path.read_bytes() for path in (bench.root / ".taktio").rglob("*") if path.is_file())
    assert b"dummy-key-for-loopback" not in stored
    bench.git("switch", "-q", task["branch"])
    assert b"Ran 3 tests" in subprocess.run(CHECK, shell=True, capture_output=True, check=True).stderr
