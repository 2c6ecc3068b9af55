"""Options that many commands share, and the one way to the store."""

from __future__ import annotations

import os
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from taktio.cli.exits import CommandError

if TYPE_CHECKING:
    from taktio.durable import BaseStore


def count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_store(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--store", metavar="FILE", help="where runs are kept (default: $TAKTIO_STORE, or .taktio/runs.db)"
    )
    add_temporal(parser)


def add_temporal(parser: ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Temporal", "TLS and the API key come from the SDK's TEMPORAL_ settings."
    )
    group.add_argument("--temporal", metavar="ADDRESS", help="keep runs there (default: $TAKTIO_TEMPORAL)")
    group.add_argument("--namespace", metavar="NAME", help="default: $TEMPORAL_NAMESPACE, or default")
    group.add_argument("--task-queue", metavar="NAME", help="default: $TEMPORAL_TASK_QUEUE, or taktio")


def temporal_address(arguments: Namespace) -> str | None:
    """None if runs are kept in a file. An option outranks a setting."""
    address, file = getattr(arguments, "temporal", None), getattr(arguments, "store", None)
    if address and file:
        raise CommandError("runs are kept in a file or on Temporal; pass --store or --temporal, not both")
    return address or (None if file else os.environ.get("TAKTIO_TEMPORAL")) or None


def has_store(arguments: Namespace) -> bool:
    return temporal_address(arguments) is not None or store_path(arguments).exists()


def store_path(arguments: Namespace) -> Path:
    from taktio.durable import sqlite

    return Path(arguments.store or sqlite.store_path()).expanduser()


def open_store(arguments: Namespace, *, create: bool = False) -> BaseStore:
    """The store that the options name. Only commands that start runs may `create` it."""
    from taktio.durable import Store

    if address := temporal_address(arguments):
        from taktio.temporal import TemporalStore

        return TemporalStore(address, namespace=arguments.namespace, task_queue=arguments.task_queue)
    if getattr(arguments, "namespace", None) or getattr(arguments, "task_queue", None):
        raise CommandError("--namespace and --task-queue are for Temporal; add --temporal ADDRESS")
    path = store_path(arguments)
    if not create and not path.exists():
        raise CommandError(f"there is no store at {path}; name one with --store or TAKTIO_STORE")
    return Store(path, create=create)


def options_naming(store: BaseStore) -> list[str]:
    """The options by which another command finds `store`: none, if it is the usual one."""
    if address := getattr(store, "address", None):
        options = ["--temporal", address]
        for name, usual in ("namespace", "default"), ("task_queue", "taktio"):
            if (value := getattr(store, name)) != usual:
                options += [f"--{name.replace('_', '-')}", value]
        return options
    unsaid = Namespace(store=None)
    is_usual = not temporal_address(unsaid) and store.path == os.path.realpath(store_path(unsaid))
    return [] if is_usual else ["--store", store.path]


def command_line(arguments: Namespace, command: str, *words: str) -> str:
    """A command on the same store, quoted so that it can be pasted into a shell."""
    names = filter(vars(arguments).get, ("store", "temporal", "namespace", "task_queue"))
    store = [f"--{name.replace('_', '-')}={getattr(arguments, name)}" for name in names]
    dashed = any(word.startswith("-") for word in words)
    return shlex.join(["taktio", *command.split(), *([*store, "--", *words] if dashed else [*words, *store])])


def budget_option(exceeded: object) -> str:
    """What lets a run go on past the cap that stopped it. No figure would do for a price that is unknown."""
    amount = "none" if "whose price is unknown" in str(exceeded) else "N"
    return f"--budget {getattr(exceeded, 'limit', '') or 'CAP'}={amount}"
