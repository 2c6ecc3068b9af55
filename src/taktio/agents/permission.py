"""How much an agent may do."""

from typing import Literal, get_args

from taktio._guard import Sandbox

__all__ = ["MODES", "Permission"]

Permission = Literal["readonly", "edit", "full"]
"""Whether an agent only reads its workspace, also edits it and runs confined commands, or has no limits."""
MODES: tuple[Permission, ...] = get_args(Permission)
_USUAL = Sandbox()


def checked_permission(permission: Permission) -> Permission:
    if permission not in MODES:
        raise ValueError(f"permission must be 'readonly', 'edit' or 'full', not {permission!r}")
    return permission


def checked_sandbox(sandbox: Sandbox | bool, permission: Permission) -> Sandbox | None:
    """The sandbox in force, if there is one."""
    if isinstance(sandbox, bool):
        return _USUAL if sandbox and permission != "full" else None
    if not isinstance(sandbox, Sandbox):
        raise TypeError(f"sandbox must be a Sandbox, as Sandbox(network=True), or False, not {sandbox!r}")
    if permission == "full":
        raise ValueError('nothing is confined under permission="full"; use "edit", or leave out sandbox=')
    return sandbox
