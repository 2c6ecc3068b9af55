"""Loops that wake by themselves, find work, delegate it, check it, remember it, and call a person."""

from taktio.loops.definition import Loop
from taktio.loops.errors import LoopError
from taktio.loops.loading import define, load
from taktio.loops.operating import dismiss, pause, receipts, resume, retry, status
from taktio.loops.records import Attempt, Concern, Finding, Receipt, Round, Spend, Status
from taktio.loops.serving import run, serve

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
