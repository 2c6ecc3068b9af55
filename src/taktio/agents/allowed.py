"""The names in `allowed_tools`: what each stands for, and which stand for nothing.

One list may serve several providers, so another program's name for a tool is never a mistake.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from taktio.agents.errors import PermanentError

__all__ = ["Settled", "check_names", "check_servers", "rules_in"]

# Ours, and Claude Code's for the same job.
CLAUDE_NAMES = {
    "read": "Read",
    "list": "Glob",
    "search": "Grep",
    "edit": "Edit",
    "write": "Write",
    "shell": "Bash",
}
_USUAL = (*CLAUDE_NAMES.values(), "WebFetch", "WebSearch", "MultiEdit", "NotebookEdit", "TodoWrite", "Skill")
# Claude Code's other tools, past and present, and then opencode's.
_RARE = """
    Agent Artifact AskUserQuestion BashOutput CronCreate CronDelete CronList EnterPlanMode EnterWorktree
    ExitPlanMode ExitWorktree KillBash KillShell ListMcpResourcesTool LS LSP Monitor NotebookRead PowerShell
    ReadMcpResourceTool SendMessage SlashCommand Task TaskCreate TaskGet TaskList TaskOutput TaskStop
    TaskUpdate TodoRead ToolSearch
    apply_patch codesearch patch question
""".split()  # noqa: SIM905
_SPELLINGS = {name.lower(): name for name in (*_USUAL, *_RARE)} | CLAUDE_NAMES
_SLIP = 0.75  # As alike as a name of four letters is with two of them swapped.


class Settled(tuple[str, ...]):
    """A list that is not checked: it has been already, or a stored run holds it and nobody can correct it."""


def rules_in(allowed: Iterable[str]) -> list[str]:
    """Each rule as Claude Code spells it. As in takt, case does not count and an entry may hold several."""
    rules = (rule.partition("(") for entry in allowed for rule in _split(entry))
    return [_SPELLINGS.get(name.strip().lower(), name) + bracket + rest for name, bracket, rest in rules]


def _split(entry: str) -> list[str]:
    """At the commas that are outside brackets."""
    rules: list[str] = []
    for piece in entry.split(","):
        if rules and rules[-1].count("(") > rules[-1].count(")"):
            rules[-1] += f",{piece}"
        else:
            rules.append(piece)
    return [rule.strip() for rule in rules if rule.strip()]


def allowed_of(server: str, allowed: Sequence[str] | None) -> set[str] | None:
    """Which of an MCP server's tools `allowed` names, by our names or Claude Code's. None is all."""
    if allowed is None or f"mcp__{server}" in (rules := rules_in(allowed)):
        return None
    prefixes = f"{server}__", f"mcp__{server}__"
    names = {rule.removeprefix(p) for rule in rules for p in prefixes if rule.startswith(p)}
    return None if "*" in names else names


def unknown_in(allowed: Iterable[str]) -> list[str]:
    """The names that are neither a known tool's nor of an MCP tool's form."""
    names = (rule.partition("(")[0] for rule in rules_in(allowed))
    return [name for name in names if "__" not in name and name.lower() not in _SPELLINGS]


def check_names(allowed: Sequence[str], *, is_open: bool, own: Collection[str] = ()) -> None:
    """Raises `ValueError` for a name that is no tool's. `own` are an agent's other tools.

    The set `is_open` for a program whose next version may have more, so only a slip is refused there.
    """
    for name in () if isinstance(allowed, Settled) else unknown_in(allowed):
        if name in own:
            continue
        if is_open and not _nearest(name, (*_USUAL, *CLAUDE_NAMES), _SLIP):
            continue
        raise ValueError(_missing("tool", name, (*own, *CLAUDE_NAMES, *_USUAL), _RARE))


def check_servers(allowed: Sequence[str], servers: Collection[str]) -> None:
    """Raises `ValueError` if a server is left with no tool by a slip in its name.

    Any other server may be the program's own, or that of another step which shares the list.
    """
    if isinstance(allowed, Settled):
        return
    named = {rule.removeprefix("mcp__").partition("__")[0] for rule in rules_in(allowed) if "__" in rule}
    unnamed = tuple(server for server in servers if allowed_of(server, allowed) == set())
    for name in sorted(named.difference(servers)):
        if _nearest(name, unnamed, _SLIP):
            raise ValueError(_missing("MCP server", name, unnamed))


def check_listed(allowed: Sequence[str], server: str, listed: Sequence[str]) -> None:
    """Raises `PermanentError`, as the run has begun, for a tool that `server` has not `listed`."""
    for name in () if isinstance(allowed, Settled) else sorted(allowed_of(server, allowed) or ()):
        if name not in listed:
            raise PermanentError(
                _missing("tool", f"{server}__{name}", [f"{server}__{each}" for each in listed])
            )


def _missing(what: str, name: str, known: Sequence[str], rare: Sequence[str] = ()) -> str:
    if near := _nearest(name, (*known, *rare), 0.7):
        fix = f"Did you mean {near!r}?"
    else:
        fix = f"Use one of: {', '.join(dict.fromkeys(known))}." if known else "Remove it."
    return f"there is no {what} {name!r} to allow. {fix}"


@lru_cache(64)  # A workflow makes an agent for each call.
def _nearest(name: str, known: tuple[str, ...], cutoff: float) -> str | None:
    from difflib import get_close_matches

    # Where two differ only in case, the answer is the one that begins as `name` does.
    by_folded = {each.lower(): each for each in sorted(known, key=lambda each: each[:1] == name[:1])}
    return next((by_folded[each] for each in get_close_matches(name.lower(), by_folded, 1, cutoff)), None)
