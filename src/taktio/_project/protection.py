"""Keeping an agent from rewriting what directs and judges it. These functions block.

`snapshot` saves the files before the agent works, and `restore` puts them back. Nobody can tell an agent's
edit from a person's in the same folder, so what `restore` takes away is always kept.
"""

import os
import re
import shlex
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec import Struct

_CONTENT_BYTES = 64 << 20  # In one snapshot. Past that, a change is noticed and not undone.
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
    """Paths within the project are relative to it, so that it may move."""

    roots: list[bytes]
    files: dict[bytes, _SavedFile]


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
    for words in _simple_commands(command) if isinstance(command, str) else [list(command)]:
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


def _simple_commands(script: str) -> Iterator[list[str]]:
    script = re.sub(r"(?m)(^|\s)#.*|\\\n", " ", script)
    lexer = shlex.shlex(script, posix=True, punctuation_chars="();|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words: list[str] = []
    with suppress(ValueError):  # An open quote, as in a here-document.
        for word in lexer:
            if word.strip("();|&\n"):
                words.append(word)
            elif words:
                yield words
                words = []
    if words:
        yield words


def snapshot(project: str, paths: Iterable[str], folder: str, *, beside: Iterable[str] = ()) -> None:
    """Save these files and folders in `folder`. One that does not exist must stay so.

    `beside` names the folders of snapshots whose agents are still at work. Theirs are the older copies.
    """
    roots = {_name(project, spelling) for path in paths for spelling in (path, os.path.realpath(path))}
    files = _read(project, roots)
    for other in filter(None, map(_load, beside)):
        shared = roots.intersection(other.roots)
        files = {name: file for name, file in files.items() if not _is_within(name, shared)}
        files |= {name: file for name, file in other.files.items() if _is_within(name, shared)}
    os.makedirs(folder, exist_ok=True)
    draft = Path(folder, "snapshot.new")
    draft.touch(0o600)
    draft.write_bytes(msgspec.msgpack.encode(_Snapshot(sorted(roots), files)))
    draft.replace(Path(folder, "snapshot"))


def restore(
    project: str,
    folder: str,
    rejected: str,
    *,
    also: Iterable[str] = (),
    beside: Iterable[str] = (),
    allows: Callable[[str], bool] = lambda path: False,
) -> list[str]:
    """Undo what has changed since `snapshot`, and move the changed files into the folder `rejected`.

    Returns every path that a call for `folder` has found changed, so it may be repeated after a crash.
    Those of `also` that were not saved are new, and go too. The snapshots `beside` are told of the paths
    that they share, for their gates may have run the changed files. A path that `allows` takes is left.
    """
    if (saved := _load(folder)) is not None:
        now = _read(project, {*saved.roots, *(_name(project, path) for path in also)}, saved.files)
        changed = sorted(n for n in saved.files.keys() | now.keys() if saved.files.get(n) != now.get(n))
        changed = [name for name in changed if not allows(os.path.join(project, os.fsdecode(name)))]
        for each in [folder, *beside] if changed else ():
            if other := _load(each):
                roots = set(other.roots)
                with open(Path(each, "changed"), "ab") as log:
                    log.write(b"".join(n + b"\0" for n in changed if each == folder or _is_within(n, roots)))
        for name in changed:
            _put_back(
                Path(project, os.fsdecode(name)),
                saved.files.get(name),
                Path(rejected, os.fsdecode(name).lstrip("/")),
            )
    log_path = Path(folder, "changed")
    names = log_path.read_bytes().split(b"\0")[:-1] if log_path.exists() else []
    return [os.path.join(project, os.fsdecode(name)) for name in sorted(set(names))]


def release(folder: str) -> None:
    """Suspend a snapshot, so that people may edit its files. What `restore` has found is remembered."""
    with suppress(FileNotFoundError):
        os.replace(f"{folder}/snapshot", f"{folder}/released")


def renew(project: str, folder: str, *, beside: Iterable[str] = ()) -> None:
    """Save the files of a released snapshot again, as they are now."""
    if (released := _load(folder, "released")) and not _load(folder):
        paths = [os.path.join(project, os.fsdecode(root)) for root in released.roots]
        snapshot(project, paths, folder, beside=beside)


def _load(folder: str, name: str = "snapshot") -> _Snapshot | None:
    try:
        return msgspec.msgpack.decode(Path(folder, name).read_bytes(), type=_Snapshot)
    except FileNotFoundError:
        return None


def _name(project: str, path: str) -> bytes:
    for top in project, os.path.realpath(project):
        path = path.removeprefix(os.path.join(top, ""))
    return os.fsencode(path)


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
                files[name], room = _SavedFile(mode, Path(os.fsdecode(path)).read_bytes()), room - size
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
