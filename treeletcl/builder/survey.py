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

_NEEDLE = 100
_DECLARED_UP = {"gltf": "y", "vox": "z", "las": "z"}
"""The up axis of the formats that prescribe one."""


@dataclass
class Part:
    """A file, or all the arrays that the caller gave. It is filled in while it is read."""

    path: Path | None
    system: System
    target: System | None = None
    """The system that it was brought to."""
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
        """Return finite positions in the target system, which the first of them chooses if none is set."""
        try:
            self.target = self.target or scene_system(self.system, positions[0])
            convert = conversion(self.system, self.target)
            return convert(positions) if convert else positions
        except ValueError as error:
            raise SourceError(f"{self}: {error}") from None

    def fix(self) -> None:
        """Note that it has a mesh or voxels."""
        if not self.is_fixed:
            self.is_fixed, self.target = True, scene_system(self.system, None)

    def add(self, count: int, bounds: Array) -> None:
        """Count points that have been converted."""
        both = np.vstack([self.bounds, bounds])
        self.bounds = np.array([both.min(axis=0), both.max(axis=0)])
        self.point_count += count


def common_system(parts: Sequence[Part]) -> System:
    """Return the scene's system: that of the first part that names one, but the arrays' before a file's."""
    targeted = [(part, part.target) for part in parts if part.target]
    _, target = min(
        targeted,
        key=lambda pair: (not pair[1].crs, not pair[1].units[0], bool(pair[0].path) and not pair[0].is_fixed),
        default=(None, System()),
    )
    stating = [part for part, _ in targeted if part.system.crs or part.system.unknown]
    odd = next((part for part in stating if part.system.unknown), None)
    if odd and (other := next((p for p in stating if p.system.unknown != odd.system.unknown), None)):
        raise SourceError(
            f"{odd} defines a projection of its own that is not understood, and {other} has another; "
            "convert them to one, or give crs='none' (--crs none) to take the numbers as they are"
        )
    nameless = next((part for part, _ in targeted if not part.system.crs), None)
    for part, own in targeted:
        if nameless and part.system.crs and target.crs and not is_same_map(part.system.crs, target.crs):
            raise SourceError(
                f"{part} is in {name_of(part.system.crs)} and becomes {name_of(target.crs)}, but no system "
                f"is known for {nameless}; name it with crs= (--crs)"
            )
        if (part.is_fixed or not part.path) and differs(part, own, target):
            raise SourceError(f"{part}: only files of points can be brought to the others' system and units")
    return target


def differs(part: Part, own: System, target: System) -> bool:
    """Return whether a part that was brought to `own` has to move to be in `target`."""
    try:
        return conversion(own, target) is not None
    except ValueError as error:
        raise SourceError(f"{part}: {error}") from None


def common_depths(parts: Sequence[Part]) -> list[int | None]:
    """Return each part's colour depth. Where most points of a format have 16 bits, so has a dark tile."""
    counts: Counter[tuple[str, int | None]] = Counter()
    for part in parts:
        counts[part.reader, part.color_depth] += part.point_count
    return [
        65535 if p.color_depth == 255 and counts[p.reader, 65535] >= counts[p.reader, 255] else p.color_depth
        for p in parts
    ]


def check_upright(parts: Sequence[Part]) -> None:
    """Refuse sources that disagree on which axis is up, since one of them would lie on its side."""
    declared = {_DECLARED_UP.get(part.reader, part.system.crs and "z"): part for part in parts}
    if "y" in declared and "z" in declared:
        raise SourceError(
            f"y is up in {declared['y']}, and z in {declared['z']}; turn one of them, or give up= (--up) to "
            "join them as they are"
        )


def check_not_degrees(part: Part) -> None:
    """Refuse points without a system that seem to be in degrees: tiny in x and y, and tall in z."""
    if part.system != System() or part.point_count < 3:
        return
    *sides, height = np.ptp(part.bounds, axis=0)
    reach = np.sort(np.abs(part.bounds[:, :2]).max(axis=0))
    if min(sides) > 0 and _NEEDLE * max(sides) < min(height, reach[1]) and (reach <= (90, 360)).all():
        raise SourceError(
            f"{part}: x and y span {sides[0]:.2g} and {sides[1]:.2g} and z {height:.3g}, so they seem to be "
            "degrees; name their system, as in crs='EPSG:4326' (--crs) for longitude and latitude, or give "
            "crs='none' to take them as they are"
        )
