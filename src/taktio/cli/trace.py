"""`trace`: a stored run, or a token log, as a timeline."""

from __future__ import annotations

import os
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from taktio import observe
from taktio.cli.exits import CommandError
from taktio.cli.options import add_json, add_store, open_store
from taktio.cli.reading import result_of
from taktio.cli.terminal import print_json, say
from taktio.durable import RunInfo, StepInfo
from taktio.durable.run import FINAL
from taktio.observe.spans import Span, Status

_KINDS = {
    "ask": "model",
    "tool": "tool",
    "http": "http",
    "run": "process",
    "approval": "approval",
    "sleep": "wait",
}
_STATUSES: dict[str, Status] = {"ok": "ok", "error": "failed", "cancelled": "cancelled"}


def configure(command: str, parser: ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("run_id", metavar="RUN", nargs="?")
    source.add_argument("--log", metavar="FILE", help="draw a token log in place of a stored run")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: RUN.html; - for standard output")
    parser.add_argument(
        "--all", action="store_true", help="include inner reads and writes, and unspent timers"
    )
    add_store(parser)
    add_json(parser)
    parser.set_defaults(run=trace)


def trace(arguments: Namespace) -> None:
    if arguments.log is not None:
        title, status = Path(arguments.log).stem, ""
        spans = observe.read_log(arguments.log, everything=arguments.all)
    else:
        with open_store(arguments) as store:
            run, steps = store.status(arguments.run_id), store.history(arguments.run_id)
        title, status = run.id, run.status
        spans = [_span(run, step) for step in steps if arguments.all or not _is_bookkeeping(step)]
    page = observe.timeline(spans, title=title, status=status).encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(arguments.output or _file_name(title))
    _write(path, page)
    if arguments.json:
        print_json({"file": str(path), "spans": len(spans)})
    else:
        say(f"Wrote {path}; open it in a browser.")


def _is_bookkeeping(step: StepInfo) -> bool:
    """Readings of the clock, and the timers of timeouts that did not run out."""
    return step.kind in ("now", "random") or (
        step.kind == "sleep" and step.outcome == "cancelled" and bool(step.branch)
    )


def _span(run: RunInfo, step: StepInfo) -> Span:
    waits = run.status == "running" or (step.kind in ("approval", "sleep") and run.status not in FINAL)
    end = step.ended or (time.time() if waits else run.updated)
    return Span(
        name=step.label,
        start=step.started,
        end=max(step.started, end),
        kind=_KINDS.get(step.kind, "step"),
        branch=".".join(map(str, step.branch)),
        status=_STATUSES.get(step.outcome, "unfinished"),
        attempt=step.attempt,
        tokens=step.tokens,
        cost=step.cost,
        detail=result_of(step),
    )


def _file_name(title: str) -> str:
    """A run's id may hold slashes, and must not choose the folder."""
    return (re.sub(r"[^\w.-]+", "-", title).strip(".-")[:60] or "run") + ".html"


def _write(path: Path, page: bytes) -> None:
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as existing:
            if b'<meta name="generator" content="taktio">' not in existing.read(500):
                raise CommandError(f"{path} exists, and is not a timeline; name another file with -o")
    # It quotes results, so it is as private as the store.
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(page)
