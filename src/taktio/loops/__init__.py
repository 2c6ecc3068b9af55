"""Loops that wake by themselves, find work, delegate it, check it, remember it, and call a person."""

from taktio.loops.definition import Loop
from taktio.loops.loading import define, load
from taktio.loops.operating import dismiss, pause, receipts, resume, retry, run, serve, status
from taktio.loops.records import Attempt, Concern, Finding, LoopError, Receipt, Round, Spend, Status

__all__ = [
    "Attempt",
    "Concern",
    "Finding",
    "Loop",
    "LoopError",
    "Receipt",
    "Round",
    "Spend",
    "Status",
    "define",
    "dismiss",
    "load",
    "pause",
    "receipts",
    "resume",
    "retry",
    "run",
    "serve",
    "status",
]
