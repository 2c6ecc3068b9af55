"""The built-in operations. Await one in a program, or in any asyncio or trio task."""

from taktio.core.timers import Now, Sleep, ticks
from taktio.ops.call import Call
from taktio.ops.files import ReadFile, Stat, WriteFile
from taktio.ops.network import Connect, Resolve
from taktio.ops.primitives import Accept, Close, Fsync, Nop, Open, Read, Ready, Recv, Send, Write
from taktio.ops.process import Process, Spawn
from taktio.ops.run import Run, RunResult, RunTimeout

__all__ = [
    "Accept",
    "Call",
    "Close",
    "Connect",
    "Fsync",
    "Nop",
    "Now",
    "Open",
    "Process",
    "Read",
    "ReadFile",
    "Ready",
    "Recv",
    "Resolve",
    "Run",
    "RunResult",
    "RunTimeout",
    "Send",
    "Sleep",
    "Spawn",
    "Stat",
    "Write",
    "WriteFile",
    "ticks",
]
