"""For testing programs, on a simulated backend; and backends, against the contract."""

from taktio.backends.simulated import SimulatedBackend
from taktio.testing.conformance import CHECKS, check_backend

__all__ = ["CHECKS", "SimulatedBackend", "check_backend"]
