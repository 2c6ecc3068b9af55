"""Audit a folder: read every file, and run real tools over them, all at once."""

import os
import sys
from pathlib import Path

import taktio
from taktio import Exec, ops

SKIPPED = {".git", ".hypothesis", ".venv", ".cache", "__pycache__", "build", "node_modules"}
slots = taktio.Semaphore(64)  # Keeps open files well under the usual limit.


async def tool(*argv: str, cwd: Path) -> str | None:
    try:
        done = await ops.Run(argv, cwd=cwd, timeout=5)
    except (OSError, TimeoutError):
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None


async def examine(path: Path) -> tuple[int, str | None]:
    async with slots:
        try:
            data = await ops.ReadFile(path)
        except OSError as error:
            return 0, f"{str(path)!r} cannot be read: {error.strerror}"
        if b"\n<<<<<<< " in data:
            return len(data), f"{str(path)!r} has a merge conflict"
        if (lines := data.count(b"\n")) > 400 and b"\0" not in data:
            changed = await tool("git", "log", "-1", "--format=%as", "--", path.name, cwd=path.parent)
            return len(data), f"{str(path)!r} has {lines} lines, last committed {changed or 'never'}"
        return len(data), None


def files_in(folder: Path) -> list[Path]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if name not in SKIPPED and not name.endswith(("_cache", ".egg-info"))
        ]
        found += [path for name in names if (path := Path(parent, name)).is_file()]
    return sorted(found)


async def audit(folder: Path) -> None:
    paths = await ops.Call(files_in, folder)
    status, *results = await taktio.gather(tool("git", "status", "--short", cwd=folder), *map(examine, paths))
    print(*(finding for _, finding in results if finding), sep="\n")
    print(f"{len(paths)} files, {sum(size for size, _ in results):,} bytes")
    print("not a git repository" if status is None else f"{len(status.splitlines())} uncommitted changes")
    info = taktio.backend_info()
    print(f"backend {info.name}, ring {info.ring} ({info.reason})")
    print(f"{info.operations} operations in {info.kernel_entries} kernel entries")


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent)
    if not folder.is_dir():
        sys.exit(f"expected a folder to audit, but {str(folder)!r} is not one")
    Exec(audit(folder))
