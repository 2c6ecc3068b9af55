"""How much an agent may do."""

from typing import Literal, get_args

Permission = Literal["readonly", "edit", "full"]
MODES: tuple[Permission, ...] = get_args(Permission)


def checked_permission(permission: Permission) -> Permission:
    if permission not in MODES:
        raise ValueError(f"permission must be 'readonly', 'edit' or 'full', not {permission!r}")
    return permission
