"""An asyncio event loop on the ring."""

from taktio.hosts.eventloop.choice import choose_event_loop, new_event_loop, run

__all__ = ["choose_event_loop", "new_event_loop", "run"]
