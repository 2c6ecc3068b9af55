"""Where a run waits for a person. It holds no process meanwhile, and the answer may come from another."""

from taktio._project import quote
from taktio.durable import Approval

from ..values import Abort
from .state import Run

_INPUTS, _INPUT_CHARS = 100, 10_000
_APPROVED = "Approved."


async def _ask(run: Run, step: str, question: str) -> str | None:
    """The person's words if they said yes, and None if they said no."""
    run.folder.log("waiting", step=step, question=question, tokens=run.tokens, cost=run.cost)
    run.describe("waiting", question=question)
    await run.folder.flush()
    answer = await Approval(question)
    run.folder.log("answer", step=step, approved=answer.approved, text=answer.note)
    run.describe("running")
    return (answer.note or "") if answer.approved else None


async def ask_user(run: Run, step: str, question: str) -> None:
    """Add the person's answer to `{user_inputs}`. Raises `Abort` if they refuse."""
    if (text := await _ask(run, step, question)) is None:
        raise Abort("user_input", f"a person stopped the run at the step {quote(step)}")
    text = text.strip()[:_INPUT_CHARS] or _APPROVED
    run.folder.transcribe("### Answer from the user", text)
    run.user_inputs = (*run.user_inputs, text)[-_INPUTS:]


async def check_budget(run: Run, step: str) -> None:
    if run.max_steps is None or run.iteration < run.max_steps:
        return
    spent = f"all {run.max_steps} steps of `max_steps` were taken before {quote(step)}"
    if run.request.attended:
        more = run.plan.workflow.max_steps or 1
        text = await _ask(run, step, f"The run is not done, and {spent}. How many more? [{more}]")
        if text is not None:
            number = text.strip()
            more = int(number) if number.isdecimal() and len(number) < 10 else more
            run.max_steps = run.iteration + more
            if more:
                return
    raise Abort("max_steps", spent)
