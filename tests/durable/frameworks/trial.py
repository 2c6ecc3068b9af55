"""One errand that every framework's agent runs, the places where it can be killed, and what must then hold.

A framework's module has `ticket(setting)`, its durable program, and `mcp_result(text)`, what its step for an
MCP tool gives.
"""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from taktio import http
from taktio.durable import Approval, Parked, as_step
from tests.durable.cases import effects, note
from tests.durable.stand_in import TOKENS, model_server

# Three tools at once; then a sub-agent beside an MCP tool; then a tool that asks a person, beside another.
SCRIPT = "lookup:a refund:b email:c; delegate:refund:d ship:e; wipe:f email:g"
ANSWER = "done(done(refund d),email c,email g,lookup a,refund b,ship e,wipe f)"
# Once something of one stage has begun, all of the earlier stages had finished.
STAGES = [
    ["a/0"],
    ["lookup a", "refund b", "email c"],
    ["a/1"],
    ["d/0", "refund d", "d/1", "ship e"],
    ["a/2"],
    ["email g", "wipe f"],
    ["a/3"],
    ["answered"],
]
MODEL_CALLS = [name for stage in STAGES for name in stage if "/" in name]
REPEATABLE = {*MODEL_CALLS, "lookup a", "answered"}


@dataclass
class Setting:
    folder: str
    model_url: str
    mcp_url: str
    is_streamed: bool
    fatal: int  # The place at which to die, counted from 1 over all the run's processes.


SETTING = ContextVar("setting")


def place():
    setting = SETTING.get()
    with open(Path(setting.folder, "places"), "ab", buffering=0) as places:
        places.write(b".")
        if places.tell() == setting.fatal:
            note(setting.folder, "killed")
            os.kill(os.getpid(), signal.SIGKILL)


def act(text):
    place()
    note(SETTING.get().folder, text)
    place()
    return text


def client():
    async def hook(_):
        place()

    return http.Httpx2Client(event_hooks={"request": [hook], "response": [hook]})


@as_step(idempotent=True)
async def lookup(order: str) -> str:
    """Find an order."""
    return act(f"lookup {order}")


@as_step
async def refund(order: str) -> str:
    """Refund an order."""
    return act(f"refund {order}")


@as_step
def email(order: str) -> str:
    """Write to an order's customer."""
    return act(f"email {order}")


@as_step
async def erase(order: str) -> str:
    return act(f"wipe {order}")


async def wipe(order: str) -> str:
    """Forget an order, if a person agrees."""
    return await erase(order) if await Approval(f"Wipe {order}?") else "refused"


@contextmanager
def servers(folder):
    """Gives the model's URL and the MCP server's. Both note their work in `folder`, and outlive a kill."""
    command = [sys.executable, str(Path(__file__).with_name("shipping.py")), folder]
    with model_server() as model, subprocess.Popen(command, stdout=subprocess.PIPE, env={}) as mcp:
        model.before = lambda name: note(folder, name) and None
        try:
            yield model.url, f"http://127.0.0.1:{int(mcp.stdout.readline())}/mcp"
        finally:
            mcp.kill()


def attend(store, run_id, framework, folder, waiting):
    """Do as an operator would: approve, and look up what became of each effect that was cut short."""
    for wait in waiting:
        if wait.kind == "approval":
            assert wait.text == "Wipe f?"
            note(folder, "approved")
            store.approve(run_id, wait.id)
            continue
        seen = effects(folder)
        stage = STAGES[max(n for n, names in enumerate(STAGES) if names[0] in seen and n % 2 == 0) + 1]
        tool = wait.text.partition("(")[0].replace("erase", "wipe")
        (effect,) = [name for name in stage if name.startswith(tool)] or ["ship e"]
        value = framework.mcp_result(effect) if effect == "ship e" else effect
        store.resolve(run_id, wait.id, **{"value": value} if effect in seen else {"retry": True})


def try_out(store, run_id, framework, setting, drive):
    """Take a run to its end with `drive()`, which gives None if it was killed. Gives whether it was."""
    folder = setting.folder
    for name in ("effects", "places"):
        Path(folder, name).unlink(missing_ok=True)
    answer = None
    for _ in range(8):
        try:
            if answer := drive():
                break
        except Parked as parked:
            attend(store, run_id, framework, folder, parked.waiting)
    seen = effects(folder)
    assert answer == ANSWER, seen
    before = []
    if "killed" in seen:  # The server may note a request only after its sender has died.
        at = seen.index("killed")
        before = seen[: at + 2 if seen[at + 1] in MODEL_CALLS else at]
    reached = max([n for n, names in enumerate(STAGES) if set(names) & set(before)], default=None)
    counts = Counter(seen)
    for number, names in enumerate(STAGES):
        for name in names:
            was_in_flight = number == reached and name in REPEATABLE and name in before
            assert 1 <= counts[name] <= 1 + was_in_flight, (name, seen)
    assert counts["approved"] == 1 and seen.index("approved") < seen.index("wipe f"), seen
    assert store.status(run_id).tokens == TOKENS * len(MODEL_CALLS), seen
    return "killed" in seen
