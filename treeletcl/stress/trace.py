"""A recorded workload, and its file. docs/stress.md describes the format."""

import json
import operator
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from treeletcl.arrays.types import Array, Float64s, Int64s
from treeletcl.cache.table import NONE, Pages
from treeletcl.files.writing import StrPath, atomic_write, marked
from treeletcl.pool.slots import NO_SLOTS, Slots, distinct

CALLS = ("allocate", "free", "write", "flush", "fill", "send")
UPLOADS = ("flush", "fill", "send")
USE = np.dtype([(name, "<i8") for name in ("page", "parent", "level", "time")])
"""A page in a step. `parent` is a page of the same step or -1. `time` is 0 if it was only kept."""
_HEADER, _FORMAT = "treeletcl_trace", 1
_MAX_BYTES = 4 << 30
_MAX_NUMBER = 2**32 - 1
TRACE = marked("an earlier trace", f"{_HEADER}.npy".encode())


class PoolCall(NamedTuple):
    """One call of a pool. `number` is a flush's budget, or 1 for a contiguous allocation."""

    name: str
    slots: Slots
    streams: tuple[str, ...] = ()
    number: int | None = None


class Step(NamedTuple):
    """Pages that a cache needed resident together at some `time` of its clock, or that it dropped."""

    time: int
    uses: Array
    is_drop: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    """What a pool was asked to do, without the data. `record` makes one.

    That of a cache or scene also has `steps`, the first being what was resident at the start, and the
    `load_count` that they took. A scene's has the `boxes` of its sorted `boxed_pages`.
    """

    slot_count: int
    streams: Mapping[str, int]
    calls: tuple[PoolCall, ...] = field(repr=False)
    kernels_store: bool = True
    staging_bytes: int = 16 << 20
    steps: tuple[Step, ...] = field(default=(), repr=False)
    load_count: int = 0
    boxed_pages: Pages = field(default_factory=NO_SLOTS.copy, repr=False)
    boxes: Float64s = field(default_factory=lambda: np.empty((0, 2, 3)), repr=False)

    @property
    def uploads(self) -> list[PoolCall]:
        """The flushes, fills and sends."""
        return [call for call in self.calls if call.name in UPLOADS]

    def save(self, path: StrPath) -> None:
        """Write a file, which may replace only an earlier trace."""
        sets = {streams: index for index, streams in enumerate(dict.fromkeys(c.streams for c in self.calls))}
        header = {
            "format": _FORMAT,
            "slot_count": self.slot_count,
            "streams": dict(self.streams),
            "stream_sets": list(sets),
            "kernels_store": bool(self.kernels_store),
            "staging_bytes": self.staging_bytes,
            "load_count": self.load_count,
        }
        calls = [
            (CALLS.index(name), sets[streams], -1 if number is None else min(number, 2**62), len(slots))
            for name, slots, streams, number in self.calls
        ]
        arrays: dict[str, Any] = {
            _HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8),
            "calls": np.array(calls, np.int64).reshape(-1, 4),
            "slots": np.concatenate([NO_SLOTS, *(call.slots for call in self.calls)]),
            "steps": np.array([(s.time, s.is_drop, len(s.uses)) for s in self.steps], "<i8").reshape(-1, 3),
            "uses": np.concatenate([np.empty(0, USE), *(step.uses for step in self.steps)]),
            "boxed_pages": self.boxed_pages,
            "boxes": self.boxes,
        }
        with atomic_write(path, TRACE) as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def load(cls, path: StrPath) -> "Trace":
        """Read a file and check all of it. A damaged or foreign one raises `ValueError`."""
        with open(path, "rb") as file:  # noqa: PTH123
            if not TRACE.matches(file):
                raise ValueError(f"{path} is not a treeletcl trace; treeletcl.stress.record makes one")
            file.seek(0)
            try:
                trace = _read(file)
                _check_calls(trace)
                _check_steps(trace)
            except (
                *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, MemoryError),
                *(OSError, EOFError, zipfile.BadZipFile, zlib.error),
            ) as error:
                raise ValueError(f"the trace {path} is damaged or cannot be read: {error}") from error
        return trace


def as_trace(trace: Trace | StrPath) -> Trace:
    """Return a trace that is given as itself or as its file."""
    return trace if isinstance(trace, Trace) else Trace.load(trace)


def _read(file: BinaryIO) -> Trace:
    with np.load(file, allow_pickle=False) as archive:
        size = sum(member.file_size for member in archive.zip.infolist())
        _require(size <= _MAX_BYTES, f"it unpacks to {size:,} bytes, and the limit is 4 GiB")
        header = json.loads(archive[_HEADER].tobytes())
        _require(header["format"] == _FORMAT, f"it has format {header['format']!r}; upgrade treeletcl")

        def array(name: str, dtype: Any, *shape: int) -> Array:
            found: Array = archive[name]
            fits = found.dtype == dtype and found.ndim and found.shape[1:] == shape
            _require(fits, f"its {name} are {found.dtype} of shape {found.shape}")
            return found

        calls, steps, sets = array("calls", "<i8", 4), array("steps", "<i8", 3), header["stream_sets"]
        _require((calls[:, :2] >= 0).all() and (calls[:, 0] < len(CALLS)).all(), "a call is of no known kind")
        return Trace(
            operator.index(header["slot_count"]),
            {name: operator.index(size) for name, size in header["streams"].items()},
            tuple(
                PoolCall(CALLS[kind], slots, tuple(sets[streams]), None if number < 0 else number)
                for (kind, streams, number, _), slots in _parts(calls, array("slots", "<i8"))
            ),
            bool(header["kernels_store"]),
            operator.index(header["staging_bytes"]),
            tuple(
                Step(time, uses, bool(drop)) for (time, drop, _), uses in _parts(steps, array("uses", USE))
            ),
            operator.index(header["load_count"]),
            array("boxed_pages", "<i8"),
            array("boxes", "<f8", 2, 3),
        )


def _parts(rows: Int64s, values: Array) -> Iterable[tuple[list[int], Array]]:
    """Split `values` among the rows, whose last column is a count."""
    counts = rows[:, -1]
    _require(_within(counts, len(values)) and counts.sum() == len(values), "its counts don't add up")
    return zip(rows.tolist(), np.split(values, counts.cumsum())[:-1], strict=True)


def _check_calls(trace: Trace) -> None:
    _require(0 < trace.slot_count <= _MAX_NUMBER, f"it has {trace.slot_count} slots")
    _require(min(trace.streams.values(), default=0) > 0, "a stream has no bytes")
    allocated = np.zeros(trace.slot_count, bool)
    for index, (name, slots, streams, _) in enumerate(trace.calls):
        is_sound = (
            0 < len(slots) == len(distinct(slots))
            and _within(slots, trace.slot_count - 1)
            and (allocated[slots] == (name != "allocate")).all()
            and len(trace.streams.keys() & streams) == len(streams)
            and bool(streams) == (name in ("write", "fill", "send"))
        )
        _require(is_sound, f"call {index} ({name}) has slots or streams that the pool would refuse")
        allocated[slots] = name != "free"


def _check_steps(trace: Trace) -> None:
    for index, (time, uses, is_drop) in enumerate(trace.steps):
        pages, parents = distinct(uses["page"]), uses["parent"]
        is_sound = (
            len(pages) == len(uses)
            and (is_drop or len(uses) <= trace.slot_count)
            and 0 < time < 2**48
            and _within(uses["time"], time)
            and _within(pages, _MAX_NUMBER - 1)
            and np.isin(parents[parents != NONE], pages).all()
        )
        _require(is_sound, f"step {index} has pages that no cache could hold")
    is_sorted = np.array_equal(trace.boxed_pages, distinct(trace.boxed_pages))
    _require(is_sorted and len(trace.boxes) == len(trace.boxed_pages), "its boxes don't match their pages")


def _within(numbers: Int64s, most: int) -> bool:
    return bool(((numbers >= 0) & (numbers <= most)).all())


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)
