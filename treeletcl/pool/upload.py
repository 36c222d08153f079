"""What an upload strategy is given, and what a flush reports."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from treeletcl.arrays.types import Bytes
from treeletcl.pool.bus import Buffer, Bus, Event
from treeletcl.pool.ranges import Ranges
from treeletcl.pool.slots import Slots
from treeletcl.pool.storage import MirroredStorage, Storage


class UploadStream(NamedTuple):
    """One stream of an upload: its device `buffer`, and the host copy to fill it from."""

    name: str
    slot_bytes: int
    buffer: Buffer
    upload_rows: Callable[[str], Bytes]

    @property
    def host(self) -> Bytes:
        """The host copy, one row of bytes a slot. The pool leaves it alone until the flush has ended."""
        return self.upload_rows(self.name)


class Upload(NamedTuple):
    """The work of one flush: bring `slots`, sorted and never empty, of each of `streams` to the device.

    A strategy may also send the host copy of clean slots, up to `spare_bytes` in all. That is 0 unless the
    pool's owner has promised that kernels never store. It may hold `staging_bytes` of device memory.
    """

    bus: Bus
    slots: Slots
    streams: tuple[UploadStream, ...]
    slot_bytes: int
    """The bytes of one slot, over all the streams."""
    range_count: int
    """The number of ranges that the slots form with no gap bridged."""
    spare_bytes: int
    staging_bytes: int
    storage: Storage

    @property
    def mirror(self) -> MirroredStorage:
        """The pool's storage, for built-in strategies that reach the host copy in other ways than `host`."""
        assert isinstance(self.storage, MirroredStorage)
        return self.storage


class UploadStrategy(Protocol):
    """A way to bring dirty slots to the device. Each pool makes its own, so it may keep staging memory.

    Reports call it by its `name` attribute, or else by the name of its class. One that also has
    ``upload_packed(upload, packed)`` gets the rows of `fill` and `send` there, with no host copy.
    """

    def upload(self, upload: Upload, /) -> Ranges | None:
        """Enqueue the commands on `upload.bus`. Return the ranges sent, unless they are just the slots'."""


StrategyFactory = Callable[[], UploadStrategy]


def name_of(strategy: object) -> str:
    """Return what reports call a strategy or its class."""
    return str(getattr(strategy, "name", None) or getattr(strategy, "__name__", type(strategy).__name__))


@dataclass(frozen=True)
class FlushReport:
    """What a flush did. `event` ends when the device has the data.

    `bytes_sent` includes `gap_bytes`, those of clean slots inside ranges. `slots_left` are still dirty,
    because they did not fit in the budget.
    """

    strategy: str
    slot_count: int
    range_count: int
    command_count: int
    bytes_sent: int
    gap_bytes: int
    slots_left: int
    event: Event = field(repr=False, compare=False)
