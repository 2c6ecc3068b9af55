"""Checking a loop's goal: the `until` of a trigger, or `exit.when`."""

from __future__ import annotations

from taktio import timeout as time_limit
from taktio.loops.commands import LOGGER, call, execute, log
from taktio.loops.definition import Argv, Check
from taktio.loops.delegation import sandbox_of
from taktio.loops.ledger import LoopLedger
from taktio.loops.records import WorkFailed, in_words
from taktio.loops.workspace import AttemptProtection


async def holds(ledger: LoopLedger, check: Check) -> bool:
    """A check that cannot be made does not hold, and the log says why."""
    try:
        if check.python:
            async with time_limit(check.timeout):
                return bool(await call(check.python.call))
        await _run(ledger, (check.command or Argv()).strict(), check.timeout)
    except Exception as error:
        log(ledger.loop, f"the goal does not hold: {in_words(error)}")
        return False
    return True


async def _run(ledger: LoopLedger, argv: Argv, timeout: float) -> None:
    """Where a model does the work, a goal such as `make test` runs its code, and is guarded as a gate is."""
    loop = ledger.loop
    routes = (r for r in loop.all_routes() if any(a and a.is_delegated for a in (r.action, r.publish)))
    if (route := next(routes, None)) is None:
        await execute(loop, argv, loop.directory, {}, b"", timeout)
        return
    sandbox, protection = sandbox_of(loop), AttemptProtection(loop, f"{ledger.folder}/work/goal")
    await protection.begin(route, loop.directory, with_never=False)
    try:
        await execute(loop, argv, loop.directory, {}, b"", timeout, trusted=False, sandbox=sandbox)
    finally:
        rewritten = protection.put_back()
        protection.end()
        if rewritten:
            LOGGER.warning("%s: while its goal was checked, %s", loop.name, rewritten)
    if rewritten:
        raise WorkFailed("it changed protected files")
