"""A chat completions server whose replies follow from the transcript, and which notes each one that it gives.

The last user message is a script. Its words of the form `tool:argument` are calls, and `;` ends a turn.
"""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

KEY = "sk-dummy-0123456789abcdef"
USAGE = {"prompt_tokens": 60, "completion_tokens": 40, "total_tokens": 100}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def reply_to(body):
    """A name for the call, and the assistant's message."""
    messages = body["messages"]
    script = next(text_of(message) for message in reversed(messages) if message["role"] == "user")
    turn = sum(message["role"] == "assistant" for message in messages)
    turns = [calls for part in script.split(";") if (calls := re.findall(r"([a-z_]+):(\w+)", part))]
    name = f"{turns[0][0][1] if turns else script.split()[-1]}/{turn}"
    if turn >= len(turns):
        results = sorted(text_of(message) for message in messages if message["role"] == "tool")
        return name, {"role": "assistant", "content": f"done({','.join(results) or script.split()[-1]})"}
    offered = {tool["function"]["name"]: tool["function"]["parameters"] for tool in body["tools"]}
    calls = []
    for index, (tool, argument) in enumerate(turns[turn]):
        arguments = json.dumps({next(iter(offered[tool]["properties"])): argument})
        function = {"name": tool, "arguments": arguments}
        calls.append({"index": index, "id": f"call_{uuid4().hex}", "type": "function", "function": function})
    return name, {"role": "assistant", "content": None, "tool_calls": calls}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        name, message = reply_to(body)
        if (status := self.server.before(name) or 200) == 200:
            self.server.calls.append(name)
        head = {"id": uuid4().hex, "created": 1, "model": body["model"], "usage": USAGE}
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        if status != 200:
            kind, text = "application/json", json.dumps({"error": {"message": f"no, {KEY}"}})
        elif body.get("stream"):
            chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
            kind, text = "text/event-stream", f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
        else:
            whole = head | {"object": "chat.completion", "choices": [choice | {"message": message}]}
            kind, text = "application/json", json.dumps(whole)
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        pass  # Its clients are killed.


@contextmanager
def model_server():
    """Has `url`, the `calls` that it has answered, and `before(name)`, which may give another status."""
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
