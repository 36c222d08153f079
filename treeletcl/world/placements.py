"""The table of a world's instances: each one's model and transform."""

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.compiled import plain
from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.world import transforms
from treeletcl.world.transforms import LANES

FREE = -1
"""In `Placements.models`: no instance has this index."""
MAX_INSTANCES = 1 << 24
_FAULTS = {
    transforms.NOT_FINITE: "is not finite (NaN or inf)",
    transforms.NOT_AFFINE: "must end in the row 0, 0, 0, 1, with the translation in its last column",
    transforms.SINGULAR: (
        f"is singular, or squeezes one direction over {transforms.MAX_CONDITION:,} times more than another"
    ),
}


def as_transforms(matrices: ArrayLike, name: str, shape: tuple[int, ...]) -> Float64s:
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


class Placements:
    """The model and the transform of each index. Indices are reused, so `serials` numbers the call of
    `add` that gave each out: a handle with another serial is stale.
    """

    def __init__(self) -> None:
        self.transforms = np.empty((0, 12 * LANES))
        """In blocks, as the module `transforms` has them."""
        self.models, self.serials = np.empty(0, np.int64), np.empty(0, np.int64)
        self.count = self.end = self.serial = 0
        """How many instances there are, a bound on their indices, and the last serial."""

    def check_room(self, count: int) -> None:
        """Raise unless there is room for so many more instances."""
        if self.count + count > MAX_INSTANCES:
            raise ValueError(f"that makes {self.count + count:,} instances; the most is {MAX_INSTANCES:,}")

    def add(self, model: int, rows: Float64s) -> Int64s:
        """Give the lowest free indices to instances with these transforms, and return them."""
        end = max(self.end, self.count + len(rows))
        if end > len(self.models):
            block_count = -(-end // LANES)
            self.transforms = np.append(self.transforms, np.zeros((block_count, 12 * LANES)), axis=0)
            self.models = np.append(self.models, np.full(block_count * LANES, FREE))
            self.serials = np.append(self.serials, np.zeros(block_count * LANES, np.int64))
        if self.count == self.end:
            indices = np.arange(self.end, end)
        else:
            indices = np.flatnonzero(self.models[:end] == FREE)[: len(rows)]
        self.serial += 1
        self.move(indices, rows)
        self.models[indices], self.serials[indices] = model, self.serial
        self.count, self.end = self.count + len(rows), end
        return indices

    def move(self, indices: Int64s, rows: Float64s) -> None:
        """Give some indices, which must be in range, new transforms from `as_transforms`."""
        transforms.store(rows, plain(indices), self.transforms)

    def matrices(self, indices: Int64s) -> Float64s:
        """Return a copy of some transforms, as (n, 4, 4)."""
        matrices = np.tile(np.eye(4), (len(indices), 1, 1))
        matrices[:, :3] = self.transforms.reshape(-1, 3, 4, LANES)[indices // LANES, :, :, indices % LANES]
        return matrices

    def remove(self, indices: Int64s) -> None:
        """Free distinct indices that are in use."""
        self.models[indices], self.serials[indices] = FREE, 0
        self.count -= len(indices)
