"""Where a world's instances stand."""

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.compiled import plain
from treeletcl.arrays.types import Array
from treeletcl.world import transforms

FREE = -1
"""As an index's model: no instance has that index."""
MAX_INSTANCES = 1 << 24
_FAULTS = {
    transforms.NOT_FINITE: "is not finite (NaN or inf)",
    transforms.NOT_AFFINE: "must end in the row 0, 0, 0, 1, with the translation in its last column",
    transforms.SINGULAR: (
        f"is singular, or squeezes one direction over {transforms.MAX_CONDITION:,} times more than another"
    ),
}

Rows = slice | Array


def as_transforms(matrices: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
    """Check the argument `name`, an array of `shape` invertible affine matrices, and return it as (n, 16)."""
    given = np.asarray(matrices)
    if given.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {given.dtype}")
    if given.shape != (*shape, 4, 4):
        raise ValueError(f"{name} must have shape {(*shape, 4, 4)}, not {given.shape}")
    rows = plain(given, np.float64).reshape(-1, 16)
    row, fault = transforms.first_fault(rows)
    if fault:
        label = f"{name}[{row}]" if shape else name
        raise ValueError(f"{label} {_FAULTS[fault]}: {rows[row].reshape(4, 4).tolist()}")
    return rows


def as_rows(indices: Array) -> Rows:
    """Return consecutive indices as a slice, which is faster to store through."""
    if len(indices) and (indices[1:] - indices[:-1] == 1).all():
        return slice(indices.item(0), indices.item(-1) + 1)
    return indices


class Placements:
    """The model and the transform of each index. `serials` tells which call of `add` gave it out."""

    def __init__(self) -> None:
        self.transforms = np.empty((0, 16))
        self.models, self.serials = np.empty(0, np.int64), np.empty(0, np.int64)
        self.count = self.end = self.serial = 0
        """How many instances there are, a bound on their indices, and the last serial."""

    def check_room(self, count: int) -> None:
        """Raise unless there is room for so many more instances."""
        if self.count + count > MAX_INSTANCES:
            raise ValueError(f"that makes {self.count + count:,} instances; the most is {MAX_INSTANCES:,}")

    def add(self, model: int, rows: Array) -> Array:
        """Give the lowest free indices to instances with these transforms, and return them."""
        end = max(self.end, self.count + len(rows))
        if end > len(self.models):
            self.transforms = np.append(self.transforms, np.empty((end, 16)), axis=0)
            self.models = np.append(self.models, np.full(end, FREE))
            self.serials = np.append(self.serials, np.zeros(end, np.int64))
        if self.count == self.end:
            indices = np.arange(self.end, end)
        else:
            indices = np.flatnonzero(self.models[:end] == FREE)[: len(rows)]
        self.serial += 1
        self.transforms[indices], self.models[indices], self.serials[indices] = rows, model, self.serial
        self.count, self.end = self.count + len(rows), end
        return indices

    def remove(self, indices: Array) -> None:
        """Free distinct indices that are in use."""
        self.models[indices], self.serials[indices] = FREE, 0
        self.count -= len(indices)
