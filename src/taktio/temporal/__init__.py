"""Durable programs and workflows on Temporal, for when one machine is not enough."""

from importlib.util import find_spec

if find_spec("temporalio") is None:
    raise ImportError("Temporal needs its SDK, which is not installed; run: pip install temporalio")

from taktio.temporal.store import TemporalStore
from taktio.temporal.worker import serve

__all__ = ["TemporalStore", "serve"]
