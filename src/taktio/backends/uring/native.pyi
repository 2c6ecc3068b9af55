from taktio.backends.uring.ring import Ring

class NativeRing(Ring):
    def __init__(self, *, watched: bool = ..., oldest: bool = False) -> None: ...
