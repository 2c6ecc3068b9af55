"""The built-in tools, which work in one folder.

A path is resolved, links and all, before it is checked, and the resolved path is the one used. No tool
below `full` can make a link, so an agent cannot change what a path means between the check and the use.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from taktio import ops
from taktio import timeout as time_limit
from taktio._guard import Ends, child_environment, communicate
from taktio.agents.permission import MODES, Permission
from taktio.agents.tools import Tool, ToolError, tool

FILE_BYTES_MAX = 16 << 20
_OUTPUT_BYTES = 40_000
_ENTRIES_MAX = 1000
_GUARDED = (".git", ".taktio")  # The second holds the journal, with its approvals, and queued tasks.
_SKIPPED = (*_GUARDED, ".venv", "__pycache__", "node_modules")

# Ours, and Claude Code's for the same job. Either may be used in `allowed_tools`.
CLAUDE_NAMES = {
    "read": "Read",
    "list": "Glob",
    "search": "Grep",
    "edit": "Edit",
    "write": "Write",
    "shell": "Bash",
}


def built_in_tools(
    root: str, permission: Permission, allowed: Sequence[str] | None, env: Mapping[str, str] | None
) -> list[Tool]:
    workspace = Workspace(root, env)
    table: list[tuple[str, Callable[..., Any], Permission]] = [
        ("read", workspace.read, "readonly"),
        ("list", workspace.list, "readonly"),
        ("search", workspace.search, "readonly"),
        ("edit", workspace.edit, "edit"),
        ("write", workspace.write, "edit"),
        ("shell", workspace.shell, "full"),
    ]
    tools: list[Tool] = []
    for name, function, needed in table:
        wanted = allowed is None or name in allowed or CLAUDE_NAMES[name] in allowed
        if wanted and MODES.index(needed) <= MODES.index(permission):
            limit = None if name == "shell" else 60
            made = tool(name=name, idempotent=needed == "readonly", timeout=limit)(function)
            made.ordered = needed != "readonly"
            tools.append(made)
    return tools


class Workspace:
    """The docstrings of the public methods are what a model reads."""

    def __init__(self, root: str, env: Mapping[str, str] | None) -> None:
        self._root = root
        self._env = env

    async def read(
        self, path: str, start: Annotated[int, Meta(ge=1)] = 1, count: Annotated[int, Meta(ge=1)] = 2000
    ) -> str:
        """Read `count` lines of a text file from line `start`. Each comes after its number and a tab."""
        lines = (await _text_bytes(await ops.Call(self._inside, path), path)).splitlines()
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
        found = "\n".join(line.removeprefix("./").removeprefix("./")[:500] for line in lines)
        return (found or "[no match]") + "\n[and more; narrow the search]" * done.truncated

    async def edit(
        self, path: str, old: Annotated[str, Meta(min_length=1)], new: str, every: bool = False
    ) -> str:
        """Replace the exact text `old` with `new` in a file. It must occur once, unless `every` is set."""
        file = await ops.Call(self._writable, path)
        content = await _text_bytes(file, path)
        before, after = old.encode(), new.encode()
        # A model is never shown the carriage returns.
        if b"\r\n" in content and (content.count(b"\n") == content.count(b"\r\n") or before not in content):
            before, after = (t.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n") for t in (before, after))
        count = content.count(before)
        if count == 0:
            raise ToolError(f"`old` is not in {path}; read the file and copy the text exactly")
        if count > 1 and not every:
            raise ToolError(f"`old` occurs {count} times in {path}; give more of its context, or set `every`")
        await ops.WriteFile(file, content.replace(before, after))
        return f"Replaced {count} in {path}"

    async def write(self, path: str, content: str) -> str:
        """Create a file, and any folders that it needs, or replace all of its content."""
        file = await ops.Call(self._writable, path)
        await ops.Call(os.makedirs, file.parent, 0o777, True)
        await ops.WriteFile(file, content.encode())
        return f"Wrote {path}"

    async def shell(self, command: str, timeout: Annotated[float, Meta(gt=0, le=3600)] = 120) -> str:
        """Run a command with sh in the workspace, for up to `timeout` seconds. Its jobs end with it."""
        output = Ends(_OUTPUT_BYTES // 2)
        environment = {**child_environment(), **(self._env or {})}
        argv = ["/bin/sh", "-c", f"exec 2>&1; {command}"]
        try:
            async with (
                time_limit(timeout),
                await ops.Spawn(argv, cwd=self._root, env=environment, tether=True) as process,
            ):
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
        return resolved

    def _writable(self, path: str) -> Path:
        file, root = self._inside(path), Path(self._root).resolve()
        parts = [part.lower() for part in file.relative_to(root).parts]
        for name in _GUARDED:
            if name in parts or file.is_relative_to((root / name).resolve()):
                raise ToolError(f"{path} is in {name}, which cannot be written")
        if file.exists() and not file.is_file():
            raise ToolError(f"{path} is not an ordinary file")
        return file


async def _text_bytes(file: Path, path: str) -> bytes:
    if not await ops.Call(file.is_file):
        raise ToolError(f"there is no file at {path}; list its folder to see what is there")
    if (size := (await ops.Stat(file)).st_size) > FILE_BYTES_MAX:
        raise ToolError(f"{path} has {size} bytes and the limit is {FILE_BYTES_MAX}; search it instead")
    content = await ops.ReadFile(file)
    if b"\0" in content:
        raise ToolError(f"{path} holds NUL bytes, so it is binary or UTF-16; only UTF-8 text is served")
    return content


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in _SKIPPED)
        for name in sorted(files):
            yield os.path.relpath(os.path.join(parent, name), folder)
