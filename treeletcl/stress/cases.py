"""The figures of one strategy."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from treeletcl.display.sizes import format_size
from treeletcl.stress.estimates import Estimate


@dataclass(frozen=True)
class Case:
    """One strategy on one workload. `slot_bytes` is that of the largest stream. Times are in seconds.

    An upload is a flush with the writes before it, a fill or a send. Its time lasts from its first write
    until the device has the data. `total`, `median`, `p99` and `worst` are medians over the repeats.
    """

    strategy: str
    pattern: str
    slot_bytes: int
    dirty_count: int
    streams: dict[str, int]
    kernels_store: bool
    beside_kernel: float | None
    fingerprint: int
    total: Estimate
    median: Estimate
    p99: Estimate
    worst: Estimate
    over_bus: Estimate
    """The total time divided by that of `BareBus` for as many bytes. See `undisturbed_ratio`."""
    kernel_slowdown: Estimate | None
    """The kernel's time beside the uploads, divided by its time alone."""
    repeat_seconds: tuple[float, ...] = field(repr=False)
    """Each repeat's total."""
    upload_seconds: tuple[float, ...] = field(repr=False)
    """Each upload's median."""
    bus_upload_seconds: tuple[float, ...] = field(repr=False)
    write_seconds: float
    flush_seconds: float
    bus_seconds: float
    """The median of one contiguous pinned copy of an upload's bytes: the limit of the bus."""
    chosen: str
    """The strategy that the uploads reported most often."""
    range_count: int
    command_count: int
    gap_bytes: int
    """The bytes of clean slots that a repeat sent to bridge gaps."""
    wrong_bytes: int
    wrong_uploads: tuple[int, ...]
    """Indices of the uploads after which wrong bytes were found. The upload count means the final check."""

    @property
    def layout(self) -> str:
        """The streams' sizes, as text."""
        sizes = list(map(format_size, self.streams.values()))
        return f"{len(sizes)} x {sizes[0]}" if len(set(sizes)) == 1 < len(sizes) else " + ".join(sizes)

    @property
    def workload(self) -> tuple[object, ...]:
        """Equal for cases that did the same work."""
        options = self.kernels_store, self.beside_kernel, self.fingerprint
        return self.pattern, self.dirty_count, tuple(self.streams.values()), *options


@dataclass(frozen=True)
class Soak:
    """One strategy under a long run of random use."""

    strategy: str
    flush_count: int
    bytes_sent: int
    device_bytes: int
    wrong_bytes: int


def by_workload(cases: Iterable[Case]) -> list[dict[str, Case]]:
    """Group cases by workload, and then by strategy."""
    groups: dict[object, dict[str, Case]] = {}
    for case in cases:
        groups.setdefault(case.workload, {})[case.strategy] = case
    return list(groups.values())
