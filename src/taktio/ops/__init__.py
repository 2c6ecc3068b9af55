"""The built-in operations. Await one in a program, or in any asyncio or trio task.

The layers above may also use `lowlevel`.
"""

from contextlib import suppress
from importlib import import_module
from itertools import count
from typing import TYPE_CHECKING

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

# Each is loaded when a name of it is first used, so that a short program pays for no more.
_MODULES = (".primitives", "..core.timers", ".files", ".call", ".network", ".process", ".run")
# But a `__getattr__` slows every lookup in its module, by 7% of a `Nop`. After so many it loads all and goes.
_LAZY_LOOKUPS_MAX = 100
_lookups = count()


def _find(name: str) -> object:
    modules = (vars(import_module(module, __name__)) for module in _MODULES)
    return next(module[name] for module in modules if name in module)


if TYPE_CHECKING:
    from taktio.core.timers import Now, Sleep, ticks
    from taktio.ops.call import Call
    from taktio.ops.files import ReadFile, Stat, WriteFile
    from taktio.ops.network import Connect, Resolve
    from taktio.ops.primitives import Accept, Close, Fsync, Nop, Open, Read, Ready, Recv, Send, Write
    from taktio.ops.process import Process, Spawn
    from taktio.ops.run import Run, RunResult, RunTimeout
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'taktio.ops' has no attribute {name!r}")
        if next(_lookups) >= _LAZY_LOOKUPS_MAX:
            with suppress(ImportError, OSError):  # No descriptor is free just now.
                for each in __all__:
                    globals().setdefault(each, _find(each))
                globals().pop("__getattr__", None)
        return _find(name)

    def __dir__():
        return sorted({*globals(), *__all__})
