"""What all sources of a build must agree on: one coordinate system, and one colour depth for a format.

Each file is first read in its own system and depth, so none waits for another. The few that turn out to
differ from the rest are read again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.crs import System, conversion, is_same_map, name_of, scene_system
from treeletcl.errors import SourceError

_DEGREES_ASPECT = 100
"""Points that span this many times more in z than in x and y probably have those in degrees."""
_DECLARED_UP = {"gltf": "y", "vox": "z", "las": "z"}
"""The up axis of the formats that prescribe one."""


@dataclass
class SourceInfo:
    """About one source: a file, or all the arrays that the caller gave. It is filled in during reading."""

    path: Path | None
    system: System
    target: System | None = None
    """The system that it was converted to."""
    is_fixed: bool = False
    """Whether it has meshes or voxels, which are never converted."""
    bounds: Array = field(default_factory=lambda: np.empty((0, 3)))
    """Of its points, in `target`."""
    point_count: int = 0
    reader: str = ""
    color_depth: int | None = None

    def __str__(self) -> str:
        return str(self.path or "the arrays")

    def convert(self, positions: Array) -> Array:
        """Return finite positions in the `target` system. If there is none yet, the first chooses it."""
        try:
            self.target = self.target or scene_system(self.system, positions[0])
            convert = conversion(self.system, self.target)
            return convert(positions) if convert else positions
        except ValueError as error:
            raise SourceError(f"{self}: {error}") from None

    def mark_fixed(self) -> None:
        """Note that it has a mesh or voxels."""
        if not self.is_fixed:
            self.is_fixed, self.target = True, scene_system(self.system, None)

    def add(self, count: int, bounds: Array) -> None:
        """Count points that have been converted."""
        both = np.vstack([self.bounds, bounds])
        self.bounds = np.array([both.min(axis=0), both.max(axis=0)])
        self.point_count += count


def common_system(infos: Sequence[SourceInfo]) -> System:
    """Return the scene's system, and check that every source can be brought to it.

    It prefers a named system, then one with units, then that of a source which can't be converted, then the
    first.
    """
    targeted = [(info, info.target) for info in infos if info.target]
    _, target = min(
        targeted,
        key=lambda pair: (not pair[1].crs, not pair[1].units[0], bool(pair[0].path) and not pair[0].is_fixed),
        default=(None, System()),
    )
    with_system = [info for info, _ in targeted if info.system.crs or info.system.unknown]
    unknown_source = next((info for info in with_system if info.system.unknown), None)
    if unknown_source and (
        other := next((p for p in with_system if p.system.unknown != unknown_source.system.unknown), None)
    ):
        raise SourceError(
            f"{unknown_source} defines a projection of its own that is not understood, and {other} has "
            "another; convert them to one, or give crs='none' (--crs none) to take the numbers as they are"
        )
    without_crs = next((info for info, _ in targeted if not info.system.crs), None)
    for info, own in targeted:
        if without_crs and info.system.crs and target.crs and not is_same_map(info.system.crs, target.crs):
            raise SourceError(
                f"{info} is in {name_of(info.system.crs)} and becomes {name_of(target.crs)}, but no system "
                f"is known for {without_crs}; name it with crs= (--crs)"
            )
        if (info.is_fixed or not info.path) and differs(info, own, target):
            raise SourceError(f"{info}: only files of points can be brought to the others' system and units")
    return target


def differs(info: SourceInfo, own: System, target: System) -> bool:
    """Whether a source that is now in the system `own` has to be converted to be in `target`."""
    try:
        return conversion(own, target) is not None
    except ValueError as error:
        raise SourceError(f"{info}: {error}") from None


def common_depths(infos: Sequence[SourceInfo]) -> list[int | None]:
    """Return each source's colour depth.

    A file that seems to have 8 bits is taken for a dark one of 16, if most points of its format have 16.
    """
    counts: Counter[tuple[str, int | None]] = Counter()
    for info in infos:
        counts[info.reader, info.color_depth] += info.point_count
    return [
        65535 if p.color_depth == 255 and counts[p.reader, 65535] >= counts[p.reader, 255] else p.color_depth
        for p in infos
    ]


def check_upright(infos: Sequence[SourceInfo]) -> None:
    """Refuse sources that disagree on which axis is up, since one of them would lie on its side."""
    declared = {_DECLARED_UP.get(info.reader, info.system.crs and "z"): info for info in infos}
    if "y" in declared and "z" in declared:
        raise SourceError(
            f"y is up in {declared['y']}, and z in {declared['z']}; turn one of them, or give up= (--up) to "
            "join them as they are"
        )


def check_not_degrees(info: SourceInfo) -> None:
    """Refuse points without a system that seem to be in degrees: tiny in x and y, and tall in z."""
    if info.system != System() or info.point_count < 3:
        return
    *sides, height = np.ptp(info.bounds, axis=0)
    reach = np.sort(np.abs(info.bounds[:, :2]).max(axis=0))
    if min(sides) > 0 and _DEGREES_ASPECT * max(sides) < min(height, reach[1]) and (reach <= (90, 360)).all():
        raise SourceError(
            f"{info}: x and y span {sides[0]:.2g} and {sides[1]:.2g} and z {height:.3g}, so they seem to be "
            "degrees; name their system, as in crs='EPSG:4326' (--crs) for longitude and latitude, or give "
            "crs='none' to take them as they are"
        )
