"""Telling apart steps that have the same name and arguments, and so could be given each other's results.

Parallel agents call one tool alike, each for the customer in its own context. That context is no argument,
since it may hold clocks and random ids. So it only says which of several equal records is meant.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any
from uuid import UUID
from weakref import ref

from taktio.durable.describe import attributes, digest

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, tuple, dict})
_USERS_OWN = "deps", "context", "configurable"  # Where frameworks keep what the program gave them.
_MADE_UP_ID = "pyd_ai_"  # For a server that gives none, and anew on each start.
_FIELDS_MAX = 32


class Callers:
    """For one start of a step. An object counts as it first was, as steps that change it are not replayed."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[ref[Any], Any]] = {}

    def of(self, step: Any) -> tuple[bytes, bytes]:
        """Digests of the step's object, closure and context, and of the model's id for the call."""
        try:
            return self._digests(step)
        except Exception:  # A proxy may raise anything when it is looked into.
            return b"", b""

    def _digests(self, step: Any) -> tuple[bytes, bytes]:
        function, given = step.function, list(step.args)
        while isinstance(function, partial):
            given += [*function.args, *function.keywords.values()]
            function = function.func
        objects = [value for value in given if type(value) not in _PLAIN]
        ids = [getattr(value, "__dict__", {}).get("tool_call_id") for value in objects]
        id = next((each for each in ids if isinstance(each, str) and not each.startswith(_MADE_UP_ID)), None)
        objects += [value for value in given if type(value) is dict and "configurable" in value]
        objects += [value for value in step.injected if type(value) in _PLAIN]
        objects.append(getattr(function, "__self__", function))
        for cell in getattr(function, "__closure__", None) or ():
            with suppress(ValueError):  # It is empty.
                objects.append(cell.cell_contents)
        traits = list(filter(None, map(self._first_traits, objects)))
        return digest(traits or None, depth=0), digest(id)

    def _first_traits(self, value: Any) -> Any:
        if (seen := self._seen.get(id(value))) is not None and seen[0]() is value:
            return seen[1]
        if traits := _traits(value, 2):
            traits = type(value).__name__, traits
        with suppress(TypeError):
            self._seen[id(value)] = ref(value), traits
        return traits


def _traits(value: Any, depth: int) -> Any:
    """The names and numbers that it holds."""
    if type(value) in (str, int, UUID):
        return value
    if not depth or isinstance(value, type):
        return None
    fields = value if type(value) is dict else attributes(value)
    names = [name for name in _USERS_OWN if name in fields] or list(islice(fields, _FIELDS_MAX))
    names = [name for name in names if type(name) is str and not name.startswith("checkpoint")]
    held = {name: found for name in names if (found := _traits(fields.get(name), depth - 1))}
    # Private fields are the likelier to be caches and counters, so they count only where there are no others.
    return {name: found for name, found in held.items() if not name.startswith("_")} or held
