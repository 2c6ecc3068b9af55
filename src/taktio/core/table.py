"""A table of things in flight, whose `add` and `remove` neither hash nor allocate."""

from typing import Any

from taktio.core.inline import put


class Table:
    """Slots are taken in rotation, and at most half are full, so a free one is always near."""

    __slots__ = ("cursor", "live", "mask", "slots")

    def __init__(self) -> None:
        self.slots: list[Any] = [None] * 64
        self.mask = 63
        self.cursor = 0
        self.live = 0

    def add(self, item: object) -> int:
        if 2 * self.live > self.mask:
            self._grow()
        slot = self.cursor & self.mask
        while self.slots[slot] is not None:
            slot = (slot + 1) & self.mask
        put(self.slots, slot, item)
        self.cursor = slot + 1
        self.live += 1
        return slot

    def _grow(self) -> None:
        self.slots.extend([None] * len(self.slots))
        self.mask = len(self.slots) - 1

    def remove(self, slot: int) -> None:
        put(self.slots, slot, None)
        self.live -= 1

    def items(self) -> list[Any]:
        return [item for item in self.slots if item is not None]
