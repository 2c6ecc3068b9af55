"""Command gates."""

import os

from taktio import _project, durable
from taktio._project import CommandResult, safe_name

from ..format import CommandGate, Step
from ..runtime import Prepared
from .state import Run

_SHOWN_HEAD, _SHOWN_TAIL = 2_000, 6_000  # Test runners put their summary last.


async def first_failure(run: Run, step: Step) -> str | None:
    """Run the step's gates in order. Returns what to tell the agent about the first that fails."""
    for gate in step.gates:
        if isinstance(gate, str):
            continue
        name = gate.name or gate.command
        run.folder.log("gate_start", step=step.name, gate=name)
        await run.folder.flush()
        result = await durable.step(run_gate, gate, run.directory, run.environment, idempotent=True)
        run.folder.log("gate_complete", step=step.name, gate=name, failure=result.failure)
        if result.failure:
            output = result.output
            path = run.folder.save("context/gates", f"{run.iteration}-{safe_name(step.name)}.log", output)
            if len(output) > _SHOWN_HEAD + _SHOWN_TAIL:
                output = f"{output[:_SHOWN_HEAD]}\n[The rest is in {path}.]\n{output[-_SHOWN_TAIL:]}"
            feedback = (
                f"The quality gate `{name}` failed: {result.failure}. Fix the cause.\n\n"
                f"$ {gate.command}\n{output or '(no output)'}"
            )
            run.folder.transcribe(f"### Gate of {step.name}", feedback)
            return feedback
    return None


async def run_gate(gate: CommandGate, directory: str, environment: str | None) -> CommandResult:
    where, seconds = os.path.join(directory, gate.cwd), gate.timeout_ms / 1000
    done = await _project.run_gate(gate.command, where, Prepared(environment), timeout=seconds)
    return CommandResult(done.failure, done.output + done.errors if done.failure else "")
