"""The files that a review should look at, for `{review_scope}`."""

from contextlib import suppress

from taktio._project import GitError, git

_SCOPE_FILES = 300


async def review_scope(directory: str, base: str | None) -> str:
    """The files that differ from `base`, or else those that this branch has changed, for a prompt."""
    try:
        lines = await _changed_files(directory, base or "HEAD")
        for trunk in () if lines else ("origin/HEAD", "main", "master"):
            with suppress(GitError):
                lines = lines or await _changed_files(
                    directory, await git(directory, "merge-base", "HEAD", trunk)
                )
    except GitError:
        return "(There is no git history here. Find the changed files from the reports and the task.)"
    more = [f"and {len(lines) - _SCOPE_FILES} more"] if len(lines) > _SCOPE_FILES else []
    return "\n".join(f"- {line}" for line in lines[:_SCOPE_FILES] + more) or "(git shows no changed files.)"


async def _changed_files(directory: str, base: str) -> list[str]:
    changed = await git(directory, "diff", "--name-status", "--no-renames", "--relative", "-z", base, "--")
    new = await git(directory, "ls-files", "--others", "--exclude-standard", "-z")
    fields = changed.split("\0")
    notes = {"A": " (new)", "D": " (deleted)"}
    lines = [name + notes.get(kind, "") for kind, name in zip(fields[::2], fields[1::2], strict=False)]
    return lines + [f"{name} (new)" for name in new.split("\0") if name]
