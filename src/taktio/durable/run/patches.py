"""Changing the logic of a function whose runs are still open."""

from __future__ import annotations

from taktio.core.lowlevel import running
from taktio.durable.operations import SCOPE
from taktio.durable.run.replay import WatchfulStepper


def patched(name: str) -> bool:
    """Whether a run is to take the new path at a change of its logic: `if patched("check-stock"): ...`.

    It is false in a run that passed this place before the change was deployed, and true in any other. Once
    the run's own function has asked for a name, the run and its steps get that answer each time. Until then
    each step decides for itself, so ask there first if a change spans several steps. Once no open run is
    older than the change, delete the old path and this call. Outside a run it is true.

    Args:
        name: Tells this change from the others.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"a patch's name is text, not {name!r}")
    if isinstance(stepper := running(), WatchfulStepper):
        return stepper.patched(name)
    return (scope := SCOPE.get()) is None or scope.host.journal().patched(name)
