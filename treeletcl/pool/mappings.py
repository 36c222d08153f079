"""Which slots the caller is changing in place."""

from dataclasses import dataclass

from treeletcl.arrays.types import Array, Bytes
from treeletcl.errors import PoolError
from treeletcl.pool.dirty import SlotBatch
from treeletcl.pool.slots import Slots, common


@dataclass(eq=False)
class Mapping:
    """Slots lent to the caller as `arrays`. For scattered slots, `copy` has the slots and their rows."""

    batch: SlotBatch
    arrays: list[Array]
    copy: tuple[Slots, Bytes] | None = None


class Mappings(list[Mapping]):
    """The open mappings of a pool."""

    def refuse_overlap(self, batch: SlotBatch, doing: str) -> None:
        for mapping in self:
            streams = [name for name in batch.streams if name in mapping.batch.streams]
            if streams and len(slots := common(batch.slots, mapping.batch.slots)):
                raise PoolError(
                    f"Cannot {doing} slot {slots[0]}: that overlaps a mapping of stream {streams[0]!r}; "
                    "unmap it first"
                )

    def refuse_any(self, doing: str) -> None:
        if self:
            raise PoolError(
                f"Cannot {doing} while stream {self[0].batch.streams[0]!r} is mapped; unmap it, or leave the "
                "with block, first"
            )

    def find(self, array: Array) -> Mapping:
        for mapping in self:
            if any(array is lent for lent in mapping.arrays):
                return mapping
        raise PoolError(
            "That array is not mapped: it is already unmapped, or did not come from this pool's map()"
        )

    def end(self, mapping: Mapping) -> None:
        """Forget a mapping. Its arrays still point at the memory, so stores into them become errors."""
        self.remove(mapping)
        for array in mapping.arrays:
            array.flags.writeable = False
