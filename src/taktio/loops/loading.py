"""From a file, or from keyword arguments, to a checked `Loop`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from taktio._project import Node, WorkflowError, choose_from, did_you_mean, quote, read_document, read_yaml
from taktio.agents import Provider
from taktio.agents.schema import check_schema
from taktio.loops.consistency import faults
from taktio.loops.contract import complaint, read_contract
from taktio.loops.definition import Gate, Loop
from taktio.loops.errors import LoopError
from taktio.loops.scalars import File, Seconds, read_scalar

VERSION = 1
DAILY_COST = 100.0  # Nobody watches a loop, so it has a cap even if nobody wrote one.

_TYPED = ("schema", "options")  # Elsewhere the field, not the spelling, says what is a number.
_LISTS = ("triggers", "context", "skills", "gates")
_TAKE_FUNCTIONS = ("intake", "classify", "action", "publish", "gates", "escalation", "until", "when")
_NAMED = ("agents", "routes")
_WORDS = {"triggers": ("manual", "queue"), "routes": ("skip", "escalate")}
_KEYS = {"context": "file", "intake": "file", "agents": "provider", "classify": "field"}


def load(path: str | os.PathLike[str]) -> Loop:
    """Read a loop file, and import the Python that it names. Raises `LoopError` with the line and field."""
    file = Path(os.path.abspath(path))
    try:
        root = read_document(file)
        fields = {name: _plain(node, name) for name, node in root.mapping().items()}
    except WorkflowError as error:
        raise LoopError(str(error)) from None
    if "verification" in fields:
        raise LoopError(
            f"{path} is a contract, which is prose; `taktio loop init {path}` makes a loop for it"
        )
    stem = file.name.partition(".")[0]
    fields.setdefault("name", re.sub(r"[^A-Za-z0-9_-]+", "-", file.parent.name if stem == "loop" else stem))
    try:
        return replace(_build(fields, str(file.parent)), file=str(file))
    except _Fault as fault:
        raise LoopError(f"{path}:{_line(root, fault.args[0])}: {fault}") from None


def define(name: str, /, **fields: Any) -> Loop:
    """A loop with the fields of a loop file. A function may stand wherever `{"python": ...}` could."""
    try:
        return _build({"name": name, **fields}, os.getcwd())
    except _Fault as fault:
        raise LoopError(str(fault)) from None


def as_loop(loop: Loop | str | os.PathLike[str]) -> Loop:
    return loop if isinstance(loop, Loop) else load(loop)


class _Fault(Exception):
    def __str__(self) -> str:
        return "{}: {}".format(*self.args)


def _plain(node: Node, name: str) -> Any:
    if name in _TYPED:
        return node.data()
    if isinstance(node.value, dict):
        return {key: _plain(child, key) for key, child in node.mapping().items()}
    return [_plain(child, "") for child in node] if isinstance(node.value, list) else node.value


def _build(written: dict[str, Any], folder: str) -> Loop:
    if str(written.get("version", VERSION)) != str(VERSION):
        raise _Fault("version", f"this release reads version {VERSION} only; upgrade taktio")
    for name in written.keys() & {"file", "folder"}:
        raise _Fault(name, "this field belongs under `intake`")
    fields = _spelled_out(written, "")
    try:
        if contract := fields.pop("contract", None):
            contract = read_contract(read_scalar(folder, File, contract))
            fields.setdefault("objective", contract.objective)
    except ValueError as error:
        raise _Fault("contract", str(error)) from None
    try:
        loop = msgspec.convert(fields, Loop, strict=False, dec_hook=partial(read_scalar, folder))
    except msgspec.ValidationError as error:
        path, cause = complaint(error)
        raise _Fault(path, _with_advice(path, cause)) from None
    loop = _with_schemas(replace(loop, contract=contract, folder=folder))
    for path, cause in faults(loop):
        raise _Fault(path, cause)
    return _with_caps(loop, fields.get("budget", {}).get("item", {}))


def _spelled_out(value: Any, name: str) -> Any:
    """The long form of each shorthand."""
    if name in _LISTS:
        return [_one(each, name) for each in (value if isinstance(value, (list, tuple)) else [value])]
    if name in _NAMED and isinstance(value, Mapping):
        return {key: _one(each, name) for key, each in value.items()}
    return value if name in _TYPED else _one(value, name)


def _one(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _spelled_out(each, key) for key, each in value.items() if each is not None}
    if callable(value) and name in _TAKE_FUNCTIONS:
        return {"python": value}
    if isinstance(value, str) and (words := _WORDS.get(name)):
        if value not in words:
            cause = f"expected a mapping, or the word {' or '.join(words)}; found {quote(value)}"
            raise _Fault(name, f"{cause}. {did_you_mean(value, words)}".rstrip())
        return {value: True}
    return {_KEYS[name]: value} if name in _KEYS and isinstance(value, (str, Path, Provider)) else value


def _with_advice(path: str, cause: str) -> str:
    """Adds the choices to a complaint about a field's name or an enumeration's value."""
    *parents, last = re.findall(r"[^.\[\]]+", re.sub(r"\[[^\]]*\]", "", path)) or [""]
    wrong_value = re.fullmatch("Invalid enum value '(.*)'", cause)
    if not wrong_value and cause != "there is no such field":
        return cause
    kind: Any = msgspec.inspect.type_info(Loop)
    for name in [*parents, last] if wrong_value else parents:
        kind = next((field.type for field in kind.fields if field.name == name), kind)
        while inner := next(_inside(kind), None):
            kind = inner
    if wrong_value:
        return f"{cause}. {choose_from(wrong_value[1], kind.values)}"
    hidden = () if parents else ("file", "folder")
    return f"{cause}. {choose_from(last, [field.name for field in kind.fields if field.name not in hidden])}"


def _inside(kind: Any) -> Iterator[Any]:
    yield from getattr(kind, "types", ())
    yield from (getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name))


def _line(root: Node, path: str) -> int:
    node = root
    for part in re.findall(r"[^.\[\]]+", path):
        child = node.value[int(part)] if isinstance(node.value, list) and part.isdigit() else node[part]
        node = child or node
    return node.place.line


def _with_schemas(loop: Loop) -> Loop:
    def read(gates: tuple[Gate, ...], path: str) -> Iterator[Gate]:
        for index, gate in enumerate(gates):
            try:
                if isinstance(gate.schema, (str, Path)):
                    gate = replace(gate, schema=read_yaml(Path(loop.folder, gate.schema)))
                if gate.schema is not None:
                    check_schema(gate.schema)
            except (ValueError, TypeError) as error:
                raise _Fault(f"{path}[{index}].schema", str(error)) from None
            yield gate

    routes = {
        label: replace(route, gates=route.gates and tuple(read(route.gates, f"routes.{label}.gates")))
        for label, route in loop.routes.items()
    }
    return replace(loop, gates=tuple(read(loop.gates, "gates")), routes=routes)


def _with_caps(loop: Loop, written: Mapping[str, Any]) -> Loop:
    """A contract's caps replace the defaults. The loop may tighten them, and cannot loosen them."""
    budget = loop.budget
    item, run = budget.item, budget.run
    if loop.contract is not None:
        attempts = loop.contract.budget.max_retries + 1
        time = Seconds(min(loop.contract.budget.max_runtime_minutes * 60, 1e10))
        item = replace(
            item,
            attempts=min(item.attempts, attempts) if "attempts" in written else attempts,
            time=min(item.time, time) if "time" in written else time,
        )
        run = replace(run, time=min(run.time or time, time))
    day = replace(budget.day, cost=budget.day.cost or DAILY_COST)
    return replace(loop, budget=replace(budget, item=item, run=run, day=day))
