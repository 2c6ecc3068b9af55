"""Keeping an agent from rewriting what directs and judges it. These functions block.

The files are saved before the agent works, and put back afterwards. Nobody can tell an agent's edit from a
person's in the same folder, so what is taken away is always kept.

A repository's snapshots are all in one place, and each says all that undoing needs. So after a crash, whoever
is about to read a workflow or a loop finds them first, without trusting any file that an agent could write.
"""

import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec import Struct

from taktio._guard import has_commands
from taktio.durable.sqlite import FileLock

from .document import Place, refusal
from .folders import HOME, make_home, repository_root, write_private
from .shell import simple_commands
from .tree import matches

_CONTENT_BYTES = 64 << 20  # In one snapshot. Past that, a change is noticed and not undone.
_SMALL_BYTES = 128 << 10
_DYING_SECONDS = 10  # How long what a killed process has left may take to end.
_RECORDS = {"runs", "tasks", "tasks.yaml", "logs", "reports", "worktrees", "clone-meta"}  # takt writes these.
_INTERPRETER = re.compile(r"\.|source|(ba|da|z|k)?sh|python[\d.]*|node|deno|bun|tsx|ruby|perl|php|pwsh")
_WRAPPER = re.compile(
    r"\w+=.*|-.*|[\d.]+[smh]?|[!{]|if|then|else|do|env|exec|time|timeout|nice|uv|poetry|npx|run"
)
_RECIPES = {"make": ("GNUmakefile", "makefile", "Makefile"), "just": ("justfile", "Justfile", ".justfile")}


class _SavedFile(Struct, array_like=True):
    mode: int
    content: bytes  # Of a link, its target. Of a file that is not `is_whole`, its size and time.
    is_whole: bool = True


class _Snapshot(Struct):
    """Paths within the repository are relative to it, so that it may move."""

    folder: bytes
    rejected: bytes
    roots: set[bytes]
    bases: list[bytes]  # The folders from which the two lists of globs count.
    allowed: Sequence[str]
    denied: Sequence[str]
    files: dict[bytes, _SavedFile] = {}
    owner: tuple[str, int] = ("", 0)  # The host and the id of the process that has the lock.
    seal: int = 0  # When the locks' file was made, which no clone can reproduce.


_held: set[Path] = set()  # The snapshots whose locks this process has.
_places: dict[str, tuple[str, Path]] = {}  # By folder, while in hand: `git init` must not move a snapshot.
_turn = threading.RLock()


def settings_files(project: str) -> list[str]:
    """The settings, workflows and facets in a project's `.takt/`, and the places where they could be put."""
    folder = os.path.join(project, ".takt")
    names = {"config.yaml", "runtime.yaml", "workflows", "facets", "steps", "schemas", "provider-options"}
    names.update(os.listdir(folder) if os.path.isdir(folder) else ())
    return [os.path.join(folder, name) for name in sorted(names - _RECORDS) if not name.startswith(".")]


def scripts_of(command: str | Sequence[str], directory: str, variables: Mapping[str, str] = {}) -> list[str]:
    """The files that a command runs itself: programs named by path, interpreters' scripts, and makefiles.

    Files that it only reads, and those that its scripts go on to run, are the work and not the gate.
    """
    found: list[str] = []
    for words in simple_commands(command) if isinstance(command, str) else [list(command)]:
        words = [re.sub(r"\$\{?(\w+)\}?", lambda name: variables.get(name[1], name[0]), w) for w in words]
        while len(words) > 1 and _WRAPPER.fullmatch(words[0]):
            words.pop(0)
        program, *rest = words
        operands = [word for word in rest if not word.startswith("-")]
        names = [program] if "/" in program else []
        if program == "cd" and operands:
            directory = os.path.join(directory, operands[0])
        elif _INTERPRETER.fullmatch(os.path.basename(program)):
            if program.endswith("sh") and operands and re.fullmatch(r"-\w*c", rest[0]):
                found += scripts_of(operands[0], directory, variables)
            names = [] if "-m" in rest else [w for w in operands if os.path.isfile(Path(directory, w))][:1]
        elif program in _RECIPES:
            given = dict(pairwise(rest))
            recipes = [given["-f"]] if "-f" in given else _RECIPES[program]
            paths = [os.path.normpath(os.path.join(directory, given.get("-C", ""), n)) for n in recipes]
            found += paths if any(map(os.path.isfile, paths)) else []  # A new one could outrank the old.
        found += filter(os.path.isfile, (os.path.normpath(os.path.join(directory, name)) for name in names))
    return found


class Protection:
    """The protected files of one run or attempt, which began in `directory` and has its own `folder`."""

    def __init__(self, directory: str, folder: str, place: tuple[str, Path] | None = None) -> None:
        self._directory, self._folder = directory, folder
        self._top, snapshots = place or _places.get(folder) or _snapshots(directory)
        self._file = snapshots / f"{sha256(self._name(folder)).hexdigest()[:16]}.snapshot"
        self._lock = FileLock(snapshots / "locks", self._file.name)
        self._suspended, self._changed = Path(folder, "suspended"), Path(folder, "changed")

    def save(
        self,
        paths: Iterable[str],
        rejected: str,
        bases: Iterable[str] = (),
        allowed: Sequence[str] = (),
        denied: Sequence[str] = (),
    ) -> None:
        """Save these files and folders. One that does not exist must stay so.

        Changed files will go into the folder `rejected`. A path may change if, counted from one of `bases`,
        it matches `allowed` and not `denied`.
        """
        roots = {self._name(spelling) for path in paths for spelling in (path, os.path.realpath(path))}
        folder, kept, *tops = map(self._name, (self._folder, rejected, *bases))
        self._changed.unlink(missing_ok=True)
        self._take(_Snapshot(folder, kept, roots, tops, allowed, denied))

    def undo(self, also: Iterable[str] = ()) -> list[str]:
        """Put back what has changed since `save`. Those of `also` that were not saved are new, and go too.

        Returns every path that any call has found changed, so it may be repeated after a crash.
        """
        with _turn:
            if saved := _load(self._file):
                now = _read(self._top, {*saved.roots, *map(self._name, also)}, saved.files)
                names = [n for n in saved.files.keys() | now.keys() if saved.files.get(n) != now.get(n)]
                if changed := sorted(name for name in names if not self._allows(saved, name)):
                    self._reject(saved, changed)
        names = self._changed.read_bytes().split(b"\0")[:-1] if self._changed.exists() else []
        return [self._path(name) for name in sorted(set(names))]

    def is_small(self) -> bool:
        """Whether checking the files takes less time than handing that to a thread."""
        with suppress(FileNotFoundError):
            return self._file.stat().st_size < _SMALL_BYTES
        return True

    def end(self) -> None:
        """Forget the saved files. What `undo` has found is remembered."""
        self._suspended.unlink(missing_ok=True)
        self._release()

    @contextmanager
    def in_hand(self) -> Iterator[None]:
        """Around the work of a process. Between two of those, people may edit the files."""
        if saved := _load(self._file):  # The last process was killed.
            if self._take_over(saved) and (saved := _load(self._file)):  # Another may have undone it since.
                self._write(saved)
        elif suspended := _load(self._suspended):
            self._take(suspended)
        _places[self._folder] = self._top, self._file.parent
        try:
            yield
        finally:
            _places.pop(self._folder, None)
            self._suspend()

    def _claim(self) -> bool:
        if is_free := self._lock.acquire():
            _held.add(self._file)
        return is_free

    def _take_over(self, saved: _Snapshot) -> bool:
        """Claim the snapshot, if its owner has died, and wait until no agent of that process can write.

        The lock outlives its owner in a child that is between `vfork` and `exec`, and commands are killed
        only after their owner's death.
        """
        (host, owner), deadline = saved.owner, time.monotonic() + _DYING_SECONDS
        is_near = host == os.uname().nodename and owner != os.getpid()
        while not (is_free := self._claim()) and is_near and _is_gone(owner) and time.monotonic() < deadline:
            time.sleep(0.002)
        while is_free and is_near and has_commands(owner) and time.monotonic() < deadline:
            time.sleep(0.002)
        return is_free

    def _write(self, snapshot: _Snapshot) -> None:
        snapshot.owner, snapshot.seal = (os.uname().nodename, os.getpid()), _seal(self._file.parent)
        write_private(self._file, msgspec.msgpack.encode(snapshot))

    def _release(self) -> None:
        self._file.unlink(missing_ok=True)
        if self._file in _held:
            _held.remove(self._file)
            self._lock.release()

    def _take(self, snapshot: _Snapshot) -> None:
        """Other agents may be at work on the same files. Their snapshots have the older copies."""
        with _turn:
            if self._file.parent.parent.name == HOME:
                make_home(self._top)
            self._claim()
            files = _read(self._top, snapshot.roots)
            for other in self._others():
                shared = snapshot.roots & other.roots
                files = {name: file for name, file in files.items() if not _is_within(name, shared)}
                files |= {name: file for name, file in other.files.items() if _is_within(name, shared)}
            snapshot.files = files
            self._write(snapshot)

    def _suspend(self) -> list[str]:
        with _turn:
            if self._file not in _held:
                return []
            changed = self.undo()
            if saved := _load(self._file):
                saved.files = {}  # The settings may hold keys.
                write_private(self._suspended, msgspec.msgpack.encode(saved))
            self._release()
            return changed

    def _reject(self, saved: _Snapshot, changed: list[bytes]) -> None:
        """The others are told of the paths that they share, for their gates may have run those files."""
        for each in saved, *self._others():
            os.makedirs(folder := self._path(each.folder), exist_ok=True)
            with open(f"{folder}/changed", "ab") as log:
                log.writelines(n + b"\0" for n in changed if each is saved or _is_within(n, each.roots))
        for name in changed:
            rejected = Path(self._path(saved.rejected), os.fsdecode(name).lstrip("/"))
            _put_back(Path(self._path(name)), saved.files.get(name), rejected)

    def _allows(self, saved: _Snapshot, name: bytes) -> bool:
        paths = [os.path.relpath(self._path(name), self._path(base)) for base in saved.bases]
        is_denied = any(matches(path, saved.denied) for path in paths)
        return not is_denied and any(matches(path, saved.allowed) for path in paths)

    def _others(self) -> Iterator[_Snapshot]:
        return filter(None, map(_load, set(self._file.parent.glob("*.snapshot")) - {self._file}))

    def _name(self, path: str) -> bytes:
        if path.startswith(f"{self._directory}/"):
            path = os.path.realpath(self._directory) + path.removeprefix(self._directory)
        return os.fsencode(f"{path}/".removeprefix(f"{self._top}/").removesuffix("/"))

    def _path(self, name: bytes) -> str:
        return os.path.join(self._top, os.fsdecode(name))


def undo_abandoned(directory: str) -> None:
    """Put back what changed under a process that has died, before any of it is read.

    Raises `WorkflowError` if there was anything, since it may have been a person's edit.
    """
    found = []
    for (top, snapshots), saved in _all_snapshots(directory):
        protection = Protection(top, os.path.join(top, os.fsdecode(saved.folder)), (top, snapshots))
        if protection._take_over(saved) and (changed := protection._suspend()):
            names = ", ".join(os.path.relpath(path, directory) for path in changed[:20])
            found.append(f"{names}. The changed ones are in {protection._path(saved.rejected)}")
    if found:
        cause = "taktio was killed while an agent worked, and files that agents may not change were put back"
        fix = "Copy back any edit of your own, and start it again."
        raise refusal(Place(""), f"{cause}: {'; and '.join(found)}", fix)


def _snapshots(directory: str) -> tuple[str, Path]:
    """The top of the repository, and its snapshots' folder. No clone can bring along what is in `.git`."""
    top = repository_root(directory) or os.path.realpath(directory)
    return top, Path(top, ".git/taktio-protected" if os.path.isdir(f"{top}/.git") else f"{HOME}/protected")


def _all_snapshots(directory: str) -> Iterator[tuple[tuple[str, Path], _Snapshot]]:
    """With their places. Some may be from before an agent ran `git init`."""
    usual, top = _snapshots(directory), os.path.realpath(directory)
    for place in dict.fromkeys([usual, (top, Path(top, HOME, "protected"))]):
        for saved in filter(None, map(_load, place[1].glob("*.snapshot"))):
            if place == usual or saved.seal == _seal(place[1]):
                yield place, saved


def _seal(snapshots: Path) -> int:
    with suppress(FileNotFoundError):
        return (snapshots / "locks").lstat().st_ctime_ns
    return -1


def _load(path: Path) -> _Snapshot | None:
    try:
        return msgspec.msgpack.decode(_content(path), type=_Snapshot)
    except FileNotFoundError:
        return None


def _content(path: Path | bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:  # A buffer would cost three more system calls.
        return file.readall()


def _is_gone(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _is_within(name: bytes, roots: set[bytes]) -> bool:
    return name in roots or any(bytes(parent) in roots for parent in Path(os.fsdecode(name)).parents)


def _read(project: str, roots: set[bytes], like: Mapping[bytes, _SavedFile] = {}) -> dict[bytes, _SavedFile]:
    files: dict[bytes, _SavedFile] = {}
    names, room = sorted(roots), _CONTENT_BYTES
    for name in names:
        path = os.path.join(os.fsencode(project), name)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            mode, size = (status := os.lstat(path)).st_mode, status.st_size
            if stat.S_ISDIR(mode):
                names += [os.path.join(name, each) for each in os.listdir(path) if each != b"__pycache__"]
            elif stat.S_ISLNK(mode):
                files[name] = _SavedFile(mode, os.readlink(path))
            elif stat.S_ISREG(mode) and (
                like[name].is_whole and size <= _CONTENT_BYTES if name in like else size <= room
            ):
                files[name], room = _SavedFile(mode, _content(path)), room - size
            else:
                files[name] = _SavedFile(mode, b"%d %d" % (size, status.st_mtime_ns), False)
    return files


def _put_back(path: Path, saved: _SavedFile | None, rejected: Path) -> None:
    if saved is not None and not saved.is_whole:
        return
    if os.path.lexists(path):
        rejected.parent.mkdir(parents=True, exist_ok=True)
        while os.path.lexists(rejected):
            rejected = rejected.with_name(f"{rejected.name}~")
        shutil.move(path, rejected)
    if saved is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if stat.S_ISLNK(saved.mode):
            os.symlink(saved.content, path)
        else:
            path.touch(0o600)
            path.write_bytes(saved.content)
            path.chmod(stat.S_IMODE(saved.mode))
