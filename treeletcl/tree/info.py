"""A scene's header, as users see it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from treeletcl.arrays.types import Float64s, Int64s
from treeletcl.tree.header import Header


@dataclass(frozen=True, eq=False)
class SceneInfo:
    """What a scene holds.

    `bounds` is the low and the high corner of its voxels in world coordinates, and `voxel_bounds` the same
    as half-open indices. `corner` is the index of tree space's voxel 0. `fill` is the share of the treelets'
    bytes that isn't padding. `crs` is the coordinate system as WKT, or None; `notes` are the user's own.
    """

    voxel_count: int
    voxel_size: float
    origin: Float64s
    bounds: Float64s
    voxel_bounds: Int64s
    up: str
    attributes: dict[str, np.dtype[Any]]
    merge: dict[str, str]
    treelet_count: int
    treelet_bytes: int
    fill: float
    depth: int
    corner: Int64s
    file_bytes: int
    format_version: int
    crs: str | None
    notes: dict[str, str]

    @classmethod
    def of(cls, header: Header) -> Self:
        """Describe the state that a header holds."""
        origin, voxel_bounds = np.array(header.origin), np.array([header.low, header.high])
        return cls(
            voxel_count=header.voxel_count,
            voxel_size=header.voxel_size,
            origin=origin,
            bounds=origin + voxel_bounds * header.voxel_size,
            voxel_bounds=voxel_bounds,
            up=header.up,
            attributes={a.name: a.dtype for a in header.schema.attributes},
            merge={a.name: a.merge for a in header.schema.attributes},
            treelet_count=header.treelet_count,
            treelet_bytes=header.treelet_bytes,
            fill=header.fill,
            depth=header.depth,
            corner=np.array(header.corner),
            file_bytes=header.file_bytes,
            format_version=header.version,
            crs=header.crs,
            notes=dict(header.notes),
        )
