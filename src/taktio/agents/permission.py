"""How much an agent may do."""

from collections.abc import Sequence
from typing import Literal, get_args

__all__ = ["MODES", "Permission"]

Permission = Literal["readonly", "edit", "full"]
MODES: tuple[Permission, ...] = get_args(Permission)


def checked_permission(permission: Permission) -> Permission:
    if permission not in MODES:
        raise ValueError(f"permission must be 'readonly', 'edit' or 'full', not {permission!r}")
    return permission


def allowed_of(server: str, allowed_tools: Sequence[str] | None) -> set[str] | None:
    """Which of an MCP server's tools `allowed_tools` names, by our names or Claude Code's. None is all."""
    if allowed_tools is None or f"mcp__{server}" in allowed_tools:
        return None
    prefixes = f"{server}__", f"mcp__{server}__"
    names = {rule.removeprefix(p) for rule in allowed_tools for p in prefixes if rule.startswith(p)}
    return None if "*" in names else names
