"""The public Loop Contract format. Every field is required, and all but three are prose."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from taktio._project import WorkflowError, read_text
from taktio.loops.errors import LoopError

Text = Annotated[str, Meta(min_length=1)]
Texts = tuple[Text, ...]
SomeTexts = Annotated[Texts, Meta(min_length=1)]

_COMPLAINT = re.compile(r"(?P<cause>.*?)(?: - at `(?:key` in `)?\$\.?(?P<path>[^`]*)`)?", re.DOTALL)
_ABOUT_A_FIELD = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _Trigger(_Section, frozen=True):
    type: Literal["scheduled", "event", "goal", "manual-bootstrap"]
    cadence_or_event: Text


class _Intake(_Section, frozen=True):
    sources: SomeTexts
    selection_rule: Text


class _Workspace(_Section, frozen=True):
    isolation: Text
    allowed_actions: Texts
    disallowed_actions: Texts


class _Context(_Section, frozen=True):
    required_files: Texts
    runtime_sources: Texts


class _Agent(_Section, frozen=True):
    role: Text
    responsibility: Text


class _Verification(_Section, frozen=True):
    gates: SomeTexts
    receipts: SomeTexts


class _State(_Section, frozen=True):
    artifacts: SomeTexts
    update_rule: Text


class _Budget(_Section, frozen=True):
    max_retries: Annotated[int, Meta(ge=0)]
    max_runtime_minutes: Annotated[int, Meta(ge=1)]


class _Escalation(_Section, frozen=True):
    conditions: SomeTexts
    destination: Text


class _Exit(_Section, frozen=True):
    success: Text
    stop_without_success: Text


class Contract(_Section, frozen=True):
    name: Text
    objective: Text
    trigger: _Trigger
    intake: _Intake
    workspace: _Workspace
    context: _Context
    agents: Annotated[tuple[_Agent, ...], Meta(min_length=1)]
    verification: _Verification
    state: _State
    budget: _Budget
    escalation: _Escalation
    exit: _Exit

    def clauses(self) -> Iterator[tuple[str, str]]:
        """The path and the text of each thing that it asks for."""
        yield "objective", self.objective
        for name in self.__struct_fields__[2:]:
            if name == "agents":
                for index, agent in enumerate(self.agents):
                    yield f"agents[{index}]", f"{agent.role}: {agent.responsibility}"
                continue
            for field, value in msgspec.structs.asdict(getattr(self, name)).items():
                if isinstance(value, tuple):
                    yield from ((f"{name}.{field}[{index}]", text) for index, text in enumerate(value))
                else:
                    yield f"{name}.{field}", str(value)


def read_contract(path: str) -> Contract:
    try:
        data = json.loads(read_text(Path(path)), object_pairs_hook=_without_repeats, parse_float=_number)
        return msgspec.convert(data, Contract)
    except WorkflowError as error:
        raise LoopError(str(error)) from None
    except json.JSONDecodeError as error:
        raise LoopError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except msgspec.ValidationError as error:
        raise LoopError("{}: {}: {}".format(path, *complaint(error))) from None
    except RecursionError:
        raise LoopError(f"{path}: values are nested too deeply; a contract has three levels") from None
    except ValueError as error:
        raise LoopError(f"{path}: {error}") from None


def complaint(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path of the field that msgspec refused, and why."""
    found: Any = _COMPLAINT.fullmatch(str(error))
    path, cause = found["path"] or "", found["cause"]
    if field := _ABOUT_A_FIELD.fullmatch(cause):
        cause = "this field is required" if field[1].startswith("missing") else "there is no such field"
        path = f"{path}.{field[2]}".removeprefix(".")
    return path or "the whole file", cause


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the field {name!r:.80} is given {count} times; keep one")
    return dict(pairs)


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number  # JSON Schema takes 3.0 for 3.
