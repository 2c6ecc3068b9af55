"""What may be said of an operation: its name, its kind and a few figures, but never what it carries.

An operation speaks for itself through two optional methods, `describe()` and `describe_result(result)`.
Of any other, only the class's name is known to be safe: its repr could hold a key.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from taktio import Op, ops

Attributes = dict[str, Any]

COST = "taktio.cost"
TOKENS = "taktio.tokens"
ERROR = "error.type"
TEXT_CHARACTERS_MAX = 200


def _command(op: ops.Run | ops.Spawn) -> Attributes:
    program = os.path.basename(op.argv[0])  # Arguments are where people put passwords.
    return {"name": f"{type(op).__name__} {program}", "kind": "process", "process.executable.name": program}


def _call(op: ops.Call[Any]) -> Attributes:
    function = getattr(op.function, "func", op.function)  # See through a partial.
    return {"name": f"Call {getattr(function, '__name__', type(function).__name__)}", "kind": "step"}


def _file(op: Any) -> Attributes:
    return {"file.path": os.fsdecode(op.path)}


_BUILT_IN: dict[type, Callable[[Any], Attributes]] = {
    ops.Sleep: lambda op: {"kind": "wait", "taktio.seconds": round(op.seconds, 6)},
    ops.Run: _command,
    ops.Spawn: _command,
    ops.Call: _call,
    ops.Resolve: lambda op: {"server.address": op.host},
    **dict.fromkeys([ops.ReadFile, ops.WriteFile, ops.Open, ops.Stat], _file),
    **dict.fromkeys([ops.Read, ops.Write, ops.Fsync], lambda op: {"taktio.fd": op.fd}),
    **dict.fromkeys(
        [ops.Recv, ops.Send, ops.Accept, ops.Connect], lambda op: {"taktio.fd": op.sock.fileno()}
    ),
}


def describe(op: Op[Any]) -> Attributes:
    """The `name`, `kind` and other attributes of `op`, as logs and spans give them; never its payload."""
    kind = type(op)
    about = {"name": kind.__name__, "kind": "io" if kind.__module__.startswith("taktio.") else "step"}
    describer = getattr(kind, "describe", None) or _BUILT_IN.get(kind)
    return about if describer is None else about | _described(describer, op)


def describe_result(op: Op[Any], result: Any) -> Attributes:
    if (describer := getattr(type(op), "describe_result", None)) is not None:
        return _described(describer, op, result)
    if isinstance(result, bytes):
        return {"taktio.bytes": len(result)}
    if isinstance(result, ops.RunResult):
        return {"process.exit.code": result.returncode}
    return {}


def describe_error(error: BaseException) -> Attributes:
    """Its class, and what a failed model call spent. The message may quote a payload."""
    about: Attributes = {ERROR: type(error).__name__}
    for name, attribute in [(TOKENS, "tokens"), (COST, "cost")]:
        if isinstance(amount := getattr(error, attribute, None), int | float) and amount:
            about[name] = amount
    return about


def is_cancellation(error: BaseException | None) -> bool:
    """asyncio's, trio's, Ctrl-C, or the closing of a coroutine: whatever is not a failure."""
    return error is not None and not isinstance(error, Exception)


def plain_attributes(attributes: Mapping[str, Any]) -> Attributes:
    return {name: _plain(value) for name, value in attributes.items() if value is not None and value != ""}


def _described(describer: Callable[..., Mapping[str, Any]], op: Op[Any], *result: Any) -> Attributes:
    try:
        return plain_attributes(describer(op, *result))
    except Exception:  # Watching a program must not change what it does.
        logging.getLogger("taktio").exception("%s could not describe itself", type(op).__name__)
        return {}


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value[:TEXT_CHARACTERS_MAX].encode(errors="replace").decode()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float) else f"<{type(value).__name__}>"
