"""Run AI agents' and tools' I/O by completion.

Each name is loaded when it is first used, so a program pays only for the parts that it asks for.
"""

import sys as _sys
from importlib import import_module as _import_module

from taktio.core import host_finders as _host_finders

_MODULES = ["aio", "expr", "ops"]
# Attributes too, but `import *` leaves them unloaded.
_LAYERS = ["agents", "durable", "effects", "http", "loops", "observe", "temporal", "testing", "workflows"]
_NAMES = {
    "backends.choice": ["open_backend"],
    "core.backend": ["Backend", "BackendError", "Completion", "Outcome"],
    "core.dispatch": ["Backoff", "Dispatcher", "More"],
    "core.either": ["Left", "Right"],
    "core.expr": ["Expr"],
    "core.groups": ["TaskGroup", "gather", "race", "shield"],
    "core.handlers": ["handle"],
    "core.op": ["Op"],
    "core.scheduler": ["Handle"],
    "core.stepping": ["Done", "Suspension", "advance", "step", "step_error"],
    "core.subscription": ["subscribe"],
    "core.sync": ["Channel", "ChannelClosed", "Event", "Lock", "Semaphore"],
    "core.timers": ["timeout"],
    "core.token": ["Token"],
    "hosts.blocking": ["Exec", "ExecError", "ExecErrorExpr", "ExecExpr"],
    "hosts.info": ["BackendInfo", "backend_info"],
    "hosts.manual": ["Loop"],
    "hosts.portal": ["Portal"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_HOMES, *_MODULES])

try:  # noqa: SIM105  # `contextlib` is slow to load.
    _sys.meta_path.insert(0, _import_module("taktio._compiled"))
except ModuleNotFoundError:  # Nothing was compiled, and the modules run as plain Python.
    pass

# An asyncio or trio task may await an operation before anything has loaded a host.
_host_finders.append(lambda: _import_module("taktio.hosts.on_asyncio").find_host())


def __getattr__(name: str) -> object:
    if name in _MODULES or name in _LAYERS:
        return _import_module(f"taktio.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'taktio' has no attribute {name!r}")
    value = globals()[name] = getattr(_import_module(f"taktio.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
