"""Who turns the loop: the calling thread, asyncio, or trio.

The layers above use the names of `taktio` itself, and what `on_asyncio` lists in `__all__`.
"""
