"""What a stress test found."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, BinaryIO

from treeletcl.files import Kind, StrPath, atomic_write
from treeletcl.render.image_files import PICTURE, image_format
from treeletcl.sizes import format_size


def _is_report(file: BinaryIO) -> bool:
    try:
        return {"device", "cases", "soaks"} <= set(json.load(file))
    except (ValueError, TypeError):
        return False


REPORT = Kind("an earlier stress report", _is_report)


@dataclass(frozen=True)
class Case:
    """One strategy on one point of the grid. Times are medians, and `slot_bytes` is that of each stream.

    `flush_seconds` lasts until the device has the data. `bus_seconds` is one contiguous pinned copy of as
    many bytes. `chosen` is the strategy that the flushes reported most often.
    """

    strategy: str
    pattern: str
    slot_bytes: int
    dirty_count: int
    write_seconds: float
    flush_seconds: float
    bus_seconds: float
    chosen: str
    range_count: int
    command_count: int
    wrong_bytes: int


@dataclass(frozen=True)
class Soak:
    """One strategy under a long run of random use."""

    strategy: str
    flush_count: int
    bytes_sent: int
    device_bytes: int
    wrong_bytes: int


@dataclass(frozen=True)
class StressReport:
    """The `cases` of `run_stress`, or the `soaks` of `run_soak`."""

    device: str
    cases: tuple[Case, ...] = ()
    soaks: tuple[Soak, ...] = ()

    @property
    def wrong_bytes(self) -> int:
        return sum(case.wrong_bytes for case in self.cases) + sum(soak.wrong_bytes for soak in self.soaks)

    def grid(self) -> dict[tuple[str, int, int], dict[str, Case]]:
        """Return the cases by pattern, slot bytes and dirty count, and then by strategy."""
        points: dict[tuple[str, int, int], dict[str, Case]] = {}
        for case in self.cases:
            points.setdefault((case.pattern, case.slot_bytes, case.dirty_count), {})[case.strategy] = case
        return points

    def table(self) -> str:
        """Return the results as text."""
        verdict = "Every byte was right."
        if self.wrong_bytes:
            verdict = f"{self.wrong_bytes:,} WRONG BYTES. treeletcl.testing.fuzz_pool can find out why."
        return "\n\n".join(
            [self.device, *(self._case_table() if self.cases else self._soak_table()), verdict]
        )

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "wrong_bytes": self.wrong_bytes}

    def save_json(self, path: StrPath) -> None:
        with atomic_write(path, REPORT) as file:
            file.write(json.dumps(self.as_dict(), indent=1).encode() + b"\n")

    def save_plot(self, path: StrPath) -> None:
        """Draw flush times against dirty counts, a panel for each pattern and slot size, as a PNG."""
        from treeletcl.stress.plot import draw

        if not self.cases:
            raise ValueError("a soak has no timings to plot")
        with atomic_write(path, PICTURE) as file:
            draw(self).save(file, image_format(path))

    def _case_table(self) -> list[str]:
        strategies = list(dict.fromkeys(case.strategy for case in self.cases))
        header = ["pattern", "slot", "dirty", "bus", *strategies, *["auto chose"] * ("auto" in strategies)]
        rows = [header]
        for (pattern, slot_bytes, count), cases in self.grid().items():
            times = ["WRONG" if c.wrong_bytes else f"{c.flush_seconds * 1e6:,.0f}" for c in cases.values()]
            bus = f"{cases[strategies[0]].bus_seconds * 1e6:,.0f}"
            chosen = [cases["auto"].chosen] if "auto" in cases else []
            rows.append([pattern, format_size(slot_bytes), f"{count:,}", bus, *times, *chosen])
        caption = (
            "Microseconds from flush() until the device has two streams of the dirty slots.\n"
            "The bus column is one contiguous pinned copy of as many bytes.\n"
            "zero_copy can beat it, because its only copy is in write()."
        )
        return [caption, _aligned(rows)]

    def _soak_table(self) -> list[str]:
        rows = [
            [
                s.strategy,
                f"{s.flush_count:,}",
                *map(format_size, (s.bytes_sent, s.device_bytes)),
                f"{s.wrong_bytes:,}",
            ]
            for s in self.soaks
        ]
        return [_aligned([["strategy", "flushes", "sent", "device memory", "wrong bytes"], *rows])]


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
