"""The `taktio` command: the table of commands, and the way from a command line to an exit code.

Only the module of the command that was asked for is imported. It defines
`configure(command, parser)`, which adds the arguments and calls `parser.set_defaults(run=function)`.
That function takes the parsed arguments, and returns an exit code or None for success.
"""

from __future__ import annotations

import os
import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.terminal import complain

__all__ = ["main"]

BARE = ""  # `taktio` alone, or with options only.

# Heading -> command -> (module under taktio.cli, summary)
GROUPS = {
    "Workflows": {
        "add": ("workflows", "Queue a task"),
        "run": ("workflows", "Run the queued tasks, each in its own worktree"),
        "watch": ("workflows", "Run tasks as they are queued"),
        "list": ("workflows", "List tasks; diff, try, merge, sync, instruct, retry or delete one"),
        "exec": ("workflows", "Run a task with no workflow file"),
        "workflow": ("workflows", "Create, check or draw a workflow"),
        "eject": ("workflows", "Copy a bundled workflow, to change it"),
        "catalog": ("workflows", "List the personas, policies and other facets"),
        "prompt": ("workflows", "Print the prompts that a workflow would send"),
    },
    "Runs": {
        "runs": ("reading", "List runs, newest first"),
        "show": ("reading", "Show a run: its state, what it waits for, and its steps"),
        "trace": ("trace", "Write the timeline of a run or a token log, as one HTML file"),
        "approve": ("steering", "Answer yes to what a run has asked"),
        "deny": ("steering", "Answer no to what a run has asked"),
        "resolve": ("steering", "Say what became of an effect that a crash interrupted"),
        "stop": ("steering", "Stop a run, and its tools with it"),
        "resume": ("steering", "Continue a run in this process"),
        "check": ("check", "Replay the open runs against the present code, performing nothing"),
        "prune": ("steering", "Delete finished runs"),
    },
    "More": {
        "loop": ("loops", "Check, run or serve a recurring loop"),
        "worker": ("worker", "Serve runs from Temporal"),
        "doctor": ("doctor", "Check this machine, and the store"),
    },
}
COMMANDS = {
    BARE: ("workflows", "Run AI agents under a workflow. With no task, opens a conversation"),
    **{name: entry for group in GROUPS.values() for name, entry in group.items()},
}


class Parser(ArgumentParser):
    def __init__(self, *args: Any, **options: Any) -> None:
        # An abbreviation that works today would break when an option is added.
        super().__init__(*args, **{"allow_abbrev": False, **options})

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `taktio` command, and return its exit code."""
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        complain("interrupted")
        return exits.INTERRUPTED
    except BrokenPipeError:  # As under `| head`. Python would flush again at exit, and say so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return exits.PIPE_CLOSED
    except Exception as error:
        if os.environ.get("TAKTIO_DEBUG"):
            raise
        complain(explain(error))
        return error.code if isinstance(error, CommandError) else exits.FAILED
    return code or exits.OK


def explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    speaks_for_itself = isinstance(error, ValueError | OSError | ImportError) or type(
        error
    ).__module__.startswith("taktio")
    if speaks_for_itself and str(error):
        return str(error)
    return f"{type(error).__name__}: {error} (set TAKTIO_DEBUG=1 for the traceback)"


def _run(argv: list[str]) -> int | None:
    if argv[:1] == ["help"]:
        argv = [*argv[1:], "--help"]
    if argv in (["--version"], ["version"]):
        from importlib.metadata import version

        print("taktio", version("taktio"))
        return exits.OK
    command = argv.pop(0) if argv and _is_word(argv[0]) else BARE
    if command not in COMMANDS:
        raise _unknown(command, argv)
    module, summary = COMMANDS[command]
    parser = Parser(
        prog=f"taktio {command}".strip(),
        description=f"{summary}.",
        epilog=_overview() if command == BARE else None,
        formatter_class=RawDescriptionHelpFormatter,
    )
    import_module(f"taktio.cli.{module}").configure(command, parser)
    arguments, others = parser.parse_known_args(argv)
    if others:
        raise _unrecognized(parser, command, others)
    return arguments.run(arguments)  # type: ignore[no-any-return]


def _is_word(argument: str) -> bool:
    """Whether this could be a command's name, as options, "#12" and "fix the build" could not."""
    return argument.isascii() and argument.isalpha()


def _unknown(command: str, rest: list[str]) -> CommandError:
    if close := _closest(command, COMMANDS):
        advice = f"did you mean `taktio {close}`?"
    else:
        advice = 'to run a task, write `taktio -t "the task"`' if rest else "see `taktio --help`"
    return CommandError(f"there is no command {command!r}; {advice}")


def _unrecognized(parser: Parser, command: str, others: list[str]) -> CommandError:
    advice = f"see `{parser.prog} --help`"
    options = re.findall(r"--[a-z-]+", parser.format_help())
    if command == "run" and not others[0].startswith("--"):
        advice = "`taktio run` runs the queue; for one task, write `taktio -w WORKFLOW -t TASK`"
    elif close := _closest(others[0].partition("=")[0], options, cutoff=0.8):
        advice = f"did you mean {close}?"
    return CommandError(f"unrecognized arguments: {' '.join(others)}; {advice}")


def _closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word.lower(), sorted(set(known) - {word}), 1, cutoff)), None)


def _overview() -> str:
    lines = []
    for heading, group in GROUPS.items():
        lines += [f"{heading}:", *(f"  {name:<10}{summary}" for name, (_, summary) in group.items()), ""]
    return "\n".join([*lines, "`taktio COMMAND --help` says more, and `taktio --version` which this is."])
