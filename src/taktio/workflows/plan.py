"""Everything that a run reads before it starts. It is stored once, so later edits cannot change a run."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio import Op, ops
from taktio._project import (
    Place,
    Problem,
    WorkflowError,
    check_sandbox,
    choose_from,
    find_project,
    make_home,
    quote,
    refusal,
)

from .environment import check_server
from .folder import copy_readable, new_run_id, read_meta, run_folder
from .format.config import load_settings
from .format.loader import load
from .format.model import AgentStep, CommandGate, SystemStep, Workflow
from .format.settings import Settings, every_choice
from .providers import check_choice, check_installed, check_tools
from .records import VERSION, Frame, PlanFormat, ResumePoint, RunRequest
from .scenario import ASSISTANT, ScenarioEntry, read_scenario, take

__all__ = [
    "TASK_BYTES",
    "Plan",
    "agent_steps",
    "check_agents",
    "check_gates",
    "check_task",
    "has_writer",
    "make_plan",
]

TASK_BYTES = 1 << 20


class Plan(Struct, frozen=True):
    format: PlanFormat
    run_id: str
    folder: str
    directory: str
    workflow: Workflow
    settings: Settings
    scenario: list[ScenarioEntry]
    start: ResumePoint | None


def agent_steps(workflow: Workflow) -> list[AgentStep]:
    members = [step for below in workflow.tree() for step in below.members()]
    agents = (step.agent if isinstance(step, SystemStep) else step for step in members)
    steps = [step for step in agents if isinstance(step, AgentStep)]
    return steps + [member for step in steps if step.team for member in (step.team.leader, step.team.worker)]


def check_agents(
    workflow: Workflow, settings: Settings, *, needs_cost: bool = False, here: bool = False
) -> set[str]:
    """Raises `WorkflowError` for a provider that cannot be used. Returns the names of those in use.

    With `here`, this machine must also have what they need. Fallbacks for rate limits are not held to that.
    """
    if here:
        check_agents(workflow, settings, needs_cost=needs_cost)
        settings = replace(settings, rate_limit_chain=())
    names = set()
    for step in agent_steps(workflow):
        for choice in every_choice(settings, step):
            is_in_file = choice.provider in (step.target.provider, step.workflow_target.provider)
            check_choice(
                choice, place := step.place if is_in_file else Place("settings"), needs_cost=needs_cost
            )
            check_tools(choice, step.place, [server.name for server in step.mcp_servers])
            if here:
                check_installed(choice, place, settings.cli_paths)
            names.add(choice.provider)
    if here:
        check_gates(workflow, settings)
    return names


def has_writer(workflow: Workflow, settings: Settings, *, has_provider: bool = False) -> bool:
    """Whether a model may change files. The mock writes only what its user listed.

    A run that `has_provider` from Python has that in the mock's place.
    """
    return any(
        choice.permission_mode != "readonly" and (has_provider or choice.provider != "mock")
        for step in agent_steps(workflow)
        if not step.must_not_edit
        for choice in every_choice(settings, step)
    )


def check_gates(
    workflow: Workflow, settings: Settings, *, has_provider: bool = False, is_untrusted: bool = False
) -> None:
    """Raises `WorkflowError` if a gate needs a sandbox, and this machine has none.

    The working directory `is_untrusted` if it may hold a model's or a stranger's code before the run begins.
    """
    steps = (step for below in workflow.tree() for step in below.members())
    gates = ((step, gate) for step in steps for gate in step.gates if isinstance(gate, CommandGate))
    if first := next(gates, None):
        step, gate = first
        is_untrusted = is_untrusted or has_writer(workflow, settings, has_provider=has_provider)
        command = f"the gate {quote(gate.name or gate.command)}"
        check_sandbox(settings.sandbox, command, step.place, is_untrusted=is_untrusted)


def check_task(task: str) -> None:
    if not task.strip():
        raise ValueError("the task is empty; say what should be done")
    try:
        size = len(task.encode())
    except UnicodeEncodeError as error:
        raise ValueError(f"the task is not valid UTF-8 at character {error.start}; convert it") from None
    if size > TASK_BYTES:
        raise ValueError(f"the task has {size:,} bytes and the limit is 1 MiB; name a file in it instead")


def make_plan(request: RunRequest) -> Plan:
    """Reads only. Raises `WorkflowError`."""
    if not request.task.strip():  # As after a task's file was edited.
        raise refusal(Place(request.run_id or "the task"), "the task is empty", "Say what should be done.")
    for given in filter(None, (request.project_dir, request.directory)):
        if not os.path.isdir(given):
            raise refusal(Place(given), "this is not a folder", "Name one that exists.")
    settings = load_settings(request.project_dir, provider=request.provider, model=request.model)
    if (request.branch or request.worktree) and settings.against_branches:
        raise WorkflowError(settings.against_branches)
    above = Path(find_project(settings.project_dir))
    read = {layer.resolve() for layer in settings.lookup().layers}
    if (above / ".takt").is_dir() and (above / ".takt").resolve() not in read:
        fix = f"Run taktio in {above}, or make an empty .takt/ here to do without it."
        raise refusal(Place(f"{above}/.takt"), f"a run in {settings.project_dir} would not read this", fix)
    workflow = load(request.workflow, settings=settings)
    mocked = "mock" in check_agents(workflow, settings, needs_cost=request.max_cost is not None)
    check_gates(workflow, settings)
    if request.with_pull_request(settings.git).pull_request or any(
        isinstance(step, SystemStep) for each in workflow.tree() for step in each.steps
    ):
        settings.require_github()
    if request.base_branch:
        settings = replace(settings, git=replace(settings.git, base_branch=request.base_branch))
    for step in agent_steps(workflow):
        for server in step.mcp_servers:
            check_server(server, step.place)
    scenario = read_scenario() if mocked else []
    for _ in range(request.assistant_calls):
        take(scenario, ASSISTANT)
    run_id = request.run_id or new_run_id(request.task)
    return Plan(
        PlanFormat(VERSION),
        run_id,
        run_folder(settings.project_dir, run_id),
        os.path.abspath(request.directory or settings.project_dir),
        workflow,
        settings,
        scenario,
        _starting_point(request, workflow),
    )


def _starting_point(request: RunRequest, workflow: Workflow) -> ResumePoint | None:
    names, run_id = [step.name for step in workflow.steps], request.retry_of
    if not run_id or request.follows_up:
        if request.start_step not in (None, *names):
            cause = f"there is no step {quote(request.start_step or '')} to start from"
            raise refusal(Place(workflow.file), cause, choose_from(request.start_step or "", names))
        return ResumePoint(Frame(request.start_step)) if request.start_step else None
    folder = run_folder(os.path.abspath(request.project_dir), run_id)
    meta = read_meta(folder)
    if meta.get("status") != "failed":
        cause = f"the run {quote(run_id)} has not failed, so there is nothing to retry"
        raise refusal(Place(folder), cause, "See `taktio runs`.")
    return msgspec.convert(meta.get("resume_point"), ResumePoint | None)


@dataclass(frozen=True)
class LoadPlan(Op[Plan]):
    """Whoever has just checked the request serves this, so that the files are read once."""

    request: RunRequest

    async def perform(self) -> Plan:
        return await ops.Call(make_plan, self.request)


async def prepare(request: RunRequest) -> Plan | Problem:
    """The first step of a run. It returns a problem, for the journal stores values better than errors."""
    try:
        plan = await LoadPlan(request)
    except WorkflowError as error:
        return error.problem
    await ops.Call(_make_folder, plan, request.retry_of)
    return plan


def _make_folder(plan: Plan, retry_of: str | None) -> None:
    make_home(plan.settings.project_dir)
    os.makedirs(f"{plan.folder}/reports", exist_ok=True)
    if retry_of:
        copy_readable(run_folder(plan.settings.project_dir, retry_of), plan.folder)
