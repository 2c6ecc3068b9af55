"""The conversation that turns a request into a task."""

from collections.abc import Awaitable
from contextlib import nullcontext

from taktio import Exec
from taktio.agents import ModelError
from taktio.cli.terminal import complain, one_line, tell
from taktio.cli.workflows.view import at_terminal, choose, read_line
from taktio.workflows.assistant import Assistant
from taktio.workflows.format import Settings, Workflow, list_workflows

_HELP = """\
/go [last words]  have the assistant write up the task, and go on with it
/play TASK        go on with exactly these words
/cancel           leave, as Ctrl-D does"""


def choose_workflow(settings: Settings) -> str | None:
    if not at_terminal():
        return "default"
    from shutil import get_terminal_size

    listings = list_workflows(settings)
    listings.sort(
        key=lambda each: (not each.file.startswith(f"{settings.project_dir}/.takt/"), each.name != "default")
    )
    width = max((len(each.name) for each in listings), default=0)
    room = max(20, get_terminal_size().columns - width - 7)
    for number, each in enumerate(listings, 1):
        tell(f"{number:>3}  {each.name:<{width}}  {one_line(each.description, room)}")
    names = [each.name for each in listings]
    return choose("Workflow", names, "default" if "default" in names else None)


class Chat:
    def __init__(
        self, workflow: Workflow, settings: Settings, opening: str = "", *, goes_on: bool = False
    ) -> None:
        self.assistant = Assistant(workflow, settings, goes_on=goes_on)
        self._mode = workflow.interactive_mode
        self._typed = [opening] if opening else []
        self._unsent = ""  # What the assistant failed to answer goes along with the next message.
        self._has_begun = goes_on
        for message in self.assistant.history.messages[-1:]:
            tell(f"The conversation ended with:\n\n{message.content}\n")
        chatty = self._mode not in ("passthrough", "quiet")
        tell("What should be done?" + " Talk it over, then type /go. /help lists the commands." * chatty)

    def task(self) -> str | None:
        """Talk until there is a task. None if the person leaves."""
        while (typed := self._typed.pop() if self._typed else read_line("> ")) is not None:
            command, _, rest = typed.partition(" ")
            if command in ("/cancel", "/exit", "/quit"):
                break
            if task := self._hear(command, rest.strip(), typed):
                return task
        return None

    def _hear(self, command: str, rest: str, typed: str) -> str | None:
        if command == "/play" and rest:
            return rest
        if command == "/go":
            return self._write_up(rest)
        if command.startswith("/") and command[1:].isalpha():
            tell(_HELP)
        elif typed and self._mode == "passthrough":
            return typed
        elif typed.endswith(" /go") or (typed and self._mode == "quiet"):
            return self._write_up(typed.removesuffix(" /go"))
        elif typed and (reply := self._wait_for(self.assistant.reply(self._with_unsent(typed)))):
            tell(f"\n{reply}\n")
        return None

    def _write_up(self, last_words: str) -> str | None:
        if not (self._has_begun or last_words):
            tell("Say what should be done first.")
            return None
        task = self._wait_for(self.assistant.write_task(self._with_unsent(last_words)))
        if task:
            tell(f"\n{task}\n")
        return task

    def _with_unsent(self, message: str) -> str:
        self._has_begun = True
        self._unsent = f"{self._unsent}\n\n{message}".strip()
        return self._unsent

    def _wait_for(self, reply: Awaitable[str]) -> str | None:
        from rich.console import Console

        try:
            with Console(stderr=True).status("thinking") if at_terminal() else nullcontext():
                text = Exec(reply)
        except ModelError as error:
            if not at_terminal():
                raise
            complain(error)
            return None
        self._unsent = ""
        return text
