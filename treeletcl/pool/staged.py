"""Rows that a pool lends before their slots are known."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array
from treeletcl.errors import PoolError
from treeletcl.pool.bus import Bus
from treeletcl.pool.packed import PackedRows
from treeletcl.pool.slots import Slots, as_slots, distinct
from treeletcl.pool.streams import Stream


def refuse_replaced(rows: Mapping[str, object], lent: Mapping[str, object]) -> None:
    """Catch ``rows[stream] = array``, which stores nothing in the lent memory."""
    for name, array in lent.items():
        if rows.get(name) is not array:
            raise TypeError(f"rows[{name!r}] was replaced; store into it, as in rows[{name!r}][:] = ...")


def refuse_returned(result: object, lent: Mapping[str, Array]) -> None:
    """Catch a function that returns new rows, as an array or by stream, and so leaves the lent ones unset."""
    for name, rows in lent.items():
        array = result.get(name) if isinstance(result, Mapping) else result
        is_rows = isinstance(array, np.ndarray) and array.nbytes == rows.nbytes and len(rows)
        if is_rows and not any(np.may_share_memory(array, each) for each in lent.values()):
            raise TypeError(f"the rows were returned; store them and return None: rows[{name!r}][:] = ...")


class Staged:
    """Rows from `SlotPool.stage`. ``rows[stream]`` starts undefined, and is valid until sent or released."""

    def __init__(self, bus: Bus, packed: PackedRows, streams: Sequence[Stream]) -> None:
        memory = packed.rows()
        self.rows: dict[str, Array] = {s.name: s.typed(memory[s.name]) for s in streams}
        self.count, self.streams = packed.count, tuple(memory)
        self._bus, self._arrays, self._lock = bus, self.rows.copy(), threading.Lock()
        self._packed: PackedRows | None = packed

    def release(self) -> None:
        """Give the rows back unsent. After `SlotPool.send` or another release, this does nothing."""
        if packed := self._end():
            self._bus.pinned.give_back(packed.block)

    def take(self, bus: Bus, slots: Slots, rows: ArrayLike | None) -> PackedRows:
        """End the loan for the pool of `bus`, and address its rows to `slots`. An error changes nothing."""
        if bus is not self._bus:
            raise PoolError("The loan is from another pool; send it with the pool that staged it")
        refuse_replaced(self.rows, self._arrays)
        chosen = None if rows is None else self._checked(as_slots(rows, "rows"))
        count = self.count if chosen is None else len(chosen)
        if count != len(slots):
            raise ValueError(f"send was given {len(slots)} slots for {count} rows; each row needs one slot")
        packed = self._end()
        if packed is None:
            raise PoolError("The loan has ended: it was already sent or released")
        packed.address(slots, chosen)
        return packed

    def _checked(self, chosen: Slots) -> Slots:
        ordered = distinct(chosen)
        if len(ordered) < len(chosen) or (len(ordered) and not 0 <= ordered[0] <= ordered[-1] < self.count):
            raise ValueError(f"rows must be different indices from 0 to {self.count - 1}, not {chosen}")
        return chosen

    def _end(self) -> PackedRows | None:
        with self._lock:
            packed, self._packed = self._packed, None
        # The arrays still point at the memory, which others will borrow. Make a late store an error.
        for array in self._arrays.values():
            array.setflags(write=False)
        return packed
