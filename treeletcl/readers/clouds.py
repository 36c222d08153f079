"""Batches of a cloud as Points, with the colour depth and the dtypes decided once for the whole file."""

import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from treeletcl.readers.colors import brightest, color_depth, to_rgb
from treeletcl.sources import Array, Points

_HELD_IN_MEMORY = 16 << 20
_HELD_ON_DISK = 1 << 30


@dataclass(frozen=True)
class Batch:
    """Points whose colours are still on the file's own scale."""

    positions: Array
    color: Array | None = None
    attributes: dict[str, Array] = field(default_factory=dict)


@dataclass
class _Survey:
    """What the batches so far tell about the file."""

    top: float = 0
    whole: set[str] = field(default_factory=set)
    """The untyped attributes that have held only integers."""

    def add(self, batch: Batch) -> bool:
        """Return whether no later batch can change the outcome."""
        self.whole = {name for name in self.whole if _is_whole(batch.attributes[name])}
        if batch.color is not None and batch.color.dtype != np.uint8:
            if (
                batch.color.dtype.kind != "u"
                and (darkest := np.fmin.reduce(batch.color, None, initial=0)) < -0.25
            ):
                raise ValueError(
                    f"a colour is {darkest:g}; if those columns are something else, name them with "
                    "columns= (--columns)"
                )
            self.top = max(self.top, brightest(batch.color))
            return self.top >= 256 and not self.whole
        return not self.whole

    def points(self, batch: Batch) -> Points:
        color = batch.color
        if color is not None and color.dtype != np.uint8:
            color = to_rgb(color, color_depth(self.top, color.dtype.kind != "f")) if self.top else None
        attributes = {k: v.astype(np.int64) if k in self.whole else v for k, v in batch.attributes.items()}
        return Points(batch.positions, color=color, **attributes)


@dataclass
class Cloud:
    """A Reading's `read`, for a file whose header does not tell how bright white is.

    Colours that are all zero are no colours. Deciding can take the whole file: what is read meanwhile
    is held, so that it is decoded once, unless that would be too much.
    """

    batches: Callable[[int], Iterator[Batch]]
    slow: bool = False
    """Whether decoding costs more than a temporary file does."""
    untyped: tuple[str, ...] = ()
    """Attributes that come as float64, and become int64 if all their values are whole."""
    _survey: _Survey | None = None

    def __call__(self, max_items: int) -> Iterator[Points]:
        batches = self.batches(max_items)
        survey = self._survey
        if not survey:
            survey = _Survey(whole=set(self.untyped))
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
                    yield from (survey.points(pickle.load(held)) for _ in range(held_count))
                else:
                    batches = self.batches(max_items)
                with suppress(OSError):  # A full disk fails again when what is buffered is written.
                    held.close()
        yield from map(survey.points, batches)

    def _hold(self, batch: Batch, held: IO[bytes]) -> bool:
        if held.tell() + 2 * batch.positions.nbytes > (_HELD_ON_DISK if self.slow else _HELD_IN_MEMORY):
            return False
        try:
            pickle.dump(batch, held, pickle.HIGHEST_PROTOCOL)
            held.flush()
        except OSError:
            return False
        return True


def _chain(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    del first
    yield from rest


def _is_whole(values: Array) -> bool:
    return bool(((np.floor(values) == values) & (np.abs(values) <= 2**53)).all())
