"""What the work has changed, for reviewers and for `taktio list diff`."""

import os
from contextlib import suppress
from pathlib import Path

from taktio._project import GitError, attempt, git, git_paths, repository_root

_FILES = 300  # In a prompt.
_SHOWN_CHARS = 20_000
DIFF = ["git", "diff", "--no-color", "--no-ext-diff", "--no-textconv"]


async def review_scope(directory: str, base: str | None, trunk: str | None = None) -> str:
    """The files that differ from `base`, or else those that this branch has changed, for a prompt."""
    try:
        _, lines = await _under_review(directory, base, trunk)
    except GitError:
        return "(There is no git history here. Find the changed files from the reports and the task.)"
    more = [f"and {len(lines) - _FILES} more"] if len(lines) > _FILES else []
    return "\n".join(f"- {line}" for line in lines[:_FILES] + more) or "(git shows no changed files.)"


async def review_diff(directory: str, base: str | None, trunk: str | None, file: str) -> str:
    """The same changes as a diff, for a prompt. The whole of a long one goes into `file`."""
    if repository_root(directory) is None:
        return ""
    try:
        start, _ = await _under_review(directory, base, trunk)
    except GitError:
        return ""
    text = (await patch(directory, start, "--relative", new_files=_FILES)).decode(errors="replace")
    if len(text) <= _SHOWN_CHARS:
        return text
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).unlink(missing_ok=True)  # An agent may have left a link there.
    Path(file).write_bytes(text.encode())
    return f"{text[:_SHOWN_CHARS]}\n\n[Cut short here. The whole diff is in {file}.]"


async def patch(directory: str, base: str, *options: str, new_files: int | None = None) -> bytes:
    """How the working tree differs from `base`, with up to `new_files` that git does not track yet."""
    parts = [(await attempt([*DIFF, *options, base, "--"], directory)).stdout]
    names = await git_paths(directory, "ls-files", "--others", "--exclude-standard", "-z")
    for name in names[:new_files]:
        parts.append((await attempt([*DIFF, "--no-index", "--", os.devnull, name], directory)).stdout)
    return b"".join(parts + [b"New file: %b\n" % os.fsencode(name) for name in names[len(parts) - 1 :]])


async def _under_review(directory: str, base: str | None, trunk: str | None) -> tuple[str, list[str]]:
    """The commit to compare with, and the files that differ from it."""
    lines = await _changed_files(directory, base := base or "HEAD")
    for name in (trunk, f"origin/{trunk}") if trunk else ("origin/HEAD", "main", "master"):
        with suppress(GitError):
            if not lines:
                base = await git(directory, "merge-base", "--end-of-options", "HEAD", name)
                lines = await _changed_files(directory, base)
    return base, lines


async def _changed_files(directory: str, base: str) -> list[str]:
    changed = await git(directory, "diff", "--name-status", "--no-renames", "--relative", "-z", base, "--")
    new = await git(directory, "ls-files", "--others", "--exclude-standard", "-z")
    fields = changed.split("\0")
    notes = {"A": " (new)", "D": " (deleted)"}
    lines = [name + notes.get(kind, "") for kind, name in zip(fields[::2], fields[1::2], strict=False)]
    return lines + [f"{name} (new)" for name in new.split("\0") if name]
