"""What the layers above the hosts may use of this package, beyond the operations themselves."""

from taktio.ops.leftovers import waiting as has_leftovers
from taktio.ops.primitives import Deliver, Offload
from taktio.ops.threads import InThread, forget

__all__ = ["Deliver", "InThread", "Offload", "forget", "has_leftovers"]
