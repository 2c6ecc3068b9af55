"""The public Loop Contract format. Every field is required, and all but three are prose."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from taktio._project import Node, Place, WorkflowError, convert, read_json
from taktio.loops.records import LoopError

Text = Annotated[str, Meta(min_length=1)]
Texts = tuple[Text, ...]
SomeTexts = Annotated[Texts, Meta(min_length=1)]


class _Terms(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class _TriggerTerms(_Terms, frozen=True):
    type: Literal["scheduled", "event", "goal", "manual-bootstrap"]
    cadence_or_event: Text


class _IntakeTerms(_Terms, frozen=True):
    sources: SomeTexts
    selection_rule: Text


class _WorkspaceTerms(_Terms, frozen=True):
    isolation: Text
    allowed_actions: Texts
    disallowed_actions: Texts


class _ContextTerms(_Terms, frozen=True):
    required_files: Texts
    runtime_sources: Texts


class _AgentTerms(_Terms, frozen=True):
    role: Text
    responsibility: Text


class _VerificationTerms(_Terms, frozen=True):
    gates: SomeTexts
    receipts: SomeTexts


class _StateTerms(_Terms, frozen=True):
    artifacts: SomeTexts
    update_rule: Text


class _BudgetTerms(_Terms, frozen=True):
    max_retries: Annotated[int, Meta(ge=0)]
    max_runtime_minutes: Annotated[int, Meta(ge=1)]


class _EscalationTerms(_Terms, frozen=True):
    conditions: SomeTexts
    destination: Text


class _ExitTerms(_Terms, frozen=True):
    success: Text
    stop_without_success: Text


class Contract(_Terms, frozen=True):
    name: Text
    objective: Text
    trigger: _TriggerTerms
    intake: _IntakeTerms
    workspace: _WorkspaceTerms
    context: _ContextTerms
    agents: Annotated[tuple[_AgentTerms, ...], Meta(min_length=1)]
    verification: _VerificationTerms
    state: _StateTerms
    budget: _BudgetTerms
    escalation: _EscalationTerms
    exit: _ExitTerms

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

    def files_in(self, directory: str) -> list[str]:
        """Those of its required files that are files in `directory`. Many are only descriptions."""
        root = os.path.join(os.path.realpath(directory), "")
        paths = {name: os.path.join(root, name) for name in self.context.required_files}
        return [n for n, p in paths.items() if os.path.isfile(p) and os.path.realpath(p).startswith(root)]


def read_contract(path: str) -> Contract:
    try:
        return convert(Node.of(read_json(Path(path)), Place(path)), Contract, strict=True)
    except WorkflowError as error:
        raise LoopError(str(error)) from None
    except RecursionError:
        raise LoopError(f"{path}: values are nested too deeply; a contract has three levels") from None
