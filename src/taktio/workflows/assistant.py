"""The conversation before a run, in which a request becomes a task."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from taktio._guard import redact
from taktio._project import HOME, Place, make_home, read_text, write_private
from taktio.agents import Agent, Message, PermanentError, Provider

from .engine.calls import READING_TOOLS
from .engine.state import ChatHistory
from .format.model import AgentStep, Workflow
from .format.settings import Settings, choose_assistant
from .providers import ConfiguredProvider, check_choice, options_of
from .scenario import ASSISTANT, ScenarioProvider, read_scenario, take

__all__ = ["Assistant"]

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


class _SavedChat(msgspec.Struct):
    provider: str
    session: str | None
    turns: list[tuple[Literal["user", "assistant"], str]]


class Assistant:
    """With `goes_on`, it takes up the project's last conversation."""

    def __init__(self, workflow: Workflow, settings: Settings, *, goes_on: bool = False) -> None:
        self.calls = 0
        self._directory = settings.project_dir
        self._programs = settings.cli_paths
        self._choice = choose_assistant(settings)
        check_choice(self._choice, Place("the assistant"))
        self._scenario = read_scenario() if self._choice.provider == "mock" else None
        self._file = Path(settings.project_dir, HOME, "conversation.json")
        self.history = self._last_conversation() if goes_on else ChatHistory()
        manner = _MANNERS.get(workflow.interactive_mode, _MANNERS["assistant"])
        self._system = f"{_ROLE.format(name=workflow.name)} {manner}"
        first = workflow.step(workflow.initial_step)
        if workflow.interactive_mode == "persona" and isinstance(first, AgentStep) and first.persona:
            self._system = f"{first.persona.text}\n\n{self._system}"
        for name in settings.assistant_files:
            self._system += f"\n\n## {name}\n{read_text(Path(settings.project_dir, name))}"

    def _last_conversation(self) -> ChatHistory:
        try:
            saved = msgspec.json.decode(self._file.read_bytes(), type=_SavedChat)
        except (FileNotFoundError, msgspec.DecodeError):
            raise ValueError(
                "this project has no conversation to continue; leave out -c to start one"
            ) from None
        messages = tuple(Message(role, text) for role, text in saved.turns)
        return ChatHistory(messages, saved.session if saved.provider == self._choice.provider else None)

    def _save(self) -> None:
        """Only what was said. What tools have read is not kept."""
        spoken = (each for each in self.history.messages if each.role != "tool" and not each.tool_calls)
        turns: Any = [(each.role, redact(each.content)) for each in spoken]
        make_home(self._directory)
        write_private(
            self._file, msgspec.json.encode(_SavedChat(self._choice.provider, self.history.id, turns))
        )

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
            **options_of(self._choice).for_agent(),
        )
        result = await agent.run(message, history=self.history.messages, conversation=self.history.id)
        self.history = ChatHistory(result.messages, result.conversation)
        self._save()
        return result.text.strip()

    async def write_task(self, last_words: str) -> str:
        if task := await self.reply(f"{last_words}\n\n{_SUM_UP}".strip()):
            return task
        raise PermanentError("the assistant wrote no task; try /go again, or /play with your own words")
