"""Options that many commands share, and the one way to the store."""

from __future__ import annotations

import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from taktio.cli.exits import CommandError

if TYPE_CHECKING:
    from taktio.durable import Store

DEFAULT_STORE = ".taktio/runs.db"


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_store(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--store", metavar="FILE", help=f"where runs are kept (default: $TAKTIO_STORE, or {DEFAULT_STORE})"
    )


def store_path(arguments: Namespace) -> Path:
    return Path(arguments.store or os.environ.get("TAKTIO_STORE") or DEFAULT_STORE).expanduser()


def open_store(arguments: Namespace, *, create: bool = False) -> Store:
    """The store that the options name. Only commands that start runs may `create` it."""
    from taktio.durable import Store

    path = store_path(arguments)
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        raise CommandError(f"there is no store at {path}; name one with --store or TAKTIO_STORE")
    return Store(path, create=create)


def command_line(arguments: Namespace, command: str, *words: str) -> str:
    """A command on the same store, quoted so that it can be pasted into a shell."""
    store = [f"--store={arguments.store}"] if arguments.store else []
    dashed = any(word.startswith("-") for word in words)
    return shlex.join(["taktio", *command.split(), *([*store, "--", *words] if dashed else [*words, *store])])
