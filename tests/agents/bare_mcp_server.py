"""An older MCP server that starts at once and has bad manners. It writes its process id to the file named.

With `strict` after that, it exits on a method that it does not know. With `toolless`, it has no tools.
"""

import json
import os
import sys
import time

with open(sys.argv[1], "w") as file:
    print(os.getpid(), file=file)
print("Welcome! This line is not JSON.", flush=True)
TOOLLESS = "toolless" in sys.argv


def answer(method, params):
    if method == "initialize":
        about = {"name": "bare", "version": "1"}
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": {} if TOOLLESS else {"tools": {}},
            "serverInfo": about,
        }
    if method == "tools/list" and not TOOLLESS:
        names, more = (
            (["die", "hang"], {"nextCursor": ""})
            if params.get("cursor")
            else (["pid", "say.long"], {"nextCursor": "2"})
        )
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
        return {"tools": [t | {"annotations": {"readOnlyHint": t["name"] == "pid"}} for t in tools], **more}
    if method != "tools/call":
        return sys.exit(f"what is {method}?") if "strict" in sys.argv else None
    if params["name"] == "pid" and params.get("arguments"):
        return params["arguments"]["answer"]
    if params["name"] == "die":
        sys.exit("I give up")
    if params["name"] == "hang":
        time.sleep(600)
    return {
        "content": [{"type": "text", "text": str(os.getpid()) if params["name"] == "pid" else "x" * 90_000}]
    }


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = answer(request["method"], request.get("params") or {})
        outcome = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
        line = json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode()
        os.write(1, line.replace(b"BAD_BYTE", b"\xe9").replace(b"HALF", b"\\ud83d") + b"\n")
