"""`check`: whether the open runs could go on under the present code."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from tempfile import TemporaryDirectory
from typing import Any

from taktio.cli import exits
from taktio.cli.options import add_json, add_store, open_store, store_path, temporal_address
from taktio.cli.terminal import one_line, print_json, say
from taktio.durable import BaseStore, RunInfo, Store, StoreError
from taktio.durable.run import FINAL, FORMAT


def configure(command: str, parser: ArgumentParser) -> None:
    parser.add_argument("run_ids", nargs="*", metavar="RUN", help="default: every run that has not ended")
    add_store(parser)
    add_json(parser)
    parser.set_defaults(run=check)


def check(arguments: Namespace) -> int:
    sys.path.insert(0, os.getcwd())  # Before the place where a run began, which has the old code.
    with _unmigrated(arguments) as store, redirect_stdout(sys.stderr):  # The programs may print.
        runs = list(map(store.status, arguments.run_ids)) or store.runs()
        results = [asyncio.run(_result(store, run)) for run in runs if run.status not in FINAL]
    failed = sum(result["problem"] is not None for result in results)
    if arguments.json:
        print_json({"runs": results})
    elif results:
        for result in results:
            verdict = result["problem"] or f"ok, with {result['file']}"
            say(f"{result['id']}: {one_line(verdict, 1000)}")
        say(f"{len(results) - failed} of {len(results)} can go on. The code inside their steps was not run.")
    else:
        say("No run is open.")
    return exits.FAILED if failed else exits.OK


async def _result(store: BaseStore, run: RunInfo) -> dict[str, Any]:
    """This is async so that a script with no guard on its `Exec` or `asyncio.run` is refused, and not run."""
    file = problem = None
    try:
        file = store.check(run.id)
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}"
    return {"id": run.id, "function": run.function, "file": file, "problem": problem}


@contextmanager
def _unmigrated(arguments: Namespace) -> Iterator[BaseStore]:
    """A store of an earlier format is copied, since the release that is still deployed must go on with it."""
    path = store_path(arguments)
    with TemporaryDirectory() as folder:
        copy = os.path.join(folder, path.name)
        if not temporal_address(arguments):
            uri = f"{path.absolute().as_uri()}?mode=ro"
            with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as db:  # `Store` says why.
                if 0 < db.execute("PRAGMA user_version").fetchone()[0] < FORMAT:
                    _copy(db, copy)
        with Store(copy) if os.path.exists(copy) else open_store(arguments) as store:
            yield store


def _copy(db: sqlite3.Connection, path: str) -> None:
    try:
        db.execute("VACUUM INTO ?", (path,))
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy the store to {path} ({error}); give TMPDIR enough room") from error
