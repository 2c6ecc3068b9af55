"""The three APIs against llama.cpp. Run by run.sh; the file's name keeps it out of plain pytest.

The model is tiny, so these check the wire and not the answers.
"""

import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import msgspec
import pytest

from taktio import Exec, http
from taktio.agents import Agent, Anthropic, Ask, ContextOverflow, Message, OpenAI, PermanentError, TurnLimit

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache/llm"
KEY = "dummy-key-for-llama"

pytestmark = pytest.mark.timeout(300)


class Answer(msgspec.Struct):
    city: Literal["Paris", "Rome"]
    is_capital: bool


def is_ready(url):
    try:
        return Exec(http.Request("GET", f"{url}/health", pool=http.Pool(trust_env=False))).status == 200
    except http.HttpError:
        return False


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    argv = [CACHE / "llama/bin/llama-server", "-m", CACHE / "smol.gguf", "-a", "smol", "--api-key", KEY]
    argv += f"--host 127.0.0.1 --port {port} -c 2048 -np 2 -t 1 --jinja --offline --no-webui".split()
    argv += ["--chat-template-file", HERE / "tools.jinja"]  # The model's own template never calls a tool.
    env = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HOME": str(CACHE)}
    with (
        open(CACHE / "server.log", "w") as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                assert server.poll() is None, f"llama-server did not start; see {log.name}"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(params=["openai", "responses", "anthropic"])
def connect(request, url):
    if request.param == "anthropic":
        return lambda key=KEY: Anthropic("smol", base_url=url, api_key=key)
    api = "chat" if request.param == "openai" else "responses"
    return lambda key=KEY: OpenAI("smol", api=api, base_url=f"{url}/v1", api_key=key)


@pytest.fixture(params=[None, len], ids=["whole", "streamed"])
def on_text(request):
    return request.param


def test_streaming_gives_what_a_whole_reply_does(connect):
    heard = []
    options = {"temperature": 0, "max_tokens": 8}
    streamed = Exec(Ask(connect(), "What is the capital of France?", on_text=heard.append, **options))
    whole = Exec(Ask(connect(), "What is the capital of France?", **options))
    assert len(heard) > 3 and "".join(heard) == streamed.text == whole.text and "Paris" in whole.text
    assert streamed.usage.input_tokens == whole.usage.input_tokens > 8
    assert streamed.usage.output_tokens == whole.usage.output_tokens == 8
    assert (streamed.stop_reason, streamed.model) == ("length", "smol")


def test_streams_back_to_back_survive_the_hang_up_after_each(connect):
    async def program():
        return [await Ask(connect(), "Hello", max_tokens=1, on_text=len) for _ in range(100)]

    assert {reply.usage.output_tokens for reply in Exec(program())} == {1}


def test_a_tool_is_called_and_its_result_is_accepted(connect, on_text):
    cities = []

    async def get_weather(city: Literal["Paris", "Rome"]):
        """Weather of a city"""
        cities.append(city)
        return "sunny"

    agent = Agent(connect(), tools=[get_weather], temperature=0, max_tokens=48, max_turns=2, on_text=on_text)
    try:
        messages = msgspec.to_builtins(Exec(agent.run("Weather in Paris?")).messages)
    except TurnLimit as limit:  # This model may go on calling for ever.
        messages = limit.messages
    assert cities[0] == "Paris"
    assert [message["role"] for message in messages[:4]] == ["user", "assistant", "tool", "assistant"]


def test_structured_output(connect, on_text, request):
    # llama.cpp holds only chat completions to the format, so elsewhere the model needs an example to copy.
    example = [Message("user", "Rome?"), Message("assistant", '{"city": "Rome", "is_capital": true}')]
    prompt = [
        *([] if request.node.callspec.params["connect"] == "openai" else example),
        Message("user", "Paris?"),
    ]
    ask = Ask(connect(), prompt, schema=Answer, temperature=0, max_tokens=60, on_text=on_text)
    assert isinstance(Exec(ask).output, Answer)


def test_too_long_a_prompt_is_an_overflow(connect, on_text):
    with pytest.raises(ContextOverflow):
        Exec(Ask(connect(), "word " * 3000, on_text=on_text))


def test_a_wrong_key_is_permanent(connect):
    with pytest.raises(PermanentError, match="_API_KEY") as caught:
        Exec(Ask(connect("dummy-wrong-key"), "Hello"))
    assert caught.value.status == 401


def test_the_demo_can_be_pointed_at_it(url):
    argv = [sys.executable, HERE.parents[1] / "examples/agent.py", "--url", f"{url}/v1", "--key-env", "KEY"]
    done = subprocess.run(argv, env={"KEY": KEY}, capture_output=True, text=True)
    # Whether this model finishes the task is luck, but the server must take every request.
    assert "tokens" in done.stdout or "turns" in done.stderr or "context" in done.stderr, done.stderr
