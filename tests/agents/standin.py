"""A scripted stand-in for a model's server, on loopback, and the bytes that such servers send."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class StandIn(ThreadingHTTPServer):
    """Each POST gets the next of `script`: a raw response, or a function from the request to one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = []
        self.requests = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = SimpleNamespace(path=self.path, headers=self.headers, body=body, peer=self.client_address)
        self.server.requests.append(request)
        raw = self.server.script.pop(0)
        raw = raw(request) if callable(raw) else raw
        self.wfile.write(raw)
        self.close_connection = not raw or b"connection: close" in raw.lower()

    def log_message(self, *_):
        pass


def response(body, status=200, kind="application/json", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers |= {"content-type": kind, "content-length": len(body)}
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body


def stream(*events):
    text = ""
    for event in events:
        text += f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        text += f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
    return response(text.encode(), kind="text/event-stream")


def completion(content=None, calls=(), **more):
    """OpenAI's. `calls` are (id, name, arguments)."""
    tool_calls = [{"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in calls]
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls or None}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    return response({"model": "m-1", "choices": [choice], "usage": usage, **more})


def message_stream(*blocks, stop="end_turn"):
    """Anthropic's. Each block is its start, and then its deltas."""
    usage = {"input_tokens": 100, "output_tokens": 1}
    start = {"id": f"m{id(blocks)}", "type": "message", "role": "assistant", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": start | {"model": "claude-sonnet-4-5"}}]
    for index, (first, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": first})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 7}})
    return stream(*events, {"type": "message_stop"})


def text_block(*pieces):
    return [{"type": "text", "text": ""}, *[{"type": "text_delta", "text": piece} for piece in pieces]]


def tool_block(name, arguments, id="toolu_1"):
    text = json.dumps(arguments)
    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in (text[:3], text[3:])]
    return [{"type": "tool_use", "id": id, "name": name, "input": {}}, *deltas]
