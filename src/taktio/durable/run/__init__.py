"""A durable run as a state machine, with no I/O and no clock, and what a host of it needs."""

from taktio.durable import entrypoints
from taktio.durable.budget import FRAMES, Spending, metered
from taktio.durable.codec import FORMAT, Codec
from taktio.durable.describe import describe, digest, is_ask_digest, kind_of, name_of
from taktio.durable.errors import diverged, parked, related
from taktio.durable.operations import KEY, Key
from taktio.durable.records import FINAL, SPARE_ORIGINS, AnswerRecord, Status, StepRecord
from taktio.durable.run.journal import FAILURES, Journal, StepScope
from taktio.durable.run.machine import DEATHS_MAX, LINGER_SECONDS, MENDABLE, Machine, encode_outcome
from taktio.durable.run.recall import NestedRecord
from taktio.durable.run.replay import Replay
from taktio.durable.run.store import RunNews, RunOp, check_portable, choose_wait, step_info

__all__ = [
    "DEATHS_MAX",
    "FAILURES",
    "FINAL",
    "FORMAT",
    "FRAMES",
    "KEY",
    "LINGER_SECONDS",
    "MENDABLE",
    "SPARE_ORIGINS",
    "AnswerRecord",
    "Codec",
    "Journal",
    "Key",
    "Machine",
    "NestedRecord",
    "Replay",
    "RunNews",
    "RunOp",
    "Spending",
    "Status",
    "StepRecord",
    "StepScope",
    "check_portable",
    "choose_wait",
    "describe",
    "digest",
    "diverged",
    "encode_outcome",
    "entrypoints",
    "is_ask_digest",
    "kind_of",
    "metered",
    "name_of",
    "parked",
    "related",
    "step_info",
]
