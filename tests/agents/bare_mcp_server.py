"""An older MCP server that starts at once and has bad manners. It writes its process id to the file named."""

import json
import os
import sys
import time

with open(sys.argv[1], "w") as file:
    print(os.getpid(), file=file)
print("Welcome! This line is not JSON.", flush=True)


def answer(method, params):
    if method == "initialize":
        about = {"name": "bare", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        names, more = (
            (["die", "hang"], {}) if params.get("cursor") else (["pid", "say.long"], {"nextCursor": "2"})
        )
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}
    if method != "tools/call":
        return None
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
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
