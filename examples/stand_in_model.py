"""A STAND-IN for a model, so that the demo needs no account: a few fixed rules behind OpenAI's chat API."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def decide(messages):
    """Read the order, ask for every price at once, then add up. Gives text, or (tool, arguments) pairs."""
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        return [("read", {"path": "order.txt"})]
    order = re.findall(r"(\d+) x (\w+)", results[0])
    if len(results) == 1:
        return [("price", {"item": item}) for _, item in order]
    total = sum(int(count) * float(price) for (count, _), price in zip(order, results[1:], strict=True))
    return f"The order comes to ${total:.2f}."


def deltas(decision):
    if isinstance(decision, str):
        return [{"content": word} for word in re.findall(r"\S+\s*", decision)]
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in decision]
    return [{"tool_calls": [{"index": i, "id": f"call_{i}", "function": f}]} for i, f in enumerate(functions)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        pieces = deltas(decide(json.loads(request)["messages"]))
        usage = {"prompt_tokens": len(request) // 4, "completion_tokens": len(pieces)}
        chunks = [{"choices": [{"delta": piece}]} for piece in pieces]
        chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for data in [*map(json.dumps, chunks), "[DONE]"]:
            self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Gives the base URL, on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
