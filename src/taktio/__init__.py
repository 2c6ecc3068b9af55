"""Run AI agents' and tools' I/O by completion."""

from taktio import aio, expr, ops
from taktio.backends.choice import open_backend
from taktio.core.backend import Backend, BackendError, Completion, Outcome
from taktio.core.backoff import Backoff
from taktio.core.dispatch import Dispatcher, More
from taktio.core.either import Left, Right
from taktio.core.expr import Expr
from taktio.core.groups import TaskGroup, gather, race, shield
from taktio.core.handle import Handle
from taktio.core.handlers import handle
from taktio.core.op import Op
from taktio.core.stepping import Done, Suspension, advance, step, step_error
from taktio.core.subscription import subscribe
from taktio.core.sync import Channel, ChannelClosed, Event, Lock, Semaphore
from taktio.core.timeout import timeout
from taktio.core.token import Token
from taktio.hosts.blocking import Exec, ExecError, ExecErrorExpr, ExecExpr, backend_info
from taktio.hosts.manual import Loop
from taktio.hosts.portal import Portal

__all__ = [
    "Backend",
    "BackendError",
    "Backoff",
    "Channel",
    "ChannelClosed",
    "Completion",
    "Dispatcher",
    "Done",
    "Event",
    "Exec",
    "ExecError",
    "ExecErrorExpr",
    "ExecExpr",
    "Expr",
    "Handle",
    "Left",
    "Lock",
    "Loop",
    "More",
    "Op",
    "Outcome",
    "Portal",
    "Right",
    "Semaphore",
    "Suspension",
    "TaskGroup",
    "Token",
    "advance",
    "aio",
    "backend_info",
    "expr",
    "gather",
    "handle",
    "open_backend",
    "ops",
    "race",
    "shield",
    "step",
    "step_error",
    "subscribe",
    "timeout",
]
