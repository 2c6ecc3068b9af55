"""Who turns the loop: the calling thread, asyncio, or trio."""
