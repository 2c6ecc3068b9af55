"""The `mock` provider: takt's scenario files, as named by TAKT_MOCK_SCENARIO.

The program takes each entry from the scenario itself and hands it to the call, so a replayed run has used
up the same entries as the one that was killed.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from taktio import Event, ops
from taktio._project import Place, mock_logs, read_text, refusal
from taktio.agents import Ask, InvalidOutput, PermanentError, Provider, RateLimited, Reply

__all__ = ["ScenarioEntry", "ScenarioProvider", "read_scenario"]

ASSISTANT = "interactive"  # The persona of the conversation before a run.
_SHAPE = 'Write a JSON array such as [{"persona": "coder", "content": "done"}].'


class FileWrite(Struct, frozen=True):
    path: str
    content: str

    def __post_init__(self) -> None:
        if os.path.isabs(self.path) or ".." in Path(self.path).parts:
            raise ValueError(f"{self.path!r} is outside the working directory; use a relative path")


class Chunk(Struct, frozen=True):
    text: str
    delay_ms: Annotated[float, Meta(ge=0)] = 0


class ScenarioEntry(Struct, frozen=True, omit_defaults=True):
    content: str
    persona: str | None = None
    status: Literal["done", "blocked", "error", "rate_limited"] = "done"
    structured_output: Any = None
    error: str | None = None
    delay_ms: Annotated[float, Meta(ge=0)] = 0
    wait_for_abort: bool = False
    file_writes: tuple[FileWrite, ...] = ()
    text_chunks: tuple[Chunk | str, ...] = ()


class Blocked(PermanentError):
    """The agent says that it cannot go on without a person."""


def read_scenario() -> list[ScenarioEntry]:
    if not (path := os.environ.get("TAKT_MOCK_SCENARIO")):
        return []
    if not os.path.exists(path):
        raise refusal(Place(path), "there is no such file", "Correct TAKT_MOCK_SCENARIO, or unset it.")
    try:
        return msgspec.json.decode(read_text(Path(path)), type=list[ScenarioEntry])
    except (msgspec.DecodeError, RecursionError) as error:
        raise refusal(Place(path), f"this is not a mock scenario: {error}", _SHAPE) from None


def take(entries: list[ScenarioEntry], caller: str) -> ScenarioEntry:
    """Remove and return the caller's first entry, or else the first that is for anyone."""
    for persona in (caller, None):
        for index, entry in enumerate(entries):
            if entry.persona == persona:
                return entries.pop(index)
    return ScenarioEntry(f"Mock reply for {caller}.")


class ScenarioProvider(Provider):
    """Plays one entry. It uses no thread, so that sub-steps reach their judges in file order."""

    name = "mock"

    def __init__(self, entry: ScenarioEntry, directory: str, model: str | None = None) -> None:
        self.entry = entry
        self.directory = directory
        self.model = model or "mock"

    async def reply(self, ask: Ask[Any]) -> Reply[Any]:
        entry = self.entry
        calls, prompts = mock_logs()
        who = {"provider": "mock", "personaName": ask.name, "model": self.model}
        _log(calls, {"event": "start", **who})
        _log(prompts, {**who, "systemPrompt": ask.system, "prompt": ask.messages[-1].content})
        await self._take_time(ask)
        for write in entry.file_writes:
            (path := Path(self.directory, write.path)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(write.content.encode())
        _log(calls, {"event": "complete", **who, "status": entry.status})
        if entry.status != "done":
            kind = {"blocked": Blocked, "error": PermanentError, "rate_limited": RateLimited}[entry.status]
            raise kind(entry.error or entry.content or entry.status)
        return Reply(entry.content, entry.structured_output, model=self.model)

    def require_output(self) -> None:
        """For a step with a schema, takt's mock does not read JSON from `content`."""
        if self.entry.structured_output is None:
            error = InvalidOutput("the scenario's entry has no `structured_output`; put the object there")
            error.text = self.entry.content
            raise error

    async def _take_time(self, ask: Ask[Any]) -> None:
        if self.entry.wait_for_abort:
            await Event().wait()
        if self.entry.delay_ms:
            await ops.Sleep(self.entry.delay_ms / 1000)
        for chunk in self.entry.text_chunks or (self.entry.content,):
            if isinstance(chunk, Chunk):
                await ops.Sleep(chunk.delay_ms / 1000)
            await ask.emit(chunk.text if isinstance(chunk, Chunk) else chunk)


def _log(path: str | None, record: dict[str, Any]) -> None:
    if path:
        with open(path, "ab", buffering=0) as file:
            file.write(msgspec.json.encode(record) + b"\n")
