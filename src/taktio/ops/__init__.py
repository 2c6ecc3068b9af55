"""The built-in operations. Await one in a program, or in any asyncio or trio task.

The layers above may also use `lowlevel`.
"""

from typing import TYPE_CHECKING

from taktio.core.timers import Now, Sleep, ticks
from taktio.ops.files import ReadFile, Stat, WriteFile
from taktio.ops.primitives import Accept, Close, Fsync, Nop, Open, Read, Ready, Recv, Send, Write

if TYPE_CHECKING:
    from taktio.ops.call import Call
    from taktio.ops.network import Connect, Resolve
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

if not TYPE_CHECKING:

    def __getattr__(name):
        """The backends load this package. What they do not need waits until one of its names is used."""
        if name not in __all__:
            raise AttributeError(f"module 'taktio.ops' has no attribute {name!r}")
        from taktio.ops import call, network, process, run

        for module in (call, network, process, run):
            globals().update({each: getattr(module, each) for each in __all__ if hasattr(module, each)})
        globals().pop("__getattr__", None)  # Python looks up every name of a module that has one more slowly.
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
