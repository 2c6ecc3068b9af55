from taktio.backends.uring.ring import Ring

class NativeRing(Ring):
    def __init__(self, *, oldest: bool = False) -> None: ...
