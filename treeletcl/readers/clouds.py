"""Point clouds: deciding the colour depth and the dtypes once for a whole file, which comes in batches."""

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from treeletcl.arrays.types import Array, Int64s
from treeletcl.data.crs import System
from treeletcl.data.sources import Points
from treeletcl.readers.colors import depth_votes, to_rgb, voted_depth
from treeletcl.readers.reading import Axis, Findings, Reading, Request

_HELD_IN_MEMORY = 16 << 20
_HELD_ON_DISK = 1 << 30
_DECISIVE_VOTES = 1 << 12
"""Once this many channels need 16 bits, and they are the majority so far, the depth is decided."""


@dataclass(frozen=True)
class RawPoints:
    """Points whose colours are still on the file's own scale. A point marked as absent lies at NaN."""

    positions: Array
    color: Array | None = None
    attributes: dict[str, Array] = field(default_factory=dict)
    skipped_count: int = 0
    """The rows that hold coordinates and are no points."""


@dataclass
class _Survey:
    """What the batches read so far tell about a file's colour depth and its attributes' dtypes."""

    varying: tuple[str, ...]
    votes: Int64s = field(default_factory=lambda: np.zeros(4, np.int64))
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    fractional: set[str] = field(default_factory=set)

    def add(self, batch: RawPoints) -> bool:
        """Take a batch into account. Return True once the rest of the file can change nothing."""
        for name in self.varying:
            values = batch.attributes[name]
            known = self.dtypes.get(name, values.dtype)
            is_mixed = {known.kind, values.dtype.kind} == {"i", "u"}
            self.dtypes[name] = np.dtype(np.uint64) if is_mixed else np.result_type(known, values.dtype)
            if values.dtype.kind == "f" and (np.floor(values) < values).any():
                self.fractional.add(name)
        are_types_known = len(self.fractional) == len(self.varying)
        if batch.color is None or batch.color.dtype == np.uint8:
            return are_types_known
        self.votes += depth_votes(batch.color)
        return are_types_known and self.votes[2] > max(_DECISIVE_VOTES, self.votes.sum() / 2)

    def points(self, batch: RawPoints, depth: int | None) -> Iterator[Points]:
        """Yield a batch with its final dtypes, and colours as uint8. Points without a colour come apart."""
        attributes = dict(batch.attributes)
        for name, dtype in self.dtypes.items():
            attributes[name] = exactly(attributes[name], dtype, name)
        color = batch.color
        if color is None or color.dtype == np.uint8 or not depth:
            kept = color if color is not None and color.dtype == np.uint8 else None
            yield Points(batch.positions, color=kept, **attributes)
        elif color.dtype.kind == "f" and np.isnan(color).any():
            bare = np.isnan(color).any(axis=1)
            for rows, rgb in (~bare, to_rgb(color[~bare], depth)), (bare, None):
                yield Points(batch.positions[rows], color=rgb, **{k: v[rows] for k, v in attributes.items()})
        else:
            yield Points(batch.positions, color=to_rgb(color, depth), **attributes)


@dataclass
class Cloud:
    """Turns a file's `RawPoints` into `Points`. Calling it is a `Reading`'s `read`.

    Few headers say whether white is 1, 255 or 65535, or whether a column of text is integers, so that is
    decided from the content. It can take the whole file. Batches read until then are kept in a temporary file
    so as to be decoded only once, or if they are too large, the file is read again. Colours that are all zero
    count as no colours.
    """

    batches: Callable[[int], Iterator[RawPoints]]
    request: Request
    slow: bool = False
    """Whether decoding costs more than a temporary file does."""
    varying: tuple[str, ...] = ()
    """Attributes that are integers in some batches, and floats in those with fractions or missing values."""
    findings: Findings = field(default_factory=Findings)
    _survey: _Survey | None = None

    def reading(self, count: int | None, system: System | None = None, up: Axis = "z") -> Reading:
        """Return the cloud as a file of points."""
        return Reading("points", up, self, count=count, system=system or System(), findings=self.findings)

    def __call__(self, max_items: int) -> Iterator[Points]:
        self.findings.skipped_count = 0
        for survey, batch in self._surveyed(max_items):
            depth = (self.request.color_depth or voted_depth(survey.votes)) if survey.votes.any() else None
            self.findings.color_depth = depth
            self.findings.integers = set(self.varying) - survey.fractional
            self.findings.skipped_count += batch.skipped_count
            yield from survey.points(batch, depth)

    def _surveyed(self, max_items: int) -> Iterator[tuple[_Survey, RawPoints]]:
        """Yield every batch with the finished survey, which the first pass over the file makes."""
        batches = self.batches(max_items)
        survey = self._survey
        if not survey:
            survey = _Survey(self.varying)
            with tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY) as held:
                held_count, all_held = 0, True
                for batch in batches:
                    if survey.add(batch):
                        batches = _chain(batch, batches)
                        break
                    all_held = all_held and self._hold(batch, held)
                    held_count += 1
                self._survey = survey
                if all_held:
                    held.seek(0)
                    yield from ((survey, pickle.load(held)) for _ in range(held_count))
                else:
                    batches = self.batches(max_items)
                with suppress(OSError):  # A full disk fails again when what is buffered is written.
                    held.close()
        yield from zip(itertools.repeat(survey), batches)

    def _hold(self, batch: RawPoints, held: IO[bytes]) -> bool:
        """Append a batch to the temporary file. Return False if there is no room for it."""
        if held.tell() + 2 * batch.positions.nbytes > (_HELD_ON_DISK if self.slow else _HELD_IN_MEMORY):
            return False
        try:
            pickle.dump(batch, held, pickle.HIGHEST_PROTOCOL)
            held.flush()
        except OSError:
            return False
        return True


def _chain(first: RawPoints, rest: Iterator[RawPoints]) -> Iterator[RawPoints]:
    """As `itertools.chain`, but it lets go of the first batch, which is large."""
    yield first
    del first
    yield from rest


def exactly(values: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Return an attribute's values as `dtype`, if that changes no integer."""
    if values.dtype == dtype or values.dtype.kind == "f":
        return values.astype(dtype, copy=False)
    converted = values.astype(dtype)
    if (changed := (converted.astype(values.dtype) != values) | ((converted < 0) != (values < 0))).any():
        raise inexact(name, values[changed][0])
    return converted


def inexact(name: str, value: object) -> ValueError:
    """Return the error for an integer that only rounding would fit beside an attribute's other values."""
    return ValueError(
        f"no type holds both {value} and the other values of {name!r}; give each point a 64-bit integer"
    )
