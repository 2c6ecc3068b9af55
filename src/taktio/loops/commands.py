"""Running a loop's commands and functions. An item reaches a command as input, variables and files only."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from taktio import durable
from taktio._guard import Sandbox, child_environment, redact
from taktio._project import run_command
from taktio.loops.definition import Argv, Loop
from taktio.loops.records import LoopError, WorkFailed, as_text

LOGGER = logging.getLogger("taktio.loops")
EVIDENCE_CHARACTERS = 8000
_VARIABLE_BYTES = 32_000
_VARIABLES_BYTES = 128_000  # Well within what `exec` takes.


async def execute(
    loop: Loop,
    argv: Argv,
    cwd: str,
    variables: dict[str, str],
    input: bytes,
    timeout: float | None,
    *,
    trusted: bool = True,
    sandbox: Sandbox | None = None,
) -> str:
    """A command's output. Raises `WorkFailed`, with both its streams, unless it exits with 0."""
    done = await run_command(
        argv,
        cwd,
        environment(loop, trusted=trusted) | variables,
        timeout=timeout,
        input=input,
        sandbox=sandbox,
    )
    if done.failure is None:
        return redact(done.output)
    said = (clip(redact(stream)).rstrip() for stream in (done.output, done.errors))
    raise WorkFailed("\n".join(filter(None, (done.failure, *said))))


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """A plain function on a thread, or an async one in place. The step around it decides on repeats."""
    try:
        return await durable.step(function, *args, idempotent=True).perform()
    except SystemExit as exit:
        raise WorkFailed(f"it called sys.exit({exit.code!r})") from None


def environment(loop: Loop, *, trusted: bool = True) -> dict[str, str]:
    """This process's, less providers' keys and the loop's secrets, unless `allow.env` names them.

    A command that is not `trusted`, as it runs an agent's code, gets no secret of any other kind either.
    """
    env = {k: v for k, v in child_environment(trusted=trusted).items() if not k.startswith("ITEM_")}
    env |= {name: os.environ[name] for name in loop.allow.env if name in os.environ}
    return env | {"TAKTIO_LOOP": loop.name, "TAKTIO_LOOP_DIR": loop.folder}


def item_variables(item: Mapping[str, Any]) -> dict[str, str]:
    """`ITEM_FIELD` for each plain field that fits."""
    variables: dict[str, str] = {}
    room = _VARIABLES_BYTES
    for field, value in item.items():
        if isinstance(value, (str, int, float)):
            name = f"ITEM_{re.sub('[^A-Z0-9]', '_', field.upper())}"
            text = value if isinstance(value, str) else as_text(value)
            size = len(name) + len(text.encode()) + 16
            if "\0" not in text and size <= min(room, _VARIABLE_BYTES):
                variables.setdefault(name, text)
                room -= size
    return variables


def secret(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise LoopError(f"the loop needs a secret in the variable {name}, which is not set; export it")
    return value


def fenced(text: str, language: str = "") -> str:
    """In a Markdown fence that the text cannot close."""
    fence = "`" * (1 + max(map(len, re.findall("``+", text)), default=2))
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def clip(text: str, length: int = EVIDENCE_CHARACTERS) -> str:
    """Keeps more of the end, where tools say what failed."""
    if len(text) <= length:
        return text
    return (
        f"{text[: length // 4]}\n[{len(text) - length} characters left out]\n{text[length // 4 - length :]}"
    )


def log(loop: Loop, text: str) -> None:
    if LOGGER.isEnabledFor(logging.INFO):
        LOGGER.info("%s: %s", loop.name, redact(text))
