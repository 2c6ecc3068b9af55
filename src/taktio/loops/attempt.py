"""One attempt at one item, as a durable program: classify, route, act, verify, publish.

Steps take no arguments from the definition, so that editing a prompt or a command strands no parked run.
An approval's question names its action, so that editing that action does.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from inspect import iscoroutinefunction
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio import durable, timeout, workflows
from taktio._project import git, read_text
from taktio.agents import schema as schemas
from taktio.durable.run import related
from taktio.loops import commands, delegation, workspace
from taktio.loops.definition import Action, Argv, Classify, ClassRoute, Gate, Loop
from taktio.loops.delegation import consult, workflow_path
from taktio.loops.loading import load
from taktio.loops.records import (
    Attempt,
    AttemptInput,
    AttemptResult,
    Finding,
    LoopError,
    Verdict,
    WorkFailed,
    as_text,
    dig,
    in_words,
)

# A definition may hold functions, so it cannot be an argument that `taktio resume` reads back. With it
# comes the attempt's argument, holding the paths that are right now: the project may have moved.
IN_FORCE: ContextVar[tuple[Loop, AttemptInput] | None] = ContextVar("taktio.loops.in_force", default=None)

# Never empty: `git push origin "$TAKTIO_BRANCH:main"` would then delete main. No ref can have this name.
NO_BRANCH = "no..branch"

_CHECK = (
    "Someone else did this work, and you decide whether it meets the objective. Take no claim on trust: "
    "look at the workspace. Pass it only on evidence, and say what you saw."
)


class Judgement(Struct):
    evidence: str
    passed: bool


async def attempt(ticket: AttemptInput) -> AttemptResult:
    if IN_FORCE.get() is None and not os.path.exists(ticket.store):
        raise LoopError(f"the store has moved from {ticket.store}; go on with `taktio loop run`")
    work = AttemptRun(*(IN_FORCE.get() or (load(ticket.file or ""), ticket)))
    try:
        work.outcome.verdict = await work.proceed()
    except Exception as error:
        work.fail(error)
    return work.outcome


class AttemptRun:
    """`outcome.verdict` is at each moment what an error would make it."""

    def __init__(self, loop: Loop, ticket: AttemptInput) -> None:
        self.loop, self.ticket = loop, ticket
        self.outcome = AttemptResult("failed", [], ticket.label)
        self._stage = "classify"
        self._view = Attempt(ticket.key, ticket.item, ticket.number, loop.directory, ticket.last_failure)
        self._background = ""

    async def proceed(self) -> Verdict:
        if self.loop.classify and self.outcome.label is None:
            self.outcome.label = await _step("classify", self.classify, self.loop.classify)
        route = self.loop.route(self.outcome.label)
        if route.action is None:
            self.note("route", bool(route.skip), f"the class {self.outcome.label!r} leads to: {route}")
            return "skipped" if route.skip else "referred"
        if not await self._approved(route.action):
            return "denied"
        self._stage = "workspace"
        area, self._background = await _step("prepare", self._prepare)
        self._view = replace(self._view, workspace=area.directory(self.loop, self.ticket))
        self._stage = "action"
        try:
            self.outcome.output = await self._act("action", route.action)
        except Exception as error:  # It may have changed files all the same.
            self.fail(error)
        return await self._verify(route, area)

    async def classify(self, how: Classify) -> str:
        labels, ticket = list(self.loop.routes), self.ticket
        if how.field:
            found = [as_text(value) for value in dig(ticket.item, how.field)]
        elif how.command:
            found = (await self._command(how.command, 600)).strip().splitlines()[-1:]
        elif how.python:
            found = [as_text(await commands.call(how.python.call, self._view))]
        else:
            task = how.prompt or "Classify the item."
            prompt = "\n\n".join([self.loop.objective, task, delegation.quoted("The item", ticket.item)])
            schema = {
                "type": "object",
                "properties": {"class": {"enum": [*labels, "other"]}},
                "required": ["class"],
            }
            reply = await consult(
                self.loop, how.agent or "", prompt, self.loop.directory, 1, "readonly", schema
            )
            found = [reply["class"]]
        folded = {text.strip().casefold() for text in found}
        return next((label for label in labels if label.casefold() in folded), ", ".join(found)[:200])

    def note(self, name: str, passed: bool, evidence: str) -> bool:
        self.outcome.evidence.append(Finding(name, passed, commands.clip(evidence)))
        return passed

    def fail(self, error: Exception) -> None:
        """Take an error as evidence, unless it is the journal's to deal with."""
        halts = durable.OutcomeUnknown, durable.RunHalted
        if any(isinstance(each, halts) for each in related(error, causes=False)):
            raise error
        self.note(self._stage, False, in_words(error))

    async def _verify(self, route: ClassRoute, area: workspace.WorkArea) -> Verdict:
        loop, outcome = self.loop, self.outcome
        self._stage, changes = "changes", workspace.Changes()
        if area.base:
            changes = await _step("changes", workspace.collect_changes, loop, area, self.ticket)
        outcome.diff, self._view = changes.diff, replace(self._view, output=outcome.output)
        if wrong := workspace.forbidden(loop.allow, changes.paths, changes.below):
            self.note("allow", False, f"these paths may not be changed: {', '.join(wrong)}")
            return "referred" if loop.workspace.isolation == "none" else "failed"  # The damage stays.
        if not all(finding.passed for finding in outcome.evidence):
            return "failed"
        for gate in route.gates or ():
            self._stage = str(gate)
            self.note(self._stage, True, await _step(f"gate {gate}", self._check, gate))
        self._stage, outcome.verdict = "publish", "referred"  # The work has passed, and is not done again.
        if changes.commit:
            branch = f"taktio/{self.ticket.run_id}"
            await _step("branch", git, loop.directory, "update-ref", f"refs/heads/{branch}", changes.commit)
            outcome.branch = branch
        is_empty = loop.publishes_changes and not changes.commit and self.ticket.format.version > 1
        if route.publish and is_empty and not route.publish.always:
            self.note("publish", True, "nothing was changed, so nothing was published")
        elif route.publish:
            if not await self._approved(route.publish):
                return "denied"
            self.note("publish", True, str(await self._act("publish", route.publish) or ""))
        return "passed"

    async def _approved(self, action: Action) -> bool:
        if action.approval is None:
            return True
        lines = [action.approval, f"Item: {self.ticket.key!r}", f"Action: {action}"]
        lines += [f"Passed: {finding.name}" for finding in self.outcome.evidence]
        lines += [f"Branch: {self.outcome.branch}"] if self.outcome.branch else []
        answer = await durable.Approval("\n".join(lines))
        return self.note("approval", answer.approved, f"by {answer.by}: {answer.note}".removesuffix(": "))

    async def _prepare(self) -> tuple[workspace.WorkArea, str]:
        area = await workspace.set_up(self.loop, self.ticket)
        return area, await delegation.background(
            self.loop, self.ticket, area.directory(self.loop, self.ticket)
        )

    async def _act(self, name: str, action: Action) -> Any:
        task = [f"# Your task\n\n{action.prompt}"] if action.prompt else []
        prompt = "\n\n".join([self._background, *delegation.history(self.ticket), *task])
        self._view = replace(self._view, prompt=prompt)
        is_one_effect = action.command or (action.python and not iscoroutinefunction(action.python.call))
        if is_one_effect or action.idempotent:
            return await _step(name, self._perform, action, idempotent=bool(action.idempotent))
        return await self._perform(action)  # A program, whose every effect is journaled.

    async def _perform(self, action: Action) -> Any:
        if action.command:
            return await self._command(action.command, action.timeout)
        async with timeout(action.timeout):
            if action.python:
                result = await commands.call(action.python.call, self._view)
                return msgspec.to_builtins(result, enc_hook=str, str_keys=True)
            with durable.matched_by("delegate"):  # Prompts may be reworded, and paths may move.
                return await self._delegate(action)

    async def _delegate(self, action: Action) -> str:
        loop, view = self.loop, self._view
        if action.agent:
            permission = loop.allow.permission or "edit"
            return str(
                await consult(loop, action.agent, view.prompt, view.workspace, view.number, permission)
            )
        if self.ticket.format.version == 1:
            await durable.step(str, idempotent=True, name="find workflow")  # It recorded paths.
        file = workflow_path(loop, action.workflow or "")
        done = await workflows.run(file, task=view.prompt, project_dir=loop.project, directory=view.workspace)
        if done.status != "completed":
            raise WorkFailed(f"the workflow failed ({done.reason}): {done.error}")
        return done.reply

    async def _check(self, gate: Gate) -> str:
        """The evidence for a pass. Any error is a failure."""
        view = self._view
        if gate.command:
            return commands.clip(await self._command(gate.command, gate.timeout))
        async with timeout(gate.timeout):
            if gate.python:
                if (answer := await commands.call(gate.python.call, view)) is not True:
                    raise WorkFailed(f"expected True, found {answer!r}")
                return "it returned True"
            if gate.agent:
                return await self._judge(gate.agent, gate)
        value = read_text(Path(view.workspace, gate.file)) if gate.file else view.output
        try:
            schemas.conform(schemas.parse(value) if isinstance(value, str) else value, gate.schema)
        except schemas.Mismatch as error:
            raise WorkFailed(str(error)) from None
        return "it fits the schema"

    async def _judge(self, name: str, gate: Gate) -> str:
        view = self._view
        parts = [self._background, delegation.quoted("What the maker reports", view.output)]
        parts += [delegation.quoted("The change", self.outcome.diff)] if self.outcome.diff else []
        prompt = "\n\n".join([*parts, "# Your task", _CHECK, *gate.clause, gate.prompt or ""])
        judgement: Judgement = await consult(
            self.loop, name, prompt, view.workspace, view.number, "readonly", Judgement
        )
        if not judgement.passed:
            raise WorkFailed(judgement.evidence)
        return judgement.evidence

    async def _command(self, argv: Argv, seconds: float | None) -> str:
        ticket, view = self.ticket, self._view
        item = msgspec.json.encode(ticket.item)
        output = (
            view.output.encode(errors="replace")
            if isinstance(view.output, str)
            else msgspec.json.encode(view.output)
        )
        env = commands.item_variables(ticket.item)
        os.makedirs(ticket.scratch, exist_ok=True)
        for name, content in (
            ("item", item),
            ("prompt", view.prompt.encode(errors="replace")),
            ("output", output),
        ):
            env[f"TAKTIO_{name.upper()}_FILE"] = path = f"{ticket.scratch}/{name}"
            Path(path).write_bytes(content)
        env |= {"TAKTIO_KEY": ticket.key, "TAKTIO_ATTEMPT": str(ticket.number)}
        env |= {"TAKTIO_BRANCH": self.outcome.branch or NO_BRANCH}
        return await commands.execute(self.loop, argv, view.workspace, env, item + b"\n", seconds)


def _step(
    name: str, function: Callable[..., Awaitable[Any]], *args: Any, idempotent: bool = True
) -> Awaitable[Any]:
    async def call() -> Any:
        try:
            return await function(*args)
        except durable.RunHalted:
            raise
        except Exception as error:
            raise WorkFailed(in_words(error)) from error

    return durable.step(call, idempotent=idempotent, name=name)
