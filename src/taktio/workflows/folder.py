"""A run's folder: the log, the transcript, the reports, and meta.json.

The journal is the truth, and these files are for people and agents. The program gathers what is new and
writes it in one step, just before it waits for anything. That step is told where each growing file ended,
so writing a batch again after a crash doubles nothing.
"""

import os
import re
import shutil
import time
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from taktio import Lock, Op, durable, ops
from taktio._project import HOME, Protection, make_home, safe_name, write_private

from .format.lookup import report_path
from .protection import ProtectedFiles, protection_of
from .records import VERSION, Abort, Unreadable, check_version

__all__ = ["EventsLogged", "LogEvent", "new_run_id", "read_log", "run_folder"]

LogEvent = dict[str, Any]


@dataclass(frozen=True)
class EventsLogged(Op[None]):
    """Events have been logged. Handle this outside the run to follow it; a replay announces nothing."""

    events: list[LogEvent]

    async def perform(self) -> None:
        pass


class Batch(Struct, omit_defaults=True):
    events: list[LogEvent] = []
    transcript: list[str] = []
    files: list[tuple[str, str, str]] = []  # Subfolder, name and text.
    meta: dict[str, Any] | None = None
    check: ProtectedFiles | None = None
    outdated: list[tuple[str, str]] = []  # Reports, by subfolder and name.


class RunFolder:
    """`path` is in the project. Agents read `nearby`, a copy, when they are confined to somewhere else."""

    def __init__(self, path: str) -> None:
        self.path = self.nearby = path
        self._batch = Batch()
        self._ends = [0, 0]
        self._writing = Lock()

    def log(self, kind: str, **fields: Any) -> None:
        self._batch.events.append({"type": kind, **fields})

    def transcribe(self, heading: str, text: str) -> None:
        self._batch.transcript.append(f"{heading}\n\n{text}\n\n" if text else f"{heading}\n\n")

    def save(self, subfolder: str, name: str, text: str) -> str:
        """Returns the path at which agents will find it."""
        self._batch.files.append((subfolder, name, text))
        return f"{self.nearby}/{subfolder}/{name}"

    def outdate(self, subfolder: str, name: str) -> None:
        """Move a report, if there is one, to where nobody takes it for current."""
        self._batch.outdated.append((subfolder, name))

    def check(self, files: ProtectedFiles | None) -> None:
        """Have the next flush put these back, and raise `Abort` if it had to. That saves a step's commit."""
        self._batch.check = files

    def describe(self, **meta: Any) -> None:
        self._batch.meta = meta

    async def flush(self) -> None:
        async with self._writing:
            batch, self._batch = self._batch, Batch()
            if batch != self._batch:
                arguments = self.path, self.nearby, self._ends, batch
                written = await durable.step(write_folder, *arguments, idempotent=True)
                self._ends, was_rewritten = written[:2], any(written[2:])
                if was_rewritten:
                    raise Abort("edit_forbidden", "protected files were changed")


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]


def run_folder(project_dir: str, run_id: str) -> str:
    is_plain = re.fullmatch(r"\w[\w.-]{0,79}", run_id)
    return f"{project_dir}/{HOME}/runs/{run_id if is_plain else f'{safe_name(run_id)}-{digest(run_id)}'}"


def project_of(run_id: str, *candidates: str) -> str | None:
    """Where a run's project is now: the first of `candidates` that holds its folder."""
    return next(
        (each for each in map(os.path.abspath, candidates) if os.path.isdir(run_folder(each, run_id))), None
    )


def new_run_id(task: str) -> str:
    parts = time.strftime("%Y%m%d-%H%M%S"), safe_name(task, 24), os.urandom(2).hex()
    return "-".join(filter(None, parts))


def copy_nearby(folder: str, directory: str) -> None:
    """Put a copy of the run's folder where an agent that is confined to `directory` can read it."""
    make_home(directory)
    copy_readable(folder, nearby_folder(folder, directory))


def nearby_folder(folder: str, directory: str) -> str:
    return f"{directory}/{HOME}/runs/{os.path.basename(folder)}"


def copy_readable(source: str, target: str) -> None:
    """The parts of a run's folder that are for agents. A link that one has left there is not followed."""

    def links(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if os.path.islink(os.path.join(folder, name))]

    for part in ("reports", "context"):
        if os.path.isdir(f"{source}/{part}") and os.path.realpath(source) != os.path.realpath(target):
            shutil.copytree(f"{source}/{part}", f"{target}/{part}", ignore=links, dirs_exist_ok=True)


def read_meta(folder: str) -> dict[str, Any]:
    path = Path(folder, "meta.json")
    try:
        meta = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise Unreadable(f"{path} is damaged ({error}); restore or remove it") from None
    check_version(str(path), meta.get("version"))
    return meta


def read_log(folder: str) -> list[LogEvent]:
    path = Path(folder, "log.jsonl")
    whole_lines = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
    return msgspec.json.Decoder(LogEvent).decode_lines(whole_lines)


async def write_folder(path: str, nearby: str, ends: list[int], batch: Batch) -> list[int]:
    """Returns where the log and the transcript end, and how many protected files had been changed."""
    now = round(time.time(), 3)
    events = [{"time": now, **event} for event in batch.events]
    protection = protection_of(batch.check.project, batch.check.run_folder) if batch.check else None
    arguments = path, nearby, ends, events, batch, protection
    # Two appends and a few small reads cost less than a thread.
    is_brief = not (batch.files or batch.outdated) and (protection is None or protection.is_small())
    ends = _write(*arguments) if is_brief else await ops.Call(_write, *arguments)
    await EventsLogged(events)
    return ends


def _write(
    path: str,
    nearby: str,
    ends: list[int],
    events: list[LogEvent],
    batch: Batch,
    protection: Protection | None,
) -> list[int]:
    for subfolder, name in batch.outdated:
        for folder in dict.fromkeys((path, nearby)):
            file = Path(folder, subfolder, name)
            if os.path.lexists(file) and file.parent.resolve().is_relative_to(os.path.realpath(folder)):
                (kept := Path(path, "outdated", subfolder, name)).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(file, kept)
    for subfolder, name, text in batch.files:
        for folder in dict.fromkeys((path, nearby)):
            file = report_path(Path(folder, subfolder), name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
    if batch.meta is not None:
        meta = msgspec.json.encode({"version": VERSION, **batch.meta})
        write_private(Path(path, "meta.json"), msgspec.json.format(meta) + b"\n")
    return [
        _continue(f"{path}/log.jsonl", ends[0], msgspec.json.Encoder().encode_lines(events)),
        _continue(f"{path}/trace.md", ends[1], "".join(batch.transcript).encode()),
        len(protection.undo()) if protection else 0,
    ]


def _continue(path: str, end: int, data: bytes) -> int:
    if data:
        with open(path, "ab") as file:
            if file.tell() > end:
                file.truncate(end)
            file.write(data)
    return end + len(data)


def read_reports(folders: list[str], names: list[str]) -> dict[str, str]:
    """The text of each report that exists, from the first of `folders` that has it."""
    found = {}
    for name in names:
        paths = (report_path(Path(folder), name) for folder in folders)
        if path := next(filter(Path.is_file, paths), None):
            found[name] = path.read_text("utf-8-sig", "replace")
    return found
