"""The conversation before a run, in which a request becomes a task."""

from taktio.agents import Agent, PermanentError, Provider

from .engine.calls import READING_TOOLS
from .engine.state import ChatHistory
from .format import AgentStep, Place, Settings, Workflow, choose_assistant
from .providers import ConfiguredProvider, check_choice, options_of
from .scenario import ASSISTANT, ScenarioProvider, read_scenario, take

_ROLE = (
    "You help a person to state a task, which other agents will then carry out under the workflow {name}. "
    "You never do the task yourself and you change no file, but you may read the project to ground what you "
    "say. Be brief. When nothing important is left open, tell them to type /go."
)
_MANNERS = {
    "assistant": "Ask only about what would change the result and cannot be learned from the project.",
    "grill-me": "Question the plan hard: one question at a time, each with the answer that you recommend, "
    "until goal, scope, edge cases and the way to check the result are all settled.",
}
_SUM_UP = (
    "Write the task now, for agents who have not seen this conversation: a one-line title, then the goal, "
    "what was decided, what is out of scope, and how to tell that it is done. Add no requirement that the "
    "person did not give or accept. Reply with the task alone."
)


class Assistant:
    def __init__(self, workflow: Workflow, settings: Settings) -> None:
        self.calls = 0
        self._directory = settings.project_dir
        self._programs = settings.cli_paths
        self._choice = choose_assistant(settings)
        check_choice(self._choice, Place("the assistant"))
        self._scenario = read_scenario() if self._choice.provider == "mock" else None
        self._thread = ChatHistory()
        manner = _MANNERS.get(workflow.interactive_mode, _MANNERS["assistant"])
        self._system = f"{_ROLE.format(name=workflow.name)} {manner}"
        first = workflow.step(workflow.initial_step)
        if workflow.interactive_mode == "persona" and isinstance(first, AgentStep) and first.persona:
            self._system = f"{first.persona.text}\n\n{self._system}"

    async def reply(self, message: str) -> str:
        provider: Provider
        if self._scenario is None:
            provider = ConfiguredProvider(self._choice, self._programs)
        else:
            provider = ScenarioProvider(take(self._scenario, ASSISTANT), self._directory)
        self.calls += 1
        agent: Agent[None] = Agent(
            provider,
            name=ASSISTANT,
            system=self._system,
            workspace=self._directory,
            allowed_tools=READING_TOOLS,
            max_turns=options_of(self._choice).max_turns,
        )
        result = await agent.run(message, history=self._thread.messages, conversation=self._thread.id)
        self._thread = ChatHistory(result.messages, result.conversation)
        return result.text.strip()

    async def write_task(self, last_words: str) -> str:
        if task := await self.reply(f"{last_words}\n\n{_SUM_UP}".strip()):
            return task
        raise PermanentError("the assistant wrote no task; try /go again, or /play with your own words")
