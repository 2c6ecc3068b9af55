"""Running the commands that a project names. Gates of workflows and of loops all go through `run_command`."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from taktio import ops
from taktio import timeout as time_limit
from taktio._guard import Ends, Sandbox, communicate, confined, sandbox_support

from .document import Place, refusal

OUTPUT_BYTES = 1 << 20
LOG_BYTES = 64 << 10

_REFUSED = re.compile(
    "Read-only file system|EROFS|Network is unreachable|ENETUNREACH|EAI_AGAIN|name resolution|resolve host"
)
_ADVICE = b"\n[It ran in the sandbox. The `sandbox` settings `write` and `network` let it do more.]\n"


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


def check_sandbox(
    sandbox: Sandbox | None, command: str, place: Place, *, is_untrusted: bool, setting: str = ""
) -> None:
    """Raises `WorkflowError` if `command` needs a sandbox that this machine cannot give.

    It does if it `is_untrusted`, as it would run a model's or a stranger's code, or if paths are to be hidden
    from it. `setting` is where the user would switch the sandbox off, if not in config.yaml.
    """
    if sandbox is None or not (is_untrusted or sandbox.hide) or (support := sandbox_support()).program:
        return
    risk = "run code that you did not write" if is_untrusted else f"be able to read {', '.join(sandbox.hide)}"
    setting = setting or "`sandbox: false` in .takt/config.yaml, or TAKT_SANDBOX=false"
    cause = f"{command} would {risk}, and this machine has no sandbox: {support.detail}"
    raise refusal(place, cause, f"To run it unconfined, with all your rights, set {setting}.")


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

    A `sandbox` confines it to `workspace`, which is `directory` by default. On a machine that has none it
    runs all the same, so call `check_sandbox` before the work begins.
    """
    if sandbox is not None and not sandbox_support().program:
        _warn_unconfined()
    stdout, stderr = Ends(output_bytes // 2), Ends(LOG_BYTES // 2)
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
