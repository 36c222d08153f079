"""The materials of Wavefront OBJ files: their colours, textures and transparency."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Bytes
from treeletcl.data.sources import LEAST_ALPHA
from treeletcl.readers import meshes
from treeletcl.readers.colors import to_rgb

_MAP_OPTION = re.compile(rb"-(o|s|t|mm)((?:\s+[-+.,\deE]+(?=\s)){1,3})\s+|-(\w+)\s+(\S+)\s+")
_LEAST_BYTE_COLOR = 16
"""A ``Kd`` of whole numbers, one of them at least this, is taken as 0 to 255. Any other is 0 to 1."""


@dataclass(frozen=True)
class Map:
    """An image, and how uv coordinates fall on it. `channel` is the value of ``-imfchan``."""

    path: Path
    scale: tuple[float, ...] = (1, 1)
    offset: tuple[float, ...] = (0, 0)
    wrap: str = "repeat"
    channel: bytes = b""


@dataclass
class MtlMaterial:
    """`dissolve` is ``d``, the opacity; `transparency` is ``Tr``, which counts where there is no ``d``."""

    color: Bytes | None = None
    color_map: Map | None = None
    alpha_map: Map | None = None
    dissolve: float | None = None
    transparency: float = 0.0

    @property
    def alpha(self) -> float:
        return min(1 - self.transparency if self.dissolve is None else self.dissolve, 1)

    @property
    def is_shown(self) -> bool:
        return self.alpha >= LEAST_ALPHA

    @property
    def maps(self) -> list[Map]:
        return [image for image in (self.color_map, self.alpha_map) if image]

    def texture(self, load: Callable[[Path], Bytes]) -> Bytes:
        """Return the maps as one image. Only ``map_d`` gives it alpha."""
        rgb = load(self.color_map.path)[..., :3] if self.color_map else np.full((1, 1, 3), 255, np.uint8)
        if not self.alpha_map:
            return rgb
        if len({(image.scale, image.offset) for image in self.maps}) > 1:
            raise ValueError(
                f"a material gives map_d {self.alpha_map.path.name} another -s or -o than its map_Kd; "
                "give both the same"
            )
        alpha = _alpha(load(self.alpha_map.path), self.alpha_map, self.color_map)
        if alpha is None:
            return rgb
        height, width = np.maximum(rgb.shape[:2], alpha.shape)
        return np.dstack([_stretched(image, height, width) for image in (rgb, alpha)])


def _alpha(image: Bytes, own: Map, color_map: Map | None) -> Bytes | None:
    """Return a ``map_d``'s alpha: the channel that it names, or its own alpha, or else its brightness."""
    if own.channel in (b"r", b"g", b"b"):
        return image[..., b"rgb".index(own.channel)]
    if own.channel != b"l" and image.shape[2] == 4 and image[..., 3].min() < 255:
        return image[..., 3]
    # Exporters name the colour image again to mean its alpha. If it has none, its dark parts are no holes.
    if own.channel == b"m" or (not own.channel and color_map and color_map.path == own.path):
        return None
    brightest: Bytes = np.maximum.reduce([image[..., channel] for channel in range(3)])
    return brightest


def _stretched(image: Bytes, height: int, width: int) -> Bytes:
    """Resize an image by taking the nearest pixel."""
    for axis, size in enumerate((height, width)):
        if image.shape[axis] != size:
            image = image.take((2 * np.arange(size) + 1) * image.shape[axis] // (2 * size), axis)
    return image


def read_library(path: Path) -> dict[bytes, MtlMaterial]:
    """Return a file's materials by name."""
    materials: dict[bytes, MtlMaterial] = {}
    material = MtlMaterial()
    for line in path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines():
        keyword, rest, *_ = [*line.strip().split(None, 1), b"", b""]
        keyword, numbers = keyword.lower(), rest.split(b"#")[0]
        if keyword == b"newmtl":
            material = materials[uncommented(rest)] = MtlMaterial()
        elif keyword == b"kd" and numbers and not rest.startswith((b"spectral", b"xyz")):
            color = np.resize(_floats(path, numbers), 3)
            is_bytes = color.max() >= _LEAST_BYTE_COLOR and not (color % 1).any()
            material.color = to_rgb(color, 255 if is_bytes else 1)
        elif keyword == b"d" and numbers:  # With -halo, a surface is opaque where it turns away.
            material.dissolve = 1 if rest.startswith(b"-halo") else _floats(path, numbers)[0]
        elif keyword == b"tr" and numbers:
            material.transparency = _floats(path, numbers)[0]
        elif keyword == b"map_kd" and rest:
            material.color_map = _read_map(path, rest)
        elif keyword == b"map_d" and rest:
            material.alpha_map = _read_map(path, rest)
    return materials


def uncommented(text: bytes) -> bytes:
    """Return a name without the comment after it. In ``Material #1`` the ``#`` starts no comment."""
    return re.split(rb"\s#\s", text)[0].strip()


def _read_map(library: Path, text: bytes) -> Map | None:
    """Parse a map's options and file name. Return None if the file is missing."""
    found = Map(library)
    while option := _MAP_OPTION.match(text):
        text, name, value = text[option.end() :], option[1] or option[3], option[2] or option[4]
        if name == b"s":
            found = replace(found, scale=(*_floats(library, value), 1)[:2])
        elif name == b"o":
            found = replace(found, offset=(*_floats(library, value), 0)[:2])
        elif name == b"clamp" and value.lower() == b"on":
            found = replace(found, wrap="clamp")
        elif name == b"imfchan":
            found = replace(found, channel=value.lower())
    path = meshes.find_optional(library, os.fsdecode(uncommented(text)))
    return replace(found, path=path) if path else None


def _floats(path: Path, text: bytes) -> list[float]:
    try:
        return [float(word) for word in text.replace(b",", b".").split()]
    except ValueError:
        raise ValueError(f"{path.name} has {text[:80].decode(errors='replace')!r} for numbers") from None
