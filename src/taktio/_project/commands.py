"""Running the commands that a project names. Gates of workflows and of loops all go through `run_command`."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from taktio import ops
from taktio import timeout as time_limit
from taktio._guard import Ends, Sandbox, child_environment, communicate, confined, sandbox_support

OUTPUT_BYTES = 1 << 20
_LOG_BYTES = 64 << 10

_REFUSED = re.compile(
    "Read-only file system|EROFS|Network is unreachable|ENETUNREACH|EAI_AGAIN|name resolution|resolve host"
)
_ADVICE = b"\n[It ran in the sandbox. The `sandbox` settings `write` and `network` let it do more.]\n"

_TOKEN = re.compile(
    r"""(?P<document> <<-?[ \t]*['"\\]?(?P<mark>[\w-]+) .*? \n\t*(?P=mark)$ )
      | (?P<blank> [ \t]+ | \\\n | \#[^\n]* )
      | ;; | && | \|\| | [;&|()\n]
      | (?: '[^']*' | "(?:\\.|[^"\\])*" | `[^`]*` | \$\{[^}]*\} | \$\(\(.*?\)\) | \\. | [<>]&
          | (?!<<-?[ \t]*['"\\]?[A-Za-z_])[^ \t\n;&|()] )+
      | .""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_READS_STATUS = re.compile(r"""\w+="?\$\?|(test|\[|if|case)\s.*\$\?""")
_CONTINUES = {"&&", "||", "|"}
_OPENS = {"if", "elif", "while", "until", "for", "case"}
_UNFINISHED = {"then", "else", "do", "in", "{", "(", "&", ";;"}


class CommandResult(Struct, frozen=True):
    """`failure` says why a command did not succeed. Long output keeps its start and its end."""

    failure: str | None
    output: str = ""
    errors: str = ""


class SandboxSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """A `Sandbox` as config.yaml and loop files give it. A lone true or false stands for `enabled`."""

    enabled: bool = True
    network: bool = False
    write: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()

    @classmethod
    def shorthand(cls, value: Any) -> dict[str, Any]:
        return asdict(value) if isinstance(value, Sandbox) else {"enabled": value}

    def __post_init__(self) -> None:
        if self.chosen() is None and self.hide:
            raise ValueError("nothing can be hidden without the sandbox; enable it, or remove `hide`")

    def chosen(self) -> Sandbox | None:
        sandbox = Sandbox(network=self.network, write=self.write, read=self.read, hide=self.hide)
        return sandbox if self.enabled else None


async def run_command(
    argv: Sequence[str],
    directory: str,
    env: Mapping[str, str],
    *,
    timeout: float | None,
    input: bytes = b"",
    output_bytes: int = OUTPUT_BYTES,
    sandbox: Sandbox | None = None,
    workspace: str | None = None,
) -> CommandResult:
    """Run `argv` in `env`. Only its exit status and its time decide, however much it prints.

    A `sandbox` confines it to `workspace`, which is `directory` by default.
    """
    if sandbox is not None and not sandbox_support().program:
        _warn_unconfined()
    stdout, stderr = Ends(output_bytes // 2), Ends(_LOG_BYTES // 2)
    try:
        with confined(argv, sandbox, workspace or directory, env, directory) as (argv, env):
            async with time_limit(timeout), await ops.Spawn(argv, cwd=directory, env=env) as process:
                status = await communicate(process, stdout, stderr, input)
        if status and sandbox and sandbox_support().program and _REFUSED.search(f"{stdout}{stderr}"):
            await stderr(_ADVICE)
        failure = f"exit code {status}" if status else None
    except TimeoutError:
        failure = f"it was killed after {timeout:g} s, its timeout"
    except OSError as error:
        failure = f"it could not start ({error})"
    return CommandResult(failure, str(stdout), str(stderr))


@cache
def _warn_unconfined() -> None:
    logging.getLogger("taktio").warning("gates run with no sandbox: %s", sandbox_support().detail)


async def run_gate(
    script: str,
    directory: str,
    variables: Mapping[str, str],
    *,
    timeout: float | None,
    sandbox: Sandbox | None = None,
    workspace: str | None = None,
) -> CommandResult:
    """Run a gate's script with both streams in `output`, and with `variables` but no provider's key."""
    argv, env = strict_shell(f"exec 2>&1; {script}"), {**child_environment(), **variables}
    return await run_command(
        argv, directory, env, timeout=timeout, output_bytes=_LOG_BYTES, sandbox=sandbox, workspace=workspace
    )


def strict_shell(script: str) -> tuple[str, ...]:
    """The arguments that run `script` so that it fails as soon as one of its commands does.

    `sh -e` alone goes on after `cd gone && make test` and after `! grep TODO`, so those are made to count.
    It also stops before a command can look at `$?`, so a command whose status is tested next is spared.
    """
    commands: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(script):
        if token[0] not in ("\n", ";"):
            commands[-1] += [] if token["blank"] else [token]
        elif commands[-1] and commands[-1][-1][0] not in _CONTINUES:
            commands.append([])
    parts, start = list[str](), 0
    for command, following in pairwise(commands):
        words = [token[0] for token in command]
        if not following or _OPENS.intersection(words) or words[-1] in _UNFINISHED or command[-1]["document"]:
            continue
        if words[-1] == ")" and (words.count(")") > words.count("(") or words[-2:] == ["(", ")"]):
            continue  # A pattern of `case`, or the head of a function.
        is_read = _READS_STATUS.match(script, following[0].start(), following[-1].end())
        if is_read or "&&" in words or words[0] == "!":
            parts += script[start : command[-1].end()], " && :" if is_read else " || (exit $?)"
            start = command[-1].end()
    return "/bin/sh", "-ec", "".join([*parts, script[start:]])
