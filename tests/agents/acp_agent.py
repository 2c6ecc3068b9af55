"""An agent on the official package's own server side. Its prompt's last line is JSON that says what to do."""

import asyncio
import json
import os
import sys
from pathlib import Path

import acp
from acp import schema

OPTIONS = [{"optionId": k, "name": k, "kind": k} for k in ("allow_always", "allow_once", "reject_once")]


class Scripted:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, protocol_version, **_):
        can = schema.AgentCapabilities(load_session=True)
        return schema.InitializeResponse(protocol_version=protocol_version, agent_capabilities=can)

    async def new_session(self, **_):
        return schema.NewSessionResponse(session_id="s")

    async def load_session(self, session_id, **_):
        if session_id != "s":
            raise acp.RequestError.resource_not_found(session_id)
        await self.say("history")
        return schema.LoadSessionResponse()

    async def say(self, text):
        chunk = schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))
        await self.client.session_update(session_id="s", update=chunk)

    async def prompt(self, prompt, **_):
        is_reminder = prompt[0].text.startswith("This is not permitted")
        orders = {} if is_reminder else json.loads(prompt[0].text.splitlines()[-1])
        if "error" in orders:
            raise acp.RequestError(*orders["error"])
        if "exit" in orders:
            os._exit(orders["exit"])
        said = {"prompt": prompt[0].text, "argv": sys.argv[1:], "answers": [], "written": []}
        said["keys"] = sorted(value for value in os.environ.values() if value.startswith("dummy-"))
        options = [schema.PermissionOption.model_validate(each) for each in OPTIONS]
        for kind, path in orders.get("ask", ()):
            call = {"toolCallId": "c", "kind": kind, "locations": [{"path": path}] if path else []}
            call = schema.ToolCallUpdate.model_validate(call)
            answer = await self.client.request_permission(session_id="s", tool_call=call, options=options)
            said["answers"].append(answer.outcome.option_id)
            if orders.get("give up"):
                return schema.PromptResponse(stop_reason="end_turn")
        for path in orders.get("write", ()):  # Without asking.
            said["written"] += [path] * (os.system(f"touch {path} 2> /dev/null") == 0 and Path(path).exists())
        await self.say(json.dumps(said))
        return schema.PromptResponse(stop_reason=orders.get("stop", "end_turn"))


asyncio.run(acp.run_agent(Scripted()))
