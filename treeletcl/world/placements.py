"""Where a world's instances stand. Arrays have the instance as their last axis, which NumPy is fastest at."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.sources import Array

FREE = -1
"""As an index's model: no instance has that index."""
MAX_INSTANCES = 1 << 24
_MAX_CONDITION = 1 << 20
"""A ray's direction has 24 bits, and a transform that squeezes one axis this much leaves it four."""
_LAST_ROW = np.array([[0.0], [0.0], [0.0], [1.0]])

Rows = slice | Array


class Transforms(NamedTuple):
    """Invertible affine transforms: `forward` (3, 4, n), its linear part's `inverse` (3, 3, n), and `gain`,
    which is the largest magnitude in each inverse."""

    forward: Array
    inverse: Array
    gain: Array

    @classmethod
    def of(cls, matrices: ArrayLike, name: str, shape: tuple[int, ...]) -> Self:
        """Check the argument `name`, which must be an array of `shape` 4 x 4 matrices."""
        given = np.asarray(matrices)
        if given.dtype.kind not in "iuf":
            raise TypeError(f"{name} must hold real numbers, not {given.dtype}")
        if given.shape != (*shape, 4, 4):
            raise ValueError(f"{name} must have shape {(*shape, 4, 4)}, not {given.shape}")
        whole = np.array(given.reshape(-1, 4, 4).transpose(1, 2, 0), np.float64, order="C")
        linear, inverse = whole[:3, :3], np.empty((3, 3, whole.shape[2]))
        with np.errstate(all="ignore"):
            for row, column in np.ndindex(3, 3):
                above, below, cofactor = linear[column - 2], linear[column - 1], inverse[row, column]
                np.multiply(above[row - 2], below[row - 1], out=cofactor)
                cofactor -= above[row - 1] * below[row - 2]
            inverse *= 1 / np.einsum("in,in->n", linear[0], inverse[:, 0])
            gain = _magnitude(inverse)
            condition = gain * _magnitude(linear)
            is_invertible = (condition > 0) & (condition <= _MAX_CONDITION)
            is_affine = np.abs(whole[3] - _LAST_ROW).max(axis=0) < 1e-12
        if not (is_invertible & is_affine & np.isfinite(whole[:3, 3]).all(axis=0)).all():
            singular = (
                f"is singular, or squeezes one direction over {_MAX_CONDITION:,} times more than another"
            )
            for is_right, fault in (
                (np.isfinite(whole).all(axis=(0, 1)), "is not finite (NaN or inf)"),
                (is_affine, "must end in the row 0, 0, 0, 1, with the translation in its last column"),
                (is_invertible, singular),
            ):
                if not np.all(is_right):
                    first = np.argmin(is_right)
                    label = f"{name}[{first}]" if shape else name
                    raise ValueError(f"{label} {fault}: {whole[..., first].tolist()}")
        return cls(whole[:3], inverse, gain)


def _magnitude(matrices: Array) -> Array:
    largest: Array = np.maximum(matrices.max(axis=(0, 1)), -matrices.min(axis=(0, 1)))
    return largest


def as_rows(indices: Array) -> Rows:
    """Return consecutive indices as a slice, which is ten times faster to store through."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(indices.item(0), indices.item(-1) + 1)
    return indices


class Placements:
    """The model and the transform of each index. `serials` tells which call of `add` gave it out."""

    def __init__(self) -> None:
        self.transforms = Transforms(np.empty((3, 4, 0)), np.empty((3, 3, 0)), np.empty(0))
        self.models, self.serials = np.empty(0, np.int64), np.empty(0, np.int64)
        self.count = self.end = 0
        """How many instances there are, and a bound on their indices."""
        self.serial = 0

    def check_room(self, count: int) -> None:
        """Raise unless there is room for so many more instances."""
        if self.count + count > MAX_INSTANCES:
            raise ValueError(f"that makes {self.count + count:,} instances; the most is {MAX_INSTANCES:,}")

    def add(self, model: int, transforms: Transforms) -> Array:
        """Give the lowest free indices to new instances, and return those."""
        count = len(transforms.gain)
        end = max(self.end, self.count + count)
        if end > len(self.models):
            self._grow(max(end, 2 * len(self.models)))
        if self.count == self.end:
            indices = np.arange(self.end, end)
        else:
            indices = np.flatnonzero(self.models[:end] == FREE)[:count]
        self.serial += 1
        self.move(as_rows(indices), transforms)
        self.models[indices], self.serials[indices] = model, self.serial
        self.count, self.end = self.count + count, end
        return indices

    def move(self, rows: Rows, transforms: Transforms) -> None:
        """Replace some transforms."""
        for own, given in zip(self.transforms, transforms, strict=True):
            own[..., rows] = given

    def remove(self, indices: Array) -> None:
        """Free distinct indices that are in use."""
        self.models[indices], self.serials[indices] = FREE, 0
        self.count -= len(indices)

    def matrices(self, rows: Rows) -> Array:
        """Return some transforms as (n, 4, 4)."""
        forward = self.transforms.forward[..., rows]
        last_rows = np.broadcast_to(_LAST_ROW, (1, 4, forward.shape[2]))
        return np.ascontiguousarray(np.concatenate([forward, last_rows]).transpose(2, 0, 1))

    def _grow(self, capacity: int) -> None:
        def longer(array: Array, fill: int = 0) -> Array:
            more = np.full((*array.shape[:-1], capacity - array.shape[-1]), fill, array.dtype)
            return np.concatenate([array, more], axis=-1)

        self.transforms = Transforms(*map(longer, self.transforms))
        self.models, self.serials = longer(self.models, FREE), longer(self.serials)
