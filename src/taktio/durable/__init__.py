"""Runs that survive their process: a journal, approvals, budgets and retries."""

from taktio.durable.budget import Budget, charge
from taktio.durable.decorator import as_step
from taktio.durable.describe import matched_by
from taktio.durable.errors import (
    AlreadyRunning,
    BudgetExceeded,
    Diverged,
    NotFound,
    OutcomeUnknown,
    Parked,
    RunHalted,
    Stopped,
    StoreError,
    Unrecordable,
)
from taktio.durable.operations import Approval, Random, idempotency_key, step
from taktio.durable.records import Answer, RunEvent, RunInfo, StepInfo, Wait
from taktio.durable.retry import Retry
from taktio.durable.run.patches import patched
from taktio.durable.run.store import BaseStore
from taktio.durable.sqlite.store import Store

__all__ = [
    "AlreadyRunning",
    "Answer",
    "Approval",
    "BaseStore",
    "Budget",
    "BudgetExceeded",
    "Diverged",
    "NotFound",
    "OutcomeUnknown",
    "Parked",
    "Random",
    "Retry",
    "RunEvent",
    "RunHalted",
    "RunInfo",
    "StepInfo",
    "Stopped",
    "Store",
    "StoreError",
    "Unrecordable",
    "Wait",
    "as_step",
    "charge",
    "idempotency_key",
    "matched_by",
    "patched",
    "step",
]
