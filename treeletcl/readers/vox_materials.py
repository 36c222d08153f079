"""The glass and the glow of a MagicaVoxel palette, as the attributes that the renderer draws."""

import math
from collections.abc import Mapping

import numpy as np

from treeletcl.arrays.types import Array

ATTRIBUTES = ("transparency", "emission")
_OLD_TYPES = {2: b"_glass", 3: b"_emit"}
_MOST_TRANSPARENCY = 242
"""The editor shows even clear glass, by its reflections."""
_MOST_EMISSION = 16


class VoxMaterials:
    """`tables` has each of `ATTRIBUTES` by palette index. Both are 0 for a plain voxel."""

    def __init__(self) -> None:
        self.tables: dict[str, Array] = {
            "transparency": np.zeros(256, np.uint8),
            "emission": np.zeros(256, np.float16),
        }

    def add(self, index: int, properties: Mapping[bytes, bytes]) -> None:
        """Take a MATL chunk. The editor leaves in the settings of other types, so only its type's count."""

        def number(*keys: bytes, most: float = 1) -> float:
            value = float(next((properties[key] for key in keys if key in properties), 0))
            if math.isnan(value):
                raise ValueError(f"material {index} is damaged: its {keys[0].decode()} is NaN")
            return min(max(value, 0), most)

        kind = properties.get(b"_type")
        if not 0 < index < 256:
            return
        if kind == b"_emit":
            emission = number(b"_emit", b"_weight") * 2 ** number(b"_flux", most=4)
            self.tables["emission"][index] = min(emission, _MOST_EMISSION)
        elif kind == b"_media" and b"_d" in properties:
            self.tables["transparency"][index] = min(round(255 * math.exp(-number(b"_d", most=10))), 254)
        elif kind in (b"_glass", b"_blend", b"_media"):
            clearness = number(b"_trans", b"_alpha", *[b"_weight"] * (kind == b"_glass"))
            self.tables["transparency"][index] = min(round(255 * clearness), _MOST_TRANSPARENCY)

    def add_old(self, index: int, kind: int, weight: float) -> None:
        """Take a MATT chunk, which versions before 0.99 wrote."""
        self.add(index, {b"_type": _OLD_TYPES.get(kind, b""), b"_weight": b"%r" % weight})
