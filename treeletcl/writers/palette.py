"""A palette of at most 255 colours: the scene's own if they fit, else the best that k-means finds."""

from collections.abc import Iterable

import numpy as np

from treeletcl.arrays.types import Bytes, Float64s, UInt32s

SIZE = 255
_SAMPLE = 1 << 14
_ROUNDS = 6
_STEP = 256  # Larger products go to BLAS's threads, whose waiting costs far more than the work.


class Palette:
    """The palette's `colors`, and a table from each 24-bit colour to its nearest entry."""

    def __init__(self, chunks: Iterable[Bytes]) -> None:
        """`chunks` are (n, 3) uint8 colours."""
        counts = np.zeros(1 << 24, np.uint32)
        for colors in chunks:
            np.add.at(counts, _keys(colors), np.uint32(1))
        keys = np.flatnonzero(counts != 0).astype("<u4")
        distinct = keys.view(np.uint8).reshape(-1, 4)[:, :3]
        self.colors = distinct if len(keys) <= SIZE else _reduce(distinct, counts[keys])
        self._index_of_key = np.zeros(1 << 24, np.uint8)
        self._index_of_key[keys] = _nearest(distinct, self.colors)

    def indices(self, colors: Bytes) -> Bytes:
        """Return the nearest entry for each of `colors`, which were among those given at the start."""
        return self._index_of_key.take(_keys(colors))


def _keys(colors: Bytes) -> UInt32s:
    """Return each colour as one 24-bit number."""
    padded = np.zeros((len(colors), 4), np.uint8)
    for channel in range(3):
        padded[:, channel] = colors[:, channel]
    return padded.view("<u4")[:, 0]


def _nearest(colors: Bytes, palette: Bytes | Float64s) -> Bytes:
    """Return each colour's nearest entry. For a colour c, that is the e with the largest c.e - e.e / 2."""
    entries = palette.astype(np.float32).T
    entries = np.vstack([entries, (entries**2).sum(axis=0) / -2])
    rows = np.ones((_STEP, 4), np.float32)
    nearest = np.empty(len(colors), np.uint8)
    for start in range(0, len(colors), _STEP):
        part = colors[start : start + _STEP]
        rows[: len(part), :3] = part
        nearest[start : start + _STEP] = (rows[: len(part)] @ entries).argmax(axis=1)
    return nearest


def _reduce(colors: Bytes, counts: UInt32s) -> Bytes:
    """Choose SIZE colours: Pillow's quantizer seeds a few rounds of k-means on a weighted sample."""
    from PIL import Image

    # A colour weighs the square root of its count, so that a dominant one leaves entries for the rare.
    weights = np.cumsum(np.sqrt(counts, dtype=np.float32), dtype=np.float64)
    sample = colors[np.searchsorted(weights, np.linspace(0, weights[-1], _SAMPLE, endpoint=False))]
    seeds = Image.fromarray(sample[None]).quantize(SIZE, Image.Quantize.MAXCOVERAGE).getpalette()
    palette = np.array(seeds, np.float64).reshape(-1, 3)[:SIZE]
    for _ in range(_ROUNDS):
        nearest = _nearest(sample, palette)
        members = np.bincount(nearest, minlength=len(palette))[:, None]
        sums = np.stack([np.bincount(nearest, channel, len(palette)) for channel in sample.T], axis=1)
        np.divide(sums, members, out=palette, where=members > 0)
    return np.rint(palette).astype(np.uint8)
