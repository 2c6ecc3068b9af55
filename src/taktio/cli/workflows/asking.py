"""Reading what a person types. Questions go to standard error, so that standard output stays data."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from taktio.cli.terminal import one_line, tell


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def read_line(prompt: str) -> str | None:
    """None at the end of input. A paste of many lines comes as one."""
    if not (at_terminal() and sys.stdout.isatty()):
        print(prompt if at_terminal() else "", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        return line.removeprefix("\ufeff").strip() if line else None
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")
    try:
        return input(prompt).strip()
    except EOFError:
        tell()
        return None


def choose(question: str, options: Sequence[str], default: str | None = None) -> str | None:
    """An option by its number, its name or the start of that. None at the end of input."""
    while (
        typed := read_line(f"{one_line(question)}{f' [{one_line(default)}]' if default else ''}: ")
    ) is not None:
        if not typed:
            return default
        if typed.isdecimal() and len(typed) < 9 and 1 <= int(typed) <= len(options):
            return options[int(typed) - 1]
        fitting = [name for name in options if name.lower().startswith(typed.lower())]
        if typed in options or len(fitting) == 1:
            return typed if typed in options else fitting[0]
        tell(f"Type one of: {', '.join(options)}")
    return None
