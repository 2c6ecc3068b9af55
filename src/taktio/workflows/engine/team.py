"""A team leader splits the work into parts, and adds more until it is satisfied."""

from msgspec import Struct, field
from msgspec.structs import replace

from taktio import Channel, Event, gather, race, timeout
from taktio.agents import InvalidOutput, ModelError, PermanentError
from taktio.agents.schema import Mismatch, conform, parse

from ..format.model import AgentStep, Team
from ..format.prompts import Values, work_prompt
from .calls import AgentCall, call_agent, call_for, persona_call
from .judging import as_sections
from .state import ChatHistory, WorkflowScope

_MOST_PARTS = 100  # The whole team costs one unit of `max_steps`, so it needs a bound of its own.
_SPLIT_TRIES = 3
_PARTS = (
    "Each part has an `id`, a `title`, and an `instruction` that a worker can follow with no other context. "
    "Parts run at the same time in one directory, so no two may change the same file."
)


class TeamPart(Struct):
    id: str
    title: str
    instruction: str


class Split(Struct):
    parts: list[TeamPart]


class TeamProgress(Struct):
    done: bool
    reasoning: str
    cancelled: list[str] = field(name="cancelPartIds")
    parts: list[TeamPart]


class _Finished(Struct):
    part: TeamPart
    text: str
    failed: bool = False


async def lead_team(scope: WorkflowScope, step: AgentStep, prompt: str, values: Values) -> str:
    """The plan and every part's reply. Raises `ModelError`."""
    assert step.team is not None
    team = _TeamRun(scope, step, step.team, values)
    await team.split(prompt)
    return _summary(step.team, await team.work())


class _TeamRun:
    """The leader hears of each part that succeeds, while others run on, and when nothing is left to do."""

    def __init__(self, scope: WorkflowScope, step: AgentStep, team: Team, values: Values) -> None:
        self._scope, self._team, self._values = scope, team, values
        self._worker = replace(team.worker, policies=step.policies, knowledge=step.knowledge)
        self._thread = ChatHistory()
        self._ids: list[str] = []  # Of every part so far, in the leader's order.
        self._queued: list[TeamPart] = []
        self._handed_out = Channel[TeamPart](team.max_concurrency)
        self._running: dict[str, Event] = {}  # Setting one cancels its part.
        self._finished: list[_Finished] = []
        self._told = 0  # How many of those the leader has heard of.
        self._settled = Event()

    async def split(self, prompt: str) -> None:
        limit = self._team.initial_max_parts or _MOST_PARTS
        request = (
            f"{prompt}\n\n## Your part\nDo not do this work. Split it into `parts` for workers. {_PARTS}"
        )
        rule, refusal = f" Make from 1 to {limit} parts, each with its own `id`.", ""
        for _ in range(_SPLIT_TRIES):
            self._thread.forget()
            again = refusal and f"\n\nYour last answer was refused: {refusal}."
            try:
                parts = await self._ask_for_parts(request + rule + again)
            except (InvalidOutput, Mismatch) as error:
                refusal = str(error)
                continue
            ids = [part.id for part in parts]
            if 0 < len(ids) == len(set(ids)) <= limit:
                return self._add(parts)
            refusal = f"expected 1 to {limit} parts with different ids, found {ids}"
        raise PermanentError(f"the leader could not split the work: {refusal}")

    async def _ask_for_parts(self, prompt: str) -> list[TeamPart]:
        """takt also takes the bare list, as text."""
        answer = await call_agent(self._scope.run, self._to_leader(prompt, Split), self._thread)
        found = answer.output or parse(answer.text)
        split: Split = conform({"parts": found} if isinstance(found, list) else found, Split)
        return split.parts

    async def work(self) -> list[_Finished]:
        await gather(self._lead(), *(self._serve() for _ in range(self._team.max_concurrency)))
        return sorted(self._finished, key=lambda each: self._ids.index(each.part.id))

    async def _lead(self) -> None:
        leading = True
        while self._queued or self._running:
            seen, self._settled = len(self._finished), Event()
            while self._queued and len(self._running) < self._team.max_concurrency:
                part = self._queued.pop(0)
                self._running[part.id] = Event()
                await self._handed_out.send(part)
            await self._settled.wait()
            succeeded = not all(each.failed for each in self._finished[seen:])
            while leading and (succeeded or not (self._queued or self._running)):
                leading, succeeded = await self._consult(), False
        self._handed_out.close()

    def _to_leader(self, prompt: str, schema: type[Struct] | None = None) -> AgentCall:
        return persona_call(
            self._team.leader, prompt, tools=self._team.leader.allowed_tools or (), schema=schema
        )

    def _add(self, parts: list[TeamPart]) -> None:
        for part in parts:
            if part.id not in self._ids and len(self._ids) < _MOST_PARTS:
                self._ids.append(part.id)
                self._queued.append(part)

    async def _consult(self) -> bool:
        """Whether to ask the leader again."""
        news, self._told = self._finished[self._told :], len(self._finished)
        sections = {
            "Parts not yet finished": ", ".join([*self._running, *(part.id for part in self._queued)]),
            "Your part": "Say `done` if the work needs no parts beyond those so far, and give your "
            "`reasoning`. List unfinished parts that are no longer needed in `cancelPartIds`, and any new "
            f"`parts`. {_PARTS}",
        }
        call = self._to_leader(f"{_replies(news)}\n\n{as_sections(sections)}")
        try:
            progress = await call_for(self._scope.run, call, TeamProgress, self._thread)
        except ModelError:
            return False
        self._queued = [part for part in self._queued if part.id not in progress.cancelled]
        for name, cancel in self._running.items():
            if name in progress.cancelled:
                cancel.set()
        if not progress.done:
            self._add(progress.parts)
        return not progress.done and bool(self._queued or self._running or len(self._finished) > self._told)

    async def _serve(self) -> None:
        async for part in self._handed_out:
            await race(self._run_part(part), self._running[part.id].wait())
            del self._running[part.id]
            self._settled.set()

    async def _run_part(self, part: TeamPart) -> None:
        scope, seconds = self._scope, self._team.timeout_ms / 1000
        task = (
            f"{part.title}\n\n{part.instruction}\n\nThis is one part of a larger task:\n\n{self._values.task}"
        )
        values = replace(self._values, task=task)
        prompt = work_prompt(scope.workflow, self._worker, values, directory=scope.run.directory)
        try:
            async with timeout(seconds):
                ending = _Finished(
                    part, (await call_agent(scope.run, persona_call(self._worker, prompt))).text
                )
        except TimeoutError:
            ending = _Finished(part, f"Failed: it took over {seconds:g} s.", True)
        except ModelError as error:
            ending = _Finished(part, f"Failed: {error}", True)
        self._finished.append(ending)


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
