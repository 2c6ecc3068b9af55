"""A model server whose replies follow from the transcript, and which notes each one that it gives.

The last user message is a script. Its words of the form `tool:argument` are calls, and `;` ends a turn.
It speaks chat completions and Responses with tools, and Messages, Gemini and embeddings without.
"""

import gzip
import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

KEY = "sk-dummy-0123456789abcdef"
TOKENS = 100  # Of each reply.


def text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def decide(script, turn, results=(), tools=()):
    """A name for the model call, and its text or its calls."""
    turns = [calls for part in script.split(";") if (calls := re.findall(r"\b([a-z_]+):([\w:]+)", part))]
    name = f"{turns[0][0][1] if turns else script.split()[-1]}/{turn}"
    if turn >= len(turns):
        return name, f"done({','.join(sorted(map(text_of, results))) or script.split()[-1]})", []
    parameter = {tool["name"]: next(iter(tool["parameters"]["properties"])) for tool in tools}
    calls = [{"name": tool, "arguments": json.dumps({parameter[tool]: word})} for tool, word in turns[turn]]
    return name, None, calls


def script_in(messages):
    return next(text_of(each["content"]) for each in reversed(messages) if each.get("role") == "user")


def events(*items):
    return [f"event: {item['type']}\ndata: {json.dumps(item)}\n\n" for item in items]


def chat(body):
    """Each dialect gives the call's name, the whole reply, and the same as a stream."""
    messages = body["messages"]
    name, text, calls = decide(
        script_in(messages),
        sum(each["role"] == "assistant" for each in messages),
        [each["content"] for each in messages if each["role"] == "tool"],
        [tool["function"] for tool in body.get("tools", ())],
    )
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": f"call_{uuid4().hex}", "type": "function", "function": call}
            for index, call in enumerate(calls)
        ]
    head = {"id": uuid4().hex, "created": 1, "model": body["model"], "object": "chat.completion"}
    usage = {"usage": {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": TOKENS}}
    ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    chunk = head | {"object": "chat.completion.chunk"}
    chunks = [
        chunk | {"choices": [{"index": 0, "delta": message}]},
        chunk | usage | {"choices": [ending | {"delta": {}}]},
    ]
    stream = [f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]]
    return name, head | usage | {"choices": [ending | {"message": message}]}, stream


def responses(body):
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    name, text, calls = decide(
        script_in(items),
        len({item["call_id"].split("_")[1] for item in items if item.get("type") == "function_call"}),
        [item["output"] for item in items if item.get("type") == "function_call_output"],
        body.get("tools", ()),
    )
    id, content = uuid4().hex, [{"type": "output_text", "text": text, "annotations": []}]
    output = [
        call | {"type": "function_call", "id": f"fc_{id}_{index}", "call_id": f"call_{id}_{index}"}
        for index, call in enumerate(calls)
    ] or [{"type": "message", "id": f"msg_{id}", "role": "assistant", "content": content}]
    usage = {"input_tokens": 60, "output_tokens": 40, "total_tokens": TOKENS}
    head = {"id": f"resp_{id}", "object": "response", "created_at": 1, "model": body["model"], "output": []}
    whole = head | {"status": "completed", "output": output, "usage": usage}
    stream = events(
        {"type": "response.created", "response": head},
        *[{"type": "response.output_item.done", "output_index": n, "item": i} for n, i in enumerate(output)],
        {"type": "response.completed", "response": whole},
    )
    return name, whole, stream


def messages(body):
    name, text, _ = decide(script_in(body["messages"]), 0)
    head = {"id": uuid4().hex, "type": "message", "role": "assistant", "model": body["model"]}
    stream = events(
        {"type": "message_start", "message": head | {"content": [], "usage": {"input_tokens": 60}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 40}},
        {"type": "message_stop"},
    )
    usage = {"input_tokens": 60, "output_tokens": 40}
    return name, head | {"content": [{"type": "text", "text": text}], "usage": usage}, stream


def gemini(body):
    name, text, _ = decide(text_of(body["contents"][-1]["parts"]), 0)

    def piece(text, **ending):
        content = {"role": "model", "parts": [{"text": text}]}
        return {"responseId": uuid4().hex, "candidates": [{"content": content, **ending}]}

    usage = {"usageMetadata": {"promptTokenCount": 60, "candidatesTokenCount": 40, "totalTokenCount": TOKENS}}
    pieces = piece(text[:3]), piece(text[3:], finishReason="STOP") | usage
    stream = [f"data: {json.dumps(each)}\r\n\r\n" for each in pieces]
    return name, piece(text, finishReason="STOP") | usage, stream


def embeddings(body):
    data = [{"object": "embedding", "index": 0, "embedding": [uuid4().int % 1000 / 8]}]
    usage = {"prompt_tokens": TOKENS, "total_tokens": TOKENS}
    return decide(body["input"], 0)[0], {"object": "list", "data": data, "usage": usage}, None


DIALECTS = {
    "/completions": chat,
    "/responses": responses,
    "/messages": messages,
    "enerateContent": gemini,
    "/embeddings": embeddings,
    "": lambda body: ("other", {"secret": "not a model's"}, None),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = self.path.partition("?")[0]
        name, whole, stream = next(speak for end, speak in DIALECTS.items() if path.endswith(end))(body)
        kind, pieces = "application/json", [json.dumps(whole)]
        if (status := self.server.before(name) or 200) == 200:
            self.server.calls.append(name)
        if status == "drop":
            self.close_connection = True
            return
        if status not in (200, "break"):
            pieces = [json.dumps({"error": {"message": f"no, {KEY}"}})]
            if status == "error" and body.get("stream"):
                kind, pieces = "text/event-stream", [f"data: {pieces[0][:-9]}", f"{pieces[0][-9:]}\n\n"]
        elif body.get("stream") or ":stream" in path:
            kind, pieces = "text/event-stream", stream
        self.send_response(200 if isinstance(status, str) else status)
        pieces = [piece.encode() for piece in pieces]
        if self.server.compresses:
            pieces = [gzip.compress(b"".join(pieces))]
            self.send_header("content-encoding", "gzip")
        self.send_header("content-type", kind)
        self.send_header("content-length", str(sum(map(len, pieces))))
        self.send_header("set-cookie", f"session={KEY}")
        self.end_headers()
        self.close_connection = status == "break"
        for piece in pieces[:1] if status == "break" else pieces:
            self.wfile.write(piece)
            time.sleep(self.server.gap)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    compresses = False
    gap = 0  # Seconds between the pieces of a reply.

    def handle_error(self, *_):
        pass  # Its clients are killed.


@contextmanager
def model_server():
    """Has `url`, the `calls` that it has answered, and `before(name)`.

    That may give a status, or "drop" for no reply, "break" for half of one, or "error" for one under 200.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.url, server.calls = f"http://127.0.0.1:{server.server_port}/v1", []
        server.before = lambda name: None
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
