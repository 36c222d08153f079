"""How a budget of device memory divides into slots and the tables beside them."""

import bisect
import functools
from dataclasses import dataclass

from treeletcl.cache.table import STAMP_BYTES
from treeletcl.display.sizes import format_size
from treeletcl.errors import SceneError
from treeletcl.streaming.interface import BLOCK_SLOTS, CHANGE, FEEDBACK, REQUEST
from treeletcl.tree.layout import MAX_DEPTH, MISSING, QUAD_BYTES

MAX_POOL_BYTES = MISSING * QUAD_BYTES
"""A link's target has 31 bits for a quad."""


@dataclass(frozen=True)
class Budget:
    """The sizes of every device buffer that a scene holds, except those of rays and frames."""

    slot_count: int
    treelet_bytes: int

    @property
    def quad_shift(self) -> int:
        """``address >> quad_shift`` is the slot of a quad."""
        return (self.treelet_bytes // QUAD_BYTES).bit_length() - 1

    @property
    def quad_mask(self) -> int:
        """``address & quad_mask`` is the quad's index in its treelet."""
        return (1 << self.quad_shift) - 1

    @property
    def request_capacity(self) -> int:
        """How many requests one pass can list: one for each 2 KiB of pool up to 2**17, or else one a slot."""
        return max(self.slot_count, min(self.slot_count * (self.treelet_bytes >> 11), 1 << 17))

    @property
    def block_count(self) -> int:
        return -(-self.slot_count // BLOCK_SLOTS)

    @property
    def feedback_bytes(self) -> int:
        requests = REQUEST.itemsize * (self.request_capacity + MAX_DEPTH)
        return FEEDBACK.itemsize + requests + STAMP_BYTES * self.block_count

    @property
    def change_bytes(self) -> int:
        """Room to load and to evict a quarter of the pool in one launch."""
        return CHANGE.itemsize * max(min(self.slot_count // 2 - 1, 1 << 15), 1)

    @property
    def total_bytes(self) -> int:
        return self.slot_count * (self.treelet_bytes + STAMP_BYTES) + self.feedback_bytes + self.change_bytes


def least_slots(depth: int) -> int:
    """A ray needs one treelet of each level at a time, and an edit one more to replace the root."""
    return depth + 2


@functools.lru_cache
def slots_within(device_memory: int, treelet_bytes: int, depth: int, reserved_bytes: int = 0) -> int:
    """Return how many slots fit beside `reserved_bytes`, or raise with the smallest budget that works."""
    least = Budget(least_slots(depth), treelet_bytes).total_bytes + reserved_bytes
    if device_memory < least:
        raise SceneError(
            f"device_memory of {device_memory} bytes is too small for this scene; "
            f"the least that works is {least} bytes ({format_size(least)})"
        )
    counts = range(1, MAX_POOL_BYTES // treelet_bytes + 1)
    room = device_memory - reserved_bytes
    return bisect.bisect(counts, room, key=lambda count: Budget(count, treelet_bytes).total_bytes)
