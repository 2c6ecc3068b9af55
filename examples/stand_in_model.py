"""A STAND-IN for a model, so that the examples need no account: fixed rules behind OpenAI's chat API.

`python examples/stand_in_model.py [PORT]` serves it on loopback, and prints a line for each call.
"""

import json
import re
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HELLO = "Hello from the stand-in model."
GREETING = {
    "id": "reply_1",
    "type": "message",
    "role": "assistant",
    "content": [{"type": "text", "text": HELLO}],
    "stop_reason": "end_turn",
    "usage": {"input_tokens": 1, "output_tokens": 5},
}


def decide(request):
    """Give the reply's text, or the (tool, arguments) pairs to call.

    It calls each tool in turn, with the prompt's last word for every argument, and then repeats the results.
    """
    tools = {tool["function"]["name"]: tool["function"] for tool in request.get("tools") or []}
    results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
    if "read" in tools and "price" in tools:
        return add_up_order(results)
    if len(results) < len(tools):
        tool = list(tools.values())[len(results)]
        prompt = next(message["content"] for message in request["messages"] if message["role"] == "user")
        word = re.findall(r"[\w-]+", prompt)[-1]
        return [(tool["name"], dict.fromkeys(tool["parameters"].get("required", []), word))]
    return " ".join(results) or HELLO


def add_up_order(results):
    """For examples/agent.py: read the order, ask for every price at once, then add up."""
    if not results:
        return [("read", {"path": "order.txt"})]
    order = re.findall(r"(\d+) x (\w+)", results[0])
    if len(results) == 1:
        return [("price", {"item": item}) for _, item in order]
    total = sum(int(count) * float(price) for (count, _), price in zip(order, results[1:], strict=True))
    return f"The order comes to ${total:.2f}."


def deltas(decision, turn):
    if isinstance(decision, str):
        return [{"content": word} for word in re.findall(r"\S+\s*", decision)]
    return [{"tool_calls": [call]} for call in tool_calls(decision, turn)]


def tool_calls(decision, turn):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in decision]
    return [
        {"index": index, "id": f"call_{turn}_{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(body)
        if self.path.endswith("/messages"):  # Anthropic's API, in which it only says hello.
            return self.send("application/json", [json.dumps(GREETING | {"model": request["model"]})])
        if not self.path.endswith("/chat/completions"):
            error = {"message": f"the stand-in model serves chat completions, not {self.path}"}
            return self.send("application/json", [json.dumps({"error": error})], status=404)
        decision, turn = decide(request), len(request["messages"])
        self.server.on_reply(decision)
        pieces = deltas(decision, turn)
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": len(pieces)}
        usage["total_tokens"] = sum(usage.values())
        reply = {"id": f"reply_{turn}", "created": 1, "model": request["model"]}
        ending = {"index": 0, "finish_reason": "stop" if isinstance(decision, str) else "tool_calls"}
        if request.get("stream"):
            reply["object"] = "chat.completion.chunk"
            chunks = [reply | {"choices": [{"index": 0, "delta": piece}]} for piece in pieces]
            chunks.append(reply | {"choices": [ending | {"delta": {}}], "usage": usage})
            self.send(
                "text/event-stream", (f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
            )
        else:
            said = (
                {"content": decision}
                if isinstance(decision, str)
                else {"tool_calls": tool_calls(decision, turn)}
            )
            choice = ending | {"message": {"role": "assistant", "content": None} | said}
            reply |= {"object": "chat.completion", "choices": [choice], "usage": usage}
            self.send("application/json", [json.dumps(reply)])

    def send(self, content_type, pieces, status=200):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(port=0, on_reply=lambda decision: None):
    """Gives the base URL, on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.on_reply = on_reply
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8765
    with serving(port, lambda decision: print("replied:", decision, flush=True)) as url:
        print("The stand-in model is at", url, flush=True)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
