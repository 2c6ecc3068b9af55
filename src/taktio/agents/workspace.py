"""The built-in tools, which work in one folder.

A path is resolved, links and all, before it is checked, and the resolved path is the one used. Another
agent's shell may put a link there in between, so a file is then opened without following any.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from taktio import ops
from taktio import timeout as time_limit
from taktio._guard import Ends, Sandbox, child_environment, communicate, confined, sandbox_support
from taktio.agents.allowed import CLAUDE_NAMES, rules_in
from taktio.agents.permission import MODES, Permission
from taktio.agents.tools import Tool, ToolError, tool

FILE_BYTES_MAX = 16 << 20
_OUTPUT_BYTES = 40_000
_ENTRIES_MAX = 1000
_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_GUARDED = (".git", ".taktio")  # The second holds the journal, with its approvals, and queued tasks.
_SKIPPED = (*_GUARDED, ".venv", "__pycache__", "node_modules")


def built_in_tools(
    root: str,
    permission: Permission,
    allowed: Sequence[str] | None,
    env: Mapping[str, str] | None,
    sandbox: Sandbox | None,
) -> list[Tool]:
    workspace = Workspace(root, env, sandbox)
    is_confined = permission == "edit" and sandbox is not None and bool(sandbox_support().program)
    table: list[tuple[str, Callable[..., Any], Permission]] = [
        ("read", workspace.read, "readonly"),
        ("list", workspace.list, "readonly"),
        ("search", workspace.search, "readonly"),
        ("edit", workspace.edit, "edit"),
        ("write", workspace.write, "edit"),
        ("shell", workspace.shell, "edit" if is_confined else "full"),
    ]
    tools: list[Tool] = []
    named = None if allowed is None else rules_in(allowed)
    for name, function, needed in table:
        wanted = named is None or CLAUDE_NAMES[name] in named
        if wanted and MODES.index(needed) <= MODES.index(permission):
            limit = None if name == "shell" else 60
            made = tool(name=name, idempotent=needed == "readonly", timeout=limit)(function)
            made.ordered = needed != "readonly"
            if name == "shell" and sandbox is not None:
                made.description += _in_words(sandbox)
                made._depends_on_machine = True
            tools.append(made)
    return tools


def _in_words(sandbox: Sandbox) -> str:
    places = ", ".join(["the workspace", *sandbox.write])
    return (
        f" It can write only in {places} and /tmp, which is empty for each command. git can read, but not"
        f" stage or commit.{'' if sandbox.network else ' There is no network.'}"
    )


class Workspace:
    """The docstrings of the public methods are what a model reads."""

    def __init__(self, root: str, env: Mapping[str, str] | None, sandbox: Sandbox | None) -> None:
        self._root = root
        self._sandbox = sandbox
        self._env = env

    async def read(
        self, path: str, start: Annotated[int, Meta(ge=1)] = 1, count: Annotated[int, Meta(ge=1)] = 2000
    ) -> str:
        """Read `count` lines of a text file from line `start`. Each comes after its number and a tab."""
        lines = (await ops.Call(_text_bytes, await ops.Call(self._inside, path), path)).splitlines()
        shown: list[str] = []
        room = 2 * _OUTPUT_BYTES
        for number, line in enumerate(lines[start - 1 : start - 1 + count], start):
            room -= len(line) + 8
            if shown and room < 0:
                break
            shown.append(f"{number}\t{line.decode('utf-8-sig', 'replace')}")
        if not shown or start - 1 + len(shown) < len(lines):
            shown.append(f"[the file has {len(lines)} lines]")
        return "\n".join(shown)

    def list(self, path: str = ".", pattern: str | None = None) -> str:
        """List a folder. With a `pattern` such as "*.py", find the files that match it at any depth."""
        folder = self._inside(path)
        if not folder.is_dir():
            raise ToolError(f"{path} is not a folder")
        names: Iterator[str]
        if pattern is None:
            names = iter(sorted(e.name + "/" * e.is_dir(follow_symlinks=False) for e in os.scandir(folder)))
        else:
            pattern = pattern.replace("**/", "*")  # Here a star matches slashes already.
            names = (n for n in _walk(folder) if fnmatchcase(n, pattern) or fnmatchcase(n, f"*/{pattern}"))
        listing = "\n".join(islice(names, _ENTRIES_MAX)) or "[nothing]"
        return listing + ("\n[and more; narrow the request]" if next(names, None) else "")

    async def search(self, pattern: str, path: str = ".", files: str = "*", ignore_case: bool = False) -> str:
        """Find lines that match a POSIX extended regular expression, in files whose names match `files`."""
        target = os.path.relpath(await ops.Call(self._inside, path), os.path.realpath(self._root))
        # A child can be killed when a pattern takes for ever, and a thread cannot. -r follows no link.
        argv = ["grep", "-rnHIE", "--devices=skip", f"--include={files}", *["-i"] * ignore_case]
        argv += [
            *[f"--exclude-dir={name}" for name in _SKIPPED],
            "-e",
            pattern,
            "--",
            os.path.join(".", target),
        ]
        environment = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
        done = await ops.Run(argv, cwd=self._root, env=environment, max_output=_OUTPUT_BYTES, tether=True)
        if done.returncode > 1 and not done.stdout:
            raise ToolError(done.stderr.decode(errors="replace").strip())
        lines = [line.decode(errors="replace") for line in done.stdout.splitlines()]
        lines = [line.removeprefix("./").removeprefix("./") for line in lines]
        hidden = await ops.Call(self._hidden_beginnings, target)
        found = "\n".join(line[:500] for line in lines if not line.startswith(hidden))
        return (found or "[no match]") + "\n[and more; narrow the search]" * done.truncated

    async def edit(
        self, path: str, old: Annotated[str, Meta(min_length=1)], new: str, every: bool = False
    ) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `every` is set."""
        file = await ops.Call(self._writable, path)
        content = await ops.Call(_text_bytes, file, path)
        before, after = old.encode(), new.encode()
        # A model is never shown the carriage returns.
        if b"\r\n" in content and (content.count(b"\n") == content.count(b"\r\n") or before not in content):
            before, after = (t.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for t in (before, after))
        count = content.count(before)
        if count == 0:
            raise ToolError(f"`old` is not in {path}; read the file and copy the text exactly")
        if count > 1 and not every:
            raise ToolError(f"`old` occurs {count} times in {path}; give more of its context, or set `every`")
        await ops.Call(_replace, file, content.replace(before, after))
        return f"Replaced {count} in {path}"

    async def write(self, path: str, content: str) -> str:
        """Create a file, and any folders that it needs, or replace all of its content."""
        file = await ops.Call(self._writable, path)
        await ops.Call(_replace, file, content.encode())
        return f"Wrote {path}"

    async def shell(self, command: str, timeout: Annotated[float, Meta(gt=0, le=3600)] = 120) -> str:
        """Run a command with sh in the workspace, for up to `timeout` seconds. Its jobs end with it."""
        output = Ends(_OUTPUT_BYTES // 2)
        environment = {**child_environment(), **(self._env or {})}
        argv = ["/bin/sh", "-c", f"exec 2>&1; {command}"]
        try:
            with confined(argv, self._sandbox, self._root, environment) as (argv, env):
                async with time_limit(timeout), await ops.Spawn(argv, cwd=self._root, env=env) as process:
                    status = await communicate(process, output, output, b"")
        except TimeoutError:
            raise ToolError(f"{output}\n[killed after {timeout:g} s]".lstrip()) from None
        if status:
            raise ToolError(f"{output}\n[exit status {status}]".lstrip())
        return str(output) or "[no output]"

    def _inside(self, path: str) -> Path:
        root = Path(self._root).resolve(strict=True)
        resolved = (root / path).resolve()
        # Past a loop of links, `resolve` gives up and leaves the rest as written.
        if not resolved.is_relative_to(root) or resolved.resolve() != resolved:
            raise ToolError(f"{path} is outside the workspace; give a path inside it")
        if self._sandbox and self._sandbox.mounts(self._root, {}).access(str(resolved)) == "hidden":
            raise ToolError(f"{path} is hidden from agents, and cannot be read or written")
        return resolved

    def _hidden_beginnings(self, target: str) -> tuple[str, ...]:
        """How grep's lines begin for the hidden files below `target`."""
        root = os.path.realpath(self._root)
        paths = self._sandbox.mounts(root, {}).paths("hidden") if self._sandbox else []
        names = [os.path.relpath(path, root) for path in paths]
        return tuple(name + end for name in names if not target.startswith(f"{name}/") for end in ":/")

    def _writable(self, path: str) -> Path:
        file, root = self._inside(path), Path(self._root).resolve()
        parts = [part.lower() for part in file.relative_to(root).parts]
        for name in _GUARDED:
            if name in parts or file.is_relative_to((root / name).resolve()):
                raise ToolError(f"{path} is in {name}, which cannot be written")
        if self._sandbox and not self._sandbox.mounts(self._root, {}).can_write(str(file)):
            raise ToolError(f"{path} belongs to git's hooks, settings or submodules, and cannot be written")
        if file.exists() and not file.is_file():
            raise ToolError(f"{path} is not an ordinary file")
        return file


@contextmanager
def _folder_of(file: Path, *, create: bool = False) -> Iterator[int]:
    """A descriptor of the folder that holds `file`, reached through no link."""
    fd = os.open("/", _FOLDER)
    try:
        for name in file.parts[1:-1]:
            if create and not os.access(name, os.F_OK, dir_fd=fd):
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=fd)
            fd, above = os.open(name, _FOLDER, dir_fd=fd), fd
            os.close(above)
        yield fd
    finally:
        os.close(fd)


def _replace(file: Path, content: bytes) -> None:
    """As `ops.WriteFile` does, which cannot be used because it follows links."""
    draft = f".taktio-{os.urandom(8).hex()}.tmp"
    with _folder_of(file, create=True) as folder:
        try:
            with open(
                os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb"
            ) as new:
                with suppress(FileNotFoundError, PermissionError):  # Only root may give a file away.
                    old = os.stat(file.name, dir_fd=folder, follow_symlinks=False)
                    os.fchmod(new.fileno(), stat.S_IMODE(old.st_mode))
                    os.fchown(new.fileno(), old.st_uid, old.st_gid)
                new.write(content)
                new.flush()
                os.fsync(new.fileno())
            os.replace(draft, file.name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise
        with suppress(OSError), ExitStack() as stack:  # Some folders cannot be read or synced.
            stack.callback(os.close, readable := os.open(".", os.O_RDONLY, dir_fd=folder))
            os.fsync(readable)


def _text_bytes(file: Path, path: str) -> bytes:
    if not file.is_file():
        raise ToolError(f"there is no file at {path}; list its folder to see what is there")
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with _folder_of(file) as folder, open(os.open(file.name, flags, dir_fd=folder), "rb") as opened:
        if (size := os.fstat(opened.fileno()).st_size) > FILE_BYTES_MAX:
            raise ToolError(f"{path} has {size} bytes and the limit is {FILE_BYTES_MAX}; search it instead")
        content = opened.read()
    if b"\0" in content:
        raise ToolError(f"{path} holds NUL bytes, so it is binary or UTF-16; only UTF-8 text is served")
    return content


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in _SKIPPED)
        for name in sorted(files):
            yield os.path.relpath(os.path.join(parent, name), folder)
