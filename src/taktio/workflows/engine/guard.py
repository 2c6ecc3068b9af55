"""Holding `edit: false` against the working tree."""

from taktio import _project, durable

from ..format import AgentStep, choose_agent
from ..providers import HTTP
from ..values import Abort
from .state import Run, Scope


async def mark_tree(scope: Scope, *steps: AgentStep) -> str | None:
    """The tree as it is before `steps`, which must not edit. None if there is nothing to check."""
    run = scope.run
    if scope.shares_tree or not any(_could_write(run, step) for step in steps):
        return None
    return await durable.step(_project.mark_tree, run.directory, run.folder.path, idempotent=True)


async def check_tree(run: Run, who: str, mark: str | None) -> None:
    if mark and (changed := await durable.step(_project.changes_since, run.directory, mark, idempotent=True)):
        raise Abort(
            "edit_forbidden",
            f"{who} has `edit: false`, and these changed while it ran: "
            f"{', '.join(changed[:20])}. Undo that, have git ignore them, or set `edit: true`",
        )


def _could_write(run: Run, step: AgentStep) -> bool:
    """An HTTP model gets only our tools that read, and a scenario writes only what it lists."""
    # A provider from Python is any code, and a team has providers of its own.
    if run.provider is not None or step.team or step.mcp_servers:
        return True
    settings = run.plan.settings
    providers = {
        choose_agent(settings, step, role=role, fallback=fallback).provider
        for role in (None, *settings.routes.internal_agents)  # The step's judges.
        for fallback in (None, *settings.rate_limit_chain)
    }
    if "mock" in providers and any(entry.file_writes for entry in run.plan.scenario):
        return True
    return not providers <= {*HTTP, "mock"}
