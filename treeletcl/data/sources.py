"""What a scene is made from: voxels, points and meshes held in arrays."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from treeletcl.arrays.types import Array, Bools, Bytes, Float64s, Int64s

WRAPS = ("repeat", "clamp", "mirror")
LEAST_ALPHA = 0.02
"""A surface fainter than this cannot be seen. It is above zero because lossy images have noise."""

_FOLD = 512
"""`bounds_of` views this many triples as one row."""
_MISALIGNMENT = 1e-3
"""Two grids line up if no voxel moves by more than this share of its side from one to the other."""


def unmasked(values: ArrayLike, missing: float = math.nan) -> Array:
    """Return an array with masked entries replaced by `missing`. `np.asarray` would drop the mask."""
    if not (isinstance(values, np.ndarray) and hasattr(values, "mask") and values.mask.any()):
        return np.asarray(values)
    return np.where(values.mask, missing, np.asarray(values))


def as_triples(values: ArrayLike, name: str) -> Array:
    """Return `values` as an (n, 3) array of real numbers, without a copy where it is one already."""
    array = unmasked(values)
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
    is_narrow = array.dtype.kind == "u" and array.itemsize < 8
    if (
        array.size
        and not is_narrow
        and not (np.abs(array).max() < 2.0**62 and (np.floor(array) == array).all())
    ):
        raise ValueError(f"{name} must hold whole numbers below 2**62; for positions, use Points")
    return array.astype(np.int64)


def as_color(values: ArrayLike, name: str = "color", channels: int = 3) -> Bytes:
    """Return RGB as uint8, from integers in 0..255 or floats in 0..1. Alpha is kept if `channels` is 4."""
    array = np.asanyarray(values)
    if array.dtype.kind not in "iuf" or array.shape[-1:] not in ((3,), (4,)):
        raise ValueError(f"{name} must hold RGB triples, not {array.dtype} of shape {array.shape}")
    top = 1 if array.dtype.kind == "f" else 255
    array = unmasked(array[..., :channels], top)
    if array.dtype == np.uint8:
        return array
    if array.size and not (array.min() >= 0 and array.max() <= top):
        raise ValueError(
            f"{name} runs from {array.min()} to {array.max()}; give integers in 0..255 or floats in 0..1"
        )
    return (np.rint(array * 255) if top == 1 else array).astype(np.uint8)


def as_attributes(attributes: dict[str, ArrayLike | None], count: int) -> dict[str, Array]:
    """Return each attribute with `count` rows. A scalar, or a single colour, is broadcast."""
    arrays = {}
    for name, values in attributes.items():
        if values is None:
            continue
        array = as_color(values) if name == "color" else unmasked(values)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"attribute {name!r} must hold numbers or booleans, not {array.dtype}")
        if array.ndim == (1 if name == "color" else 0):
            array = np.broadcast_to(array, (count, *array.shape))
        if len(array) != count or (name == "color" and array.ndim != 2):
            raise ValueError(f"attribute {name!r} has shape {array.shape}; it needs {count} rows")
        arrays[name] = array
    return arrays


def with_color(arrays: Mapping[str, Array], count: int) -> dict[str, Array]:
    """Return attributes with the colour that voxels get when they are given none: white."""
    return {"color": np.broadcast_to(np.uint8(255), (count, 3)), **arrays}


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


def is_filled(elements: Array) -> Bools:
    """Return which elements of a dense grid hold a voxel."""
    filled: Bools = np.abs(elements) > 0 if elements.dtype.kind == "f" else elements.astype(bool, copy=False)
    return filled


@dataclass(frozen=True, init=False)
class VoxelGrid:
    """Where voxels lie in the world: voxel (i, j, k) starts at ``origin + (i, j, k) * voxel_size``.

    `up` is "x", "y" or "z", or None where it isn't known.
    """

    origin: tuple[float, float, float]
    voxel_size: float
    up: str | None

    def __init__(self, origin: ArrayLike = (0, 0, 0), voxel_size: float = 1.0, up: str | None = None) -> None:
        points = as_triples(origin, "origin").astype(np.float64)
        if len(points) != 1 or not np.isfinite(points).all():
            raise ValueError(f"origin must be three finite numbers, not {origin!r}")
        if not isinstance(voxel_size, numbers.Real):
            raise TypeError(f"voxel_size must be a number, not {type(voxel_size).__name__}")
        if not 0 < float(voxel_size) < math.inf:
            raise ValueError(f"voxel_size is {voxel_size}; it must be positive and finite")
        if up not in (None, "x", "y", "z"):
            raise ValueError(f"up is {up!r}; it must be 'x', 'y' or 'z'")
        vars(self).update(origin=tuple(points[0].tolist()), voxel_size=float(voxel_size), up=up)

    def __str__(self) -> str:
        return f"origin {self.origin}, voxel size {self.voxel_size}" + (f", {self.up} up" if self.up else "")

    def shift_to(self, other: "VoxelGrid", bounds: Array) -> Int64s | None:
        """Return the offset from this grid's indices to `other`'s, valid between the corners `bounds`.

        Return None if the grids don't line up: their faces don't coincide, or their up axes differ.
        """
        with np.errstate(over="ignore", invalid="ignore"):
            corners = bounds + np.array([[0.0], [1.0]])
            apart = np.subtract(self.origin, other.origin) + corners * (self.voxel_size - other.voxel_size)
            moves = apart / other.voxel_size
            shift: Array = np.rint(moves[0])
            fits = (np.abs(moves - shift) <= _MISALIGNMENT).all() and (np.abs(shift) < 2.0**61).all()
        is_upright = self.up == other.up or None in (self.up, other.up)
        return shift.astype(np.int64) if fits and is_upright else None


@dataclass(frozen=True, init=False, eq=False)
class Voxels:
    """Voxels by integer index, with any named attributes. Of repeated voxels the last wins.

    With a `grid` they have a position in the world, which builds and edits keep. Those from a scene have its
    grid. Without one, their indices refer to the grid of whatever scene they join.
    """

    coords: Array
    attributes: dict[str, Array]
    grid: VoxelGrid | None

    def __init__(
        self, coords: ArrayLike, grid: VoxelGrid | None = None, /, **attributes: ArrayLike | None
    ) -> None:
        _refuse_grid_as_attributes(grid, attributes)
        indices = as_indices(coords, "coords")
        vars(self).update(coords=indices, attributes=as_attributes(attributes, len(indices)), grid=grid)

    def __len__(self) -> int:
        return len(self.coords)

    def coords_on(self, grid: VoxelGrid) -> Array:
        """Return the voxels' indices on another grid, or raise `ValueError` if theirs doesn't line up."""
        if self.grid is None or self.grid == grid or not len(self):
            return self.coords
        if (shift := self.grid.shift_to(grid, bounds_of(self.coords))) is None:
            raise ValueError(
                f"the voxels' grid ({self.grid}) doesn't line up with the scene's ({grid}). Build both with "
                "the same voxel_size and up, or go by index with Voxels(voxels.coords, **voxels.attributes)"
            )
        coords: Array = self.coords + shift
        return coords

    @classmethod
    def from_dense(
        cls, occupied: ArrayLike, grid: VoxelGrid | None = None, /, **attributes: ArrayLike
    ) -> Self:
        """Take the elements of an (x, y, z) array that are not zero, NaN or masked.

        Attributes are arrays over the same grid.
        """
        elements = unmasked(occupied, False)
        if elements.ndim != 3:
            raise ValueError(f"a dense grid must have three axes, not shape {elements.shape}")
        _refuse_grid_as_attributes(grid, attributes)
        where = np.unravel_index(np.flatnonzero(is_filled(elements)), elements.shape)
        dense = {name: np.asanyarray(values) for name, values in attributes.items()}
        for name, values in dense.items():
            if values.shape[:3] != elements.shape:
                raise ValueError(
                    f"attribute {name!r} has shape {values.shape}; the grid has {elements.shape}"
                )
        return cls(np.stack(where, axis=1), grid, **{name: values[where] for name, values in dense.items()})


def _refuse_grid_as_attributes(grid: object, attributes: Mapping[str, object]) -> None:
    """Every keyword names an attribute, so a grid given by keywords would be silently misread."""
    usage = "Voxels(coords, VoxelGrid(origin, voxel_size, up), **attributes)"
    if not isinstance(grid, VoxelGrid | None):
        raise TypeError(f"the second argument is a {type(grid).__name__}; write {usage}")
    forms = {"grid": VoxelGrid, "origin": tuple, "voxel_size": numbers.Real, "up": str}
    for name, form in forms.items():
        if isinstance(attributes.get(name), form):
            raise TypeError(f"to place voxels, write {usage}; for an attribute named {name!r}, give an array")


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
    face) and `texture` (an image, top row first) at `uv` (one pair a vertex, v upwards). Each is RGB or RGBA.
    Where the product's alpha is below `alpha_cutoff`, there is no voxel. `wrap` says what lies beyond the
    image: "repeat", "clamp" or "mirror", or a pair of those for u and v.
    """

    vertices: Array
    faces: Array
    color: Bytes | None
    face_color: Bytes | None
    uv: Float64s | None
    texture: Bytes | None
    wrap: tuple[str, str]
    alpha_cutoff: float

    def __init__(
        self,
        vertices: ArrayLike,
        faces: ArrayLike,
        color: ArrayLike | None = None,
        *,
        face_color: ArrayLike | None = None,
        uv: ArrayLike | None = None,
        texture: ArrayLike | None = None,
        wrap: str | tuple[str, str] = "repeat",
        alpha_cutoff: float = LEAST_ALPHA,
    ) -> None:
        vertices = as_triples(vertices, "vertices")
        faces = as_indices(faces, "faces")
        if faces.size and not (faces.min() >= 0 and faces.max() < len(vertices)):
            raise ValueError(f"faces name vertices {faces.min()} to {faces.max()}; there are {len(vertices)}")
        if not np.isfinite(vertices).all():
            is_finite = np.isfinite(vertices).min(axis=1)
            if len(faulty := faces[~is_finite[faces]]):
                raise ValueError(f"vertex {faulty[0]} is not finite")
            vertices = np.where(is_finite[:, None], vertices, 0)
        wraps = (wrap, wrap) if isinstance(wrap, str) else tuple(wrap)
        if len(wraps) != 2 or not set(wraps) <= set(WRAPS):
            raise ValueError(f"wrap is {wrap!r}; it must be one of {', '.join(WRAPS)}, or a pair of those")
        if not 0 <= alpha_cutoff <= 1:
            raise ValueError(f"alpha_cutoff is {alpha_cutoff}; it must be from 0 to 1")
        if (uv is None) != (texture is None):
            raise ValueError("uv and texture go together; give both or neither")
        if uv is not None and texture is not None:
            uv, texture = np.asarray(uv, np.float64), as_color(texture, "texture", 4)
            if uv.shape != (len(vertices), 2):
                raise ValueError(f"uv must have shape ({len(vertices)}, 2), not {uv.shape}")
            if texture.ndim != 3 or not texture.size:
                raise ValueError(f"texture must have shape (height, width, 3 or 4), not {texture.shape}")
        vars(self).update(
            vertices=vertices,
            faces=faces,
            color=_color_rows(color, "color", len(vertices)),
            face_color=_color_rows(face_color, "face_color", len(faces)),
            uv=uv,
            texture=texture,
            wrap=wraps,
            alpha_cutoff=float(alpha_cutoff),
        )

    def __len__(self) -> int:
        return len(self.faces)


def _color_rows(values: ArrayLike | None, name: str, count: int) -> Bytes | None:
    """Return `count` colours, with alpha only if it is in use. A single colour is broadcast."""
    if values is None:
        return None
    colors = as_color(values, name, 4)
    if colors.shape[:-1] not in ((), (count,)):
        raise ValueError(f"{name} has shape {colors.shape}; it needs {count} rows")
    colors = colors[..., :3] if (colors[..., 3:] == 255).all() else colors
    return colors if colors.ndim == 2 else np.broadcast_to(colors, (count, len(colors)))


Chunk = Voxels | Points | Mesh
