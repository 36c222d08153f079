"""Rows on their way to the device, packed in a block of pinned memory."""

from collections.abc import Collection, Sequence

import numpy as np

from treeletcl.arrays.types import Bytes
from treeletcl.pool.bus import SKIP, Buffer, BufferOffset, Bus, SlotCopy
from treeletcl.pool.pinned import PinnedMemory
from treeletcl.pool.slots import NO_SLOTS, Slots
from treeletcl.pool.upload import UploadStream

BLOCK_BYTES = 16 << 20
"""The largest block of a transfer. Each block costs about 0.1 ms of calls, and its transfer 0.3 ms."""
_ALIGNMENT = 128  # That of OpenCL's widest type.


def packed_bytes(slot_bytes: Collection[int], count: int) -> int:
    """Return the most bytes that `count` packed rows take, given each stream's bytes a slot."""
    return count * (sum(slot_bytes) + 4) + _ALIGNMENT * len(slot_bytes)


def capacity(slot_bytes: Collection[int], block_bytes: int) -> int:
    """Return how many packed rows fit in a block, and one at least."""
    return max(1, (block_bytes - packed_bytes(slot_bytes, 0)) // (sum(slot_bytes) + 4))


class PackedRows:
    """`count` rows of some streams in one block, each part aligned to 128 bytes::

    | rows of stream 0 | rows of stream 1 | ... | each row's slot, or `SKIP`, as uint32 |
    """

    def __init__(self, pinned: PinnedMemory, streams: Sequence[UploadStream], count: int) -> None:
        self.streams, self.count = streams, count
        self._offsets, end = [], 0
        for stream in streams:
            self._offsets.append(end)
            end += count * stream.slot_bytes
            end += -end % _ALIGNMENT
        self._list_offset, self.size = end, end + 4 * count
        self.block = pinned.take(self.size)
        self.slots = NO_SLOTS
        """The target of each row that is sent."""
        self.chosen: Slots | None = None
        """The indices of the rows that are sent, or None for all."""

    def rows(self) -> dict[str, Bytes]:
        """Return each stream's rows of bytes."""
        return {
            stream.name: np.ndarray((self.count, stream.slot_bytes), np.uint8, self.block.array, offset)
            for stream, offset in zip(self.streams, self._offsets, strict=True)
        }

    def chosen_rows(self) -> dict[str, Bytes]:
        """Return the rows for `slots`."""
        return {
            name: rows if self.chosen is None else rows[self.chosen] for name, rows in self.rows().items()
        }

    def address(self, slots: Slots, chosen: Slots | None = None) -> None:
        """Set the target slots of all rows, or of the `chosen` ones."""
        self.slots, self.chosen = slots, chosen
        listed = np.ndarray(self.count, np.uint32, self.block.array, self._list_offset)
        if chosen is None:
            listed[:] = slots
        else:
            listed[:] = SKIP
            listed[chosen] = slots

    def is_in_order(self, ordered: Slots) -> bool:
        """Whether all rows are sent, and to these slots in this order."""
        return self.chosen is None and not np.count_nonzero(self.slots != ordered)

    def scatter(self, bus: Bus, source: Buffer) -> None:
        """Run a kernel that takes the rows to their slots, from a buffer that holds the block's bytes."""
        copies = [
            SlotCopy(stream.buffer, BufferOffset(source, offset), stream.slot_bytes)
            for stream, offset in zip(self.streams, self._offsets, strict=True)
        ]
        bus.copy_slots(copies, BufferOffset(source, self._list_offset), self.count, packed=True)
