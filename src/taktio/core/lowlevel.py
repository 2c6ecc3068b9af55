"""What the layers above the hosts may use of the core, beyond the names of `taktio` itself."""

from taktio.core import fiber
from taktio.core.fiber import running, wake
from taktio.core.handlers import Bound, Handlers
from taktio.core.loop import Proactor
from taktio.core.op import (
    HANDLERS,
    ROOT_HANDLERS,
    Host,
    Primitive,
    Submission,
    Waiters,
    context_with,
    current_host,
    is_handled,
)
from taktio.core.programs import as_coroutine, called, check_program, discard, running_event_loop, unsuspended
from taktio.core.scheduler import HOSTED_BRANCH, TaskToken, current_branch
from taktio.core.stepper import Stepper
from taktio.core.timers import Alarm, duration

COMPILED = not fiber.__file__.endswith(".py")

__all__ = [
    "COMPILED",
    "HANDLERS",
    "HOSTED_BRANCH",
    "ROOT_HANDLERS",
    "Alarm",
    "Bound",
    "Handlers",
    "Host",
    "Primitive",
    "Proactor",
    "Stepper",
    "Submission",
    "TaskToken",
    "Waiters",
    "as_coroutine",
    "called",
    "check_program",
    "context_with",
    "current_branch",
    "current_host",
    "discard",
    "duration",
    "is_handled",
    "running",
    "running_event_loop",
    "unsuspended",
    "wake",
]
