"""Replays recorded replies through taktio and through the vendors' SDKs, and compares what they read.

    make test-cassettes CASSETTES=PATH  # A checkout of pydantic/pydantic-ai, or other VCR cassettes.

Nothing is sent anywhere: taktio is served on loopback, and the SDKs by a mock transport. Text, calls and
usage must agree. Each difference is printed, and one that is not among the deliberate ones fails the run.
"""

import gzip
import json
import sys
import warnings
from collections import Counter
from pathlib import Path

import anthropic
import httpx2
import openai
import yaml
from openai.lib.streaming.chat import ChatCompletionStreamState

from taktio import Exec, http
from taktio.agents import Anthropic, Ask, ModelError, OpenAI
from tests.agents.standin import StandIn, response

APIS = {"/chat/completions": "chat", "/responses": "responses", "/v1/messages": "messages"}
PROMPT = [{"role": "user", "content": "?"}]


def recordings(folder):
    for path in sorted(Path(folder).rglob("*.yaml")):
        text = path.read_bytes()
        if b"interactions:" not in text or not any(end.encode() in text for end in APIS):
            continue
        for number, each in enumerate(yaml.load(text, yaml.CSafeLoader)["interactions"]):
            url, said = each["request"]["uri"].partition("?")[0], each["response"]
            api = next((api for end, api in APIS.items() if url.endswith(end)), None)
            if api and each["request"]["method"] == "POST":
                body = json.dumps(said["parsed_body"]) if "parsed_body" in said else said["body"]["string"]
                body = body.encode() if isinstance(body, str) else body
                body = gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body
                headers = {name.lower(): values[0] for name, values in said["headers"].items()}
                kind = headers.get("content-type", "application/json")
                yield f"{path.relative_to(folder)}#{number}", api, said["status"]["code"], kind, body


def read_chat(client, streams):
    answer = client.chat.completions.create(model="m", messages=PROMPT, stream=streams)
    if streams:
        state, usage = ChatCompletionStreamState(), None
        for chunk in answer:
            usage = chunk.usage or usage
            if chunk.choices:
                state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
        answer.usage = usage
    said = answer.choices[0].message
    text = said.content or said.refusal or ""
    if isinstance(text, list):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    calls = [(call.id, call.function.name, call.function.arguments) for call in said.tool_calls or ()]
    if (usage := answer.usage) is None:
        return text, calls, (0, 0, 0)
    cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
    return text, calls, (usage.prompt_tokens, usage.completion_tokens, cached or 0)


def read_responses(client, streams):
    answer = client.responses.create(model="m", input="?", stream=streams)
    if streams:
        answer = [event.response for event in answer if getattr(event, "response", None)][-1]
    if answer.status in ("failed", "cancelled", "queued", "in_progress"):
        return None
    calls = [
        (each.call_id, each.name, each.arguments) for each in answer.output if each.type == "function_call"
    ]
    parts = [part for each in answer.output if each.type == "message" for part in each.content]
    text, usage = answer.output_text + "".join(getattr(part, "refusal", "") for part in parts), answer.usage
    return text, calls, (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens)


def read_messages(client, streams):
    request = {"model": "m", "messages": PROMPT, "max_tokens": 1}
    if streams:
        with client.beta.messages.stream(**request) as events:
            answer = events.get_final_message()
    else:
        answer = client.beta.messages.create(**request)
    text = "".join(block.text for block in answer.content if block.type == "text")
    calls = [
        (each.id, each.name, json.dumps(each.input)) for each in answer.content if each.type == "tool_use"
    ]
    usage = answer.usage
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    return text, calls, (usage.input_tokens + read + written, usage.output_tokens, read)


def by_sdk(api, status, kind, body):
    """What the SDK reads, or None for a refusal."""
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(status, headers={"content-type": kind}, content=body)
    )
    options = {"base_url": "http://127.0.0.1:1", "api_key": "dummy", "max_retries": 0}
    maker = anthropic.Anthropic if api == "messages" else openai.OpenAI
    read = {"chat": read_chat, "responses": read_responses, "messages": read_messages}[api]
    try:
        return read(maker(http_client=httpx2.Client(transport=transport), **options), "event-stream" in kind)
    except (openai.APIError, anthropic.APIError):
        return None
    except Exception as error:
        return error


def by_taktio(server, pool, api, status, kind, body):
    options = {"base_url": server.url, "api_key": "dummy", "pool": pool}
    model = Anthropic("m", **options) if api == "messages" else OpenAI("m", api=api, **options)
    server.script[:] = [response(body, status, kind, connection="close")] * 3
    heard = []
    try:
        reply = Exec(Ask(model, "?", on_text=heard.append if "event-stream" in kind else None))
    except ModelError:
        return None
    assert "event-stream" not in kind or "".join(heard) == reply.text, "the pieces are not the text"
    calls = [(call.id, call.name, call.arguments) for call in reply.tool_calls]
    usage = reply.usage
    return reply.text, calls, (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens)


def verdict(ours, theirs, body):
    if isinstance(theirs, Exception):
        return "the SDK cannot read it" if ours else "neither can read it"
    if ours is None or theirs is None:
        return "both raise an error" if ours is theirs else None
    calls = [
        [(id, name, json.loads(arguments or "{}")) for id, name, arguments in each[1]]
        for each in (ours, theirs)
    ]
    if ours[0] != theirs[0] or [call[1:] for call in calls[0]] != [call[1:] for call in calls[1]]:
        return None
    if any(given and given != kept for (kept, *_), (given, *_) in zip(*calls, strict=True)):
        return None
    if ours[2] == theirs[2]:
        return "the same"
    if ours[2][::2] == theirs[2][::2] and f'"total_tokens":{sum(ours[2][:2])}'.encode() in body.replace(
        b" ", b""
    ):
        return "reasoning is counted in total_tokens alone"
    if not any(theirs[2]) and b'"x_groq"' in body:
        return "usage is in x_groq alone"
    return None


def main(folder=None):
    if folder is None:
        return __doc__
    warnings.simplefilter("ignore")  # pydantic's, about the fields that other servers fill differently.
    counts = Counter()
    with StandIn() as server:
        pool = http.Pool(trust_env=False)
        for name, *recorded in recordings(folder):
            ours, theirs = by_taktio(server, pool, *recorded), by_sdk(*recorded)
            counts[recorded[0], found := verdict(ours, theirs, recorded[-1]) or "UNEXPLAINED"] += 1
            if found not in ("the same", "both raise an error"):
                print(f"{found}: {name}\n  taktio: {ours!r:.300}\n  SDK:    {theirs!r:.300}")
    for (api, found), count in sorted(counts.items()):
        print(f"{count:5} {api}: {found}")
    return not counts or any(found == "UNEXPLAINED" for _, found in counts)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
