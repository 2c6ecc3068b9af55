"""A team leader splits the work into parts, and adds more until it is satisfied."""

from msgspec import Struct
from msgspec.structs import replace

from taktio import Semaphore, gather, timeout
from taktio.agents import ModelError, PermanentError

from ..format import AgentStep, Team, Values, work_prompt
from .calls import as_step, call_agent, call_for
from .judging import as_sections
from .state import Scope, Thread

_ROUNDS = 20  # The whole team costs one unit of `max_steps`, so it needs a bound of its own.
_PARTS = (
    "Each part has an `id`, a `title`, and an `instruction` that a worker can follow with no other context. "
    "Parts run at the same time in one directory, so no two may change the same file."
)


class Part(Struct):
    id: str
    title: str
    instruction: str


class Split(Struct):
    parts: list[Part]


class Progress(Struct):
    done: bool
    reasoning: str
    parts: list[Part]


class _Finished(Struct):
    part: Part
    text: str
    failed: bool = False


async def lead_team(scope: Scope, step: AgentStep, prompt: str, values: Values) -> str:
    """The plan and every part's reply. Raises `ModelError`."""
    team, run, thread = step.team, scope.run, Thread()
    assert team is not None
    tools = team.leader.allowed_tools or ()
    worker = replace(team.worker, policies=step.policies, knowledge=step.knowledge)
    most = f" Make at most {team.initial_max_parts}." if team.initial_max_parts else ""
    request = (
        f"{prompt}\n\n## Your part\nDo not do this work. Split it into `parts` for workers. {_PARTS}{most}"
    )
    parts = (await call_for(run, as_step(team.leader, request, tools=tools), Split, thread)).parts
    if not parts or len(parts) > (team.initial_max_parts or len(parts)):
        raise PermanentError(f"the leader made {len(parts)} parts.{most or ' At least one is needed.'}")
    finished: dict[str, _Finished] = {}
    slots = Semaphore(team.max_concurrency)
    for _ in range(_ROUNDS):
        if not (new := {part.id: part for part in parts if part.id not in finished}):
            break
        batch = await gather(*(_run_part(scope, team, worker, part, values, slots) for part in new.values()))
        finished |= {each.part.id: each for each in batch}
        question = f"Is the work `done`? Give your `reasoning`, and any new `parts` that it needs. {_PARTS}"
        try:
            call = as_step(team.leader, f"{_replies(batch)}\n\n## Your part\n{question}", tools=tools)
            progress = await call_for(run, call, Progress, thread)
        except ModelError:
            break
        parts = [] if progress.done else progress.parts
    return _summary(team, list(finished.values()))


async def _run_part(
    scope: Scope, team: Team, worker: AgentStep, part: Part, values: Values, slots: Semaphore
) -> _Finished:
    task = f"{part.title}\n\n{part.instruction}\n\nThis is one part of a larger task:\n\n{values.task}"
    prompt = work_prompt(scope.workflow, worker, replace(values, task=task), directory=scope.run.directory)
    async with slots:
        try:
            async with timeout(team.timeout_ms / 1000):
                return _Finished(part, (await call_agent(scope.run, as_step(worker, prompt))).text)
        except TimeoutError:
            return _Finished(part, f"Failed: it took over {team.timeout_ms / 1000:g} s.", True)
        except ModelError as error:
            return _Finished(part, f"Failed: {error}", True)


def _replies(finished: list[_Finished]) -> str:
    return as_sections(
        {f"{each.part.id}: {each.part.title}": each.text or "(No reply.)" for each in finished}
    )


def _summary(team: Team, finished: list[_Finished]) -> str:
    failed = [each for each in finished if each.failed]
    if len(failed) == len(finished) or (failed and team.fail_on_part_error):
        raise PermanentError("; ".join(f"part {each.part.id}: {each.text}" for each in failed))
    plan = "\n".join(f"- {each.part.id}: {each.part.instruction}" for each in finished)
    return f"## Plan\n{plan}\n\n{_replies(finished)}"
