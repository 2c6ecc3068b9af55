"""What the layers above the hosts may use of this package, beyond the operations themselves."""

from taktio.ops.call import OnAsyncio
from taktio.ops.leftovers import waiting as has_leftovers
from taktio.ops.threads import InThread, ThreadPool, forget

__all__ = ["InThread", "OnAsyncio", "ThreadPool", "forget", "has_leftovers"]
