"""Digging, building and painting where a ray hits."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treeletcl.data.shapes import Sphere
from treeletcl.scene import Scene
from treeletcl.scene.results import Hits

TOOLS = ("move", "dig", "build", "paint")
_COLORS = ((214, 64, 52), (240, 190, 60), (84, 168, 82), (60, 120, 214), (240, 240, 235), (40, 40, 44))
_RADII = 0.5, 256.0


@dataclass
class BrushSettings:
    """One of `TOOLS`, a radius in voxels, and the attributes that it lays down."""

    radius: float
    tool: str = TOOLS[0]
    attributes: dict[str, Any] = field(default_factory=dict)

    def resize(self, factor: float) -> None:
        """Grow or shrink, down to a single voxel."""
        self.radius = min(max(self.radius * factor, _RADII[0]), _RADII[1])

    def next_color(self) -> None:
        """Take the next colour of a small palette."""
        color = self.attributes.get("color")
        index = _COLORS.index(color) + 1 if color in _COLORS else 0
        self.attributes["color"] = _COLORS[index % len(_COLORS)]

    def pick(self, hits: Hits) -> None:
        """Take the attributes of the voxel that one ray hit."""
        self.attributes = {name: values[0] for name, values in hits.attributes.items()}
        if "color" in self.attributes:
            self.attributes["color"] = tuple(self.attributes["color"].tolist())

    def apply(self, scene: Scene, hits: Hits) -> None:
        """Edit around the voxel that one ray hit. What is built takes its other attributes from there."""
        info = scene.info
        voxel = hits.voxel[0] + (hits.normal[0] if self.tool == "build" else 0)
        sphere = Sphere(info.origin + np.add(voxel, 0.5) * info.voxel_size, self.radius * info.voxel_size)
        if self.tool == "dig":
            scene.carve(sphere)
        elif self.tool == "build":
            scene.fill(
                sphere, **{name: values[0] for name, values in hits.attributes.items()} | self.attributes
            )
        elif self.attributes:
            scene.paint(sphere, **self.attributes)
