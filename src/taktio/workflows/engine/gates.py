"""Command gates."""

import os

from msgspec import Struct

from taktio import durable, ops
from taktio.agents.keys import child_environment

from ..folder import safe_name
from ..format import CommandGate, Step
from ..runtime import Prepared
from .state import Run

OUTPUT_BYTES = 64 << 10
_SHOWN_HEAD, _SHOWN_TAIL = 2_000, 6_000  # Test runners put their summary last.


class GateResult(Struct, frozen=True):
    failure: str | None
    output: str = ""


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


async def run_gate(gate: CommandGate, directory: str, environment: str | None) -> GateResult:
    try:
        done = await ops.Run(
            ["/bin/sh", "-c", f"exec 2>&1\n{gate.command}"],
            cwd=os.path.join(directory, gate.cwd),
            # It runs code that an agent wrote, and its output goes to a model and to the journal.
            env={**child_environment(), **Prepared(environment)},
            timeout=gate.timeout_ms / 1000,
            max_output=OUTPUT_BYTES,
            tether=True,
        )
    except ops.RunTimeout as late:
        return GateResult(f"it was killed after {gate.timeout_ms / 1000:g} s", _text(late.stdout))
    except OSError as error:
        return GateResult(f"it could not start ({error})")
    if done.returncode:
        return GateResult(f"exit code {done.returncode}", _text(done.stdout + done.stderr))
    if done.truncated:
        return GateResult(f"it printed over {OUTPUT_BYTES >> 10} KiB", _text(done.stdout))
    return GateResult(None)


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
