"""One attempt at one item, as a durable program: classify, route, act, verify, publish.

Steps take no arguments from the definition, so that editing a prompt or a command strands no parked run.
An approval's question names its action, so that editing that action does.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio import durable, ops, timeout, workflows
from taktio._guard import Sandbox
from taktio._project import git, read_text
from taktio.agents import schema as schemas
from taktio.durable.run import related
from taktio.loops import commands, delegation, workspace
from taktio.loops.definition import Action, Argv, Classify, ClassRoute, Gate, Loop
from taktio.loops.delegation import consult, workflow_path
from taktio.loops.loading import load
from taktio.loops.pull_requests import PullRequests, propose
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
    if IN_FORCE.get() is None and ticket.format.version > 1:  # `taktio resume` has not checked the loop.
        delegation.check_confinement(work.loop)
    try:
        with work.protection.in_hand():
            work.outcome.verdict = await work.proceed()
    except Exception as error:
        work.fail(error)
    return work.outcome


class AttemptRun:
    """`outcome.verdict` is at each moment what an error would make it."""

    def __init__(self, loop: Loop, ticket: AttemptInput) -> None:
        self.loop, self.ticket = loop, ticket
        self.outcome = AttemptResult("failed", [], ticket.label)
        self.protection = workspace.AttemptProtection(loop, ticket.scratch)
        self._stage = "classify"
        self._view = Attempt(ticket.key, ticket.item, ticket.number, loop.directory, ticket.last_failure)
        self._background = ""
        self._pulls = loop.pull_requests and PullRequests(loop, loop.pull_requests)

    @cached_property
    def _sandbox(self) -> Sandbox | None:
        """Read once, so that one gate's code cannot change the settings for the next."""
        return delegation.sandbox_of(self.loop)

    async def proceed(self) -> Verdict:
        loop, ticket = self.loop, self.ticket
        if ticket.passed is not None:
            self.outcome = replace(ticket.passed, verdict="referred", evidence=[*ticket.passed.evidence])
            return await self._publish_again()
        if loop.classify and self.outcome.label is None:
            self.outcome.label = await _step("classify", self.classify, loop.classify)
        route = loop.route(self.outcome.label)
        if route.action is None:
            self.note("route", bool(route.skip), f"the class {self.outcome.label!r} leads to: {route}")
            return "skipped" if route.skip else "referred"
        if not await self._approved(route.action):
            return "denied"
        self._stage = "workspace"
        if self._pulls and (objection := await _step("recheck", self._pulls.objection, ticket.item)):
            self.note("recheck", True, objection)
            return "skipped"
        area, self._background = await _step("prepare", self._prepare, route)
        self.outcome.tree, self._view = area.tree, replace(self._view, workspace=area.directory(loop, ticket))
        self._stage = "action"
        try:
            self.outcome.output = await self._act("action", route.action)
        except Exception as error:  # It may have changed files all the same.
            self.fail(error)
        return await self._verify(route, area) or await self._publish(route.publish)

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

    async def _verify(self, route: ClassRoute, area: workspace.WorkArea) -> Verdict | None:
        """None if the work passes."""
        loop, outcome = self.loop, self.outcome
        # In a shared folder, another attempt would only meet what this one has left.
        refused: Verdict = "referred" if loop.workspace.isolation == "none" else "failed"
        self._stage, changes = "changes", workspace.Changes()
        if area.base or area.is_protected:
            changes = await _step("changes", self._collect, route, area)
        outcome.diff, self._view = changes.diff, replace(self._view, output=outcome.output)
        if wrong := workspace.forbidden(loop.allow, changes.paths, changes.below):
            self.note("allow", False, f"these paths may not be changed: {', '.join(wrong)}")
        if changes.rewritten:
            self.note("allow", False, changes.rewritten)
        if wrong or changes.rewritten:
            return refused
        if changes.lost:
            self.note("changes", False, changes.lost)
        if (
            self._pulls
            and not (changes.commit or changes.lost or self.ticket.item["comments"])
            and loop.publishes_changes
        ):
            self.note("changes", False, "the pull request's checks fail, and nothing was changed")
        if not all(finding.passed for finding in outcome.evidence):
            return "failed"
        for gate in route.gates or ():
            self._stage = str(gate)
            self.note(self._stage, True, await _step(f"gate {gate}", self._run_gate, gate, changes))
        if area.is_protected and (rewritten := await _step("protection", self._end_protection, route)):
            self.note("allow", False, rewritten)  # The gates have run the maker's code.
            return refused
        self._stage, outcome.verdict = "publish", "referred"  # The work has passed, and is not done again.
        if changes.commit:
            branch = f"taktio/{self.ticket.run_id}"
            await _step("branch", git, loop.directory, "update-ref", f"refs/heads/{branch}", changes.commit)
            outcome.branch = branch
        outcome.has_passed = True
        return None

    async def _collect(self, route: ClassRoute, area: workspace.WorkArea) -> workspace.Changes:
        changes = await workspace.collect_changes(self.loop, area, self.ticket)
        if not area.is_protected:
            return changes
        if (rewritten := await ops.Call(self.protection.put_back, tuple(changes.paths))) is None:
            await self.protection.begin(
                route, self._view.workspace, with_never=False
            )  # A gate may change those.
        return replace(changes, rewritten=rewritten)

    async def _run_gate(self, gate: Gate, changes: workspace.Changes) -> str:
        if self.loop.publishes_changes:  # What an earlier gate has edited will not be published.
            await git(self._view.workspace, "reset", "--quiet", "--hard", changes.commit or "HEAD")
        try:
            return await self._check(gate)
        except WorkFailed as failure:
            if not changes.hidden:
                raise
            raise WorkFailed(
                f"{failure}\n\ngit ignores these, so they would not be published, and the gate did not see "
                f"them: {', '.join(changes.hidden)}. `workspace.keep` lists those that gates may use."
            ) from None

    async def _end_protection(self, route: ClassRoute) -> str | None:
        rewritten = await ops.Call(self.protection.put_back)
        if not rewritten and not (route.publish and route.publish.is_delegated):
            await ops.Call(self.protection.end)
        return rewritten

    async def _publish(self, action: Action | None) -> Verdict:
        loop, outcome = self.loop, self.outcome
        if action is None:
            return "passed"
        self._view = replace(self._view, branch=outcome.branch)
        is_empty = loop.publishes_changes and not outcome.branch and self.ticket.format.version > 1
        if is_empty and not (action.always or (action.pull_request and self._pulls)):
            self.note("publish", True, "nothing was changed, so nothing was published")
            return "passed"
        if not await self._approved(action):
            return "denied"
        if action.pull_request:
            is_published, said = await _step("publish", self._to_pull_request, action)
            self.note("publish", True, said)
            return "passed" if is_published else "skipped"
        if self._pulls and (objection := await _step("recheck", self._pulls.objection, self.ticket.item)):
            self.note("recheck", True, objection)
            return "skipped"
        self.note("publish", True, str(await self._act("publish", action) or ""))
        return "passed"

    async def _to_pull_request(self, action: Action) -> tuple[bool, str]:
        assert action.pull_request is not None
        async with timeout(action.timeout):
            if self._pulls:
                return await self._pulls.update(self.ticket.item, self.outcome)
            return True, await propose(self.loop, action.pull_request, self.ticket, self.outcome)

    async def _publish_again(self) -> Verdict:
        """The workspace of the attempt that passed has been kept."""
        directory = workspace.WorkArea(self.outcome.tree).directory(self.loop, self.ticket)
        self._stage = "publish"
        self._view = replace(self._view, workspace=directory, output=self.outcome.output)
        self._background = await _step("prepare", delegation.background, self.loop, self.ticket, directory)
        return await self._publish(self.loop.route(self.outcome.label).publish)

    async def _approved(self, action: Action) -> bool:
        if action.approval is None:
            return True
        lines = [action.approval, f"Item: {self.ticket.key!r}", f"Action: {action}"]
        lines += [f"Passed: {finding.name}" for finding in self.outcome.evidence]
        lines += [f"Branch: {self.outcome.branch}"] if self.outcome.branch else []
        answer = await durable.Approval("\n".join(lines))
        return self.note("approval", answer.approved, f"by {answer.by}: {answer.note}".removesuffix(": "))

    async def _prepare(self, route: ClassRoute) -> tuple[workspace.WorkArea, str]:
        loop, ticket = self.loop, self.ticket
        area = await workspace.set_up(loop, ticket)
        parts = [await delegation.background(loop, ticket, directory := area.directory(loop, ticket))]
        for name, log in (await self._pulls.logs(ticket.item) if self._pulls else {}).items():
            parts.append(delegation.quoted(f"The end of the log of the check {name!r}", log))
        is_protected = ticket.format.version > 1 and await self.protection.begin(
            route, directory, with_never=True
        )
        return replace(area, is_protected=is_protected), "\n\n".join(parts)

    async def _act(self, name: str, action: Action) -> Any:
        task = [f"# Your task\n\n{action.prompt}"] if action.prompt else []
        prompt = "\n\n".join([self._background, *delegation.history(self.ticket), *task])
        self._view = replace(self._view, prompt=prompt)
        if action.is_one_effect or action.idempotent:
            return await _step(name, self._perform, action, idempotent=bool(action.idempotent))
        return await self._perform(action)

    async def _perform(self, action: Action) -> Any:
        if action.command:
            is_judged = not self.outcome.has_passed  # Nothing checks a command that publishes.
            return await self._command(
                action.command if is_judged else action.command.strict(), action.timeout
            )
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
            return commands.clip(await self._command(gate.command.strict(), gate.timeout, trusted=False))
        async with timeout(gate.timeout):
            if gate.python:
                if (answer := await commands.call(gate.python.call, view)) is not True:
                    raise WorkFailed(f"expected True, found {answer!r}")
                return "it returned True"
            if gate.agent:
                return await self._judge(gate.agent, gate)
        assert gate.schema is not None
        value = read_text(Path(view.workspace, gate.file)) if gate.file else view.output
        try:
            schemas.conform(schemas.parse(value) if isinstance(value, str) else value, gate.schema.schema)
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

    async def _command(self, argv: Argv, seconds: float | None, *, trusted: bool = True) -> str:
        ticket, view = self.ticket, self._view
        item = msgspec.json.encode(ticket.item)
        is_text = isinstance(view.output, str)
        output = view.output.encode(errors="replace") if is_text else msgspec.json.encode(view.output)
        env = commands.item_variables(ticket.item)
        os.makedirs(ticket.scratch, exist_ok=True)
        files = []
        for name, content in (
            ("item", item),
            ("prompt", view.prompt.encode(errors="replace")),
            ("output", output),
        ):
            env[f"TAKTIO_{name.upper()}_FILE"] = path = f"{ticket.scratch}/{name}"
            Path(path).write_bytes(content)
            files.append(path)
        env |= {"TAKTIO_KEY": ticket.key, "TAKTIO_ATTEMPT": str(ticket.number)}
        env |= {"TAKTIO_BRANCH": self.outcome.branch or NO_BRANCH}
        if sandbox := None if trusted else self._sandbox:
            sandbox = replace(sandbox, read=(*sandbox.read, *files))
        return await commands.execute(
            self.loop, argv, view.workspace, env, item + b"\n", seconds, trusted=trusted, sandbox=sandbox
        )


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
