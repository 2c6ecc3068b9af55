"""Runs that survive their process: a journal, approvals, budgets and retries."""

from taktio.durable.budget import Budget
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
from taktio.durable.keys import idempotency_key
from taktio.durable.operations import Approval, Random, step
from taktio.durable.records import Answer, RunInfo, StepInfo, Wait
from taktio.durable.retry import Retry
from taktio.durable.store import Store

__all__ = [
    "AlreadyRunning",
    "Answer",
    "Approval",
    "Budget",
    "BudgetExceeded",
    "Diverged",
    "NotFound",
    "OutcomeUnknown",
    "Parked",
    "Random",
    "Retry",
    "RunHalted",
    "RunInfo",
    "StepInfo",
    "Stopped",
    "Store",
    "StoreError",
    "Unrecordable",
    "Wait",
    "idempotency_key",
    "matched_by",
    "step",
]
