"""What a scene is made from: voxels, points and meshes held in arrays."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

_FOLD = 512


def as_triples(values: ArrayLike, name: str) -> Array:
    """Return `values` as an (n, 3) array of real numbers, without a copy where it is one already."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if array.shape in ((0,), (3,)):
        array = array.reshape(-1, 3)
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(f"{name} must have shape (n, 3), not {array.shape}")
    return array


def as_indices(values: ArrayLike, name: str) -> Array:
    """Return `values` as an (n, 3) array of signed integers; floats must be whole."""
    array = as_triples(values, name)
    if array.dtype.kind == "i":
        return array
    if array.size and not (np.abs(array).max() < 2.0**62 and (np.floor(array) == array).all()):
        raise ValueError(f"{name} must hold whole numbers below 2**62; for positions, use Points")
    return array.astype(np.int64)


def as_color(values: ArrayLike, name: str = "color") -> Array:
    """Return RGB as uint8, from integers in 0..255 or floats in 0..1. Alpha is dropped."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or array.shape[-1:] not in ((3,), (4,)):
        raise ValueError(f"{name} must hold RGB triples, not {array.dtype} of shape {array.shape}")
    array = array[..., :3]
    if array.dtype == np.uint8:
        return array
    top = 1 if array.dtype.kind == "f" else 255
    if array.size and not (array.min() >= 0 and array.max() <= top):
        raise ValueError(
            f"{name} runs from {array.min()} to {array.max()}; give integers in 0..255 or floats in 0..1"
        )
    return (np.rint(array * 255) if top == 1 else array).astype(np.uint8)


def as_attributes(attributes: dict[str, ArrayLike | None], count: int) -> dict[str, Array]:
    """Return one row an item for each attribute. A scalar, or a single colour, stands for every item."""
    arrays = {}
    for name, values in attributes.items():
        if values is None:
            continue
        array = as_color(values) if name == "color" else np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"attribute {name!r} must hold numbers or booleans, not {array.dtype}")
        if array.ndim == (1 if name == "color" else 0):
            array = np.broadcast_to(array, (count, *array.shape))
        if len(array) != count or (name == "color" and array.ndim != 2):
            raise ValueError(f"attribute {name!r} has shape {array.shape}; it needs {count} rows")
        arrays[name] = array
    return arrays


def bounds_of(triples: Array) -> Array:
    """Return the least and the greatest value of each column, as int64 or float64; NaN where one is NaN."""
    lows = highs = triples
    if len(triples) > _FOLD and triples.flags.c_contiguous:
        # NumPy reduces long rows many times as fast as rows of three.
        rest = len(triples) % _FOLD
        folded = triples[rest:].reshape(-1, 3 * _FOLD)
        lows, highs = (
            np.vstack([triples[:rest], f(folded, axis=0).reshape(-1, 3)]) for f in (np.min, np.max)
        )
    bounds = [[column.min() for column in lows.T], [column.max() for column in highs.T]]
    return np.array(bounds, np.float64 if triples.dtype.kind == "f" else np.int64)


def is_filled(cells: Array) -> Array:
    """Return which cells of a dense grid hold a voxel."""
    filled: Array = np.abs(cells) > 0 if cells.dtype.kind == "f" else cells.astype(bool, copy=False)
    return filled


@dataclass(frozen=True, init=False, eq=False)
class Voxels:
    """Voxels by integer index, with any named attributes. Of repeated voxels the last wins."""

    coords: Array
    attributes: dict[str, Array]

    def __init__(self, coords: ArrayLike, /, **attributes: ArrayLike | None) -> None:
        object.__setattr__(self, "coords", as_indices(coords, "coords"))
        object.__setattr__(self, "attributes", as_attributes(attributes, len(self.coords)))

    def __len__(self) -> int:
        return len(self.coords)

    @classmethod
    def from_dense(cls, occupied: ArrayLike, /, **attributes: ArrayLike) -> Self:
        """Take the cells of an (x, y, z) array that are neither zero nor NaN.

        Attributes are arrays over the same grid.
        """
        grid = np.asarray(occupied)
        if grid.ndim != 3:
            raise ValueError(f"a dense grid must have three axes, not shape {grid.shape}")
        where = np.unravel_index(np.flatnonzero(is_filled(grid)), grid.shape)
        dense = {name: np.asarray(values) for name, values in attributes.items()}
        for name, values in dense.items():
            if values.shape[:3] != grid.shape:
                raise ValueError(f"attribute {name!r} has shape {values.shape}; the grid has {grid.shape}")
        return cls(np.stack(where, axis=1), **{name: values[where] for name, values in dense.items()})


@dataclass(frozen=True, init=False, eq=False)
class Points:
    """Positions in world coordinates, with any named attributes. Points in one voxel are merged."""

    positions: Array
    attributes: dict[str, Array]

    def __init__(self, positions: ArrayLike, /, **attributes: ArrayLike | None) -> None:
        object.__setattr__(self, "positions", as_triples(positions, "positions"))
        object.__setattr__(self, "attributes", as_attributes(attributes, len(self.positions)))

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(frozen=True, init=False, eq=False)
class Mesh:
    """Triangles in world coordinates.

    A voxel's colour is the product of those that are given: `color` (one a vertex), `face_color` (one a
    face) and `texture` (an RGB image, repeating, top row first) at `uv` (one pair a vertex, v upwards).
    """

    vertices: Array
    faces: Array
    color: Array | None
    face_color: Array | None
    uv: Array | None
    texture: Array | None

    def __init__(
        self,
        vertices: ArrayLike,
        faces: ArrayLike,
        color: ArrayLike | None = None,
        *,
        face_color: ArrayLike | None = None,
        uv: ArrayLike | None = None,
        texture: ArrayLike | None = None,
    ) -> None:
        vertices = as_triples(vertices, "vertices")
        faces = as_indices(faces, "faces")
        if not np.isfinite(vertices).all():
            raise ValueError(f"vertex {np.argmin(np.isfinite(vertices).all(axis=1))} is not finite")
        if faces.size and not (faces.min() >= 0 and faces.max() < len(vertices)):
            raise ValueError(f"faces name vertices {faces.min()} to {faces.max()}; there are {len(vertices)}")
        if (uv is None) != (texture is None):
            raise ValueError("uv and texture go together; give both or neither")
        if uv is not None and texture is not None:
            uv, texture = np.asarray(uv, np.float64), as_color(texture, "texture")
            if uv.shape != (len(vertices), 2):
                raise ValueError(f"uv must have shape ({len(vertices)}, 2), not {uv.shape}")
            if texture.ndim != 3 or not texture.size:
                raise ValueError(f"texture must have shape (height, width, 3), not {texture.shape}")
        vars(self).update(
            vertices=vertices,
            faces=faces,
            color=as_attributes({"color": color}, len(vertices)).get("color"),
            face_color=as_attributes({"color": face_color}, len(faces)).get("color"),
            uv=uv,
            texture=texture,
        )

    def __len__(self) -> int:
        return len(self.faces)


Chunk = Voxels | Points | Mesh
