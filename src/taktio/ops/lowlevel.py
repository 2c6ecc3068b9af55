"""What the layers above the hosts may use of this package, beyond the operations themselves."""

from taktio.ops.call import START_OF, OnAsyncio
from taktio.ops.leftovers import waiting as has_leftovers
from taktio.ops.threads import FileCall, InThread, Start, ThreadPool, forget

__all__ = ["START_OF", "FileCall", "InThread", "OnAsyncio", "Start", "ThreadPool", "forget", "has_leftovers"]
