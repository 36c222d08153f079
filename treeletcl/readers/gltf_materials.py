"""glTF's materials, as the colours, alpha and texture of a Mesh."""

from collections.abc import Callable
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array, Bytes
from treeletcl.data.sources import LEAST_ALPHA
from treeletcl.readers.colors import to_rgb
from treeletcl.readers.gltf_document import Document, Json

_WRAPS = {33071: "clamp", 33648: "mirror"}

Attribute = Callable[[str], Array | None]
"""Returns a vertex attribute by its name, or None."""


class GltfMaterial:
    """The material of a primitive. A point of it is shown if its alpha is at least `cutoff`."""

    def __init__(self, document: Document, primitive: Json) -> None:
        self._document = document
        json = document.item("materials", primitive["material"]) if "material" in primitive else {}
        model = json.get("pbrMetallicRoughness", {})
        model = json.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", model)
        factor = model.get("baseColorFactor", model.get("diffuseFactor"))
        self._texture = model.get("baseColorTexture", model.get("diffuseTexture"))
        self._factor = None if factor is None else np.array(factor[:3], float)

        # The factor's alpha goes into the cutoff, so it is never rounded.
        alpha = float(factor[3]) if factor and len(factor) > 3 else 1.0
        cutoffs = {"MASK": float(json.get("alphaCutoff", 0.5)), "BLEND": LEAST_ALPHA}
        least = cutoffs.get(json.get("alphaMode", "OPAQUE").upper(), 0)
        self.is_shown = least <= max(0, min(alpha, 1))
        self.cutoff = least / min(alpha, 1) if self.is_shown and least > 0 else 0.0

        # Scans often keep their baked light in the emission, and leave the base black.
        is_black = self._factor is not None and not self._factor.any()
        if is_black and any(json.get("emissiveFactor", [])) and not (self.cutoff and self._texture):
            self._factor, self._texture = np.array(json["emissiveFactor"], float), json.get("emissiveTexture")

    @property
    def texture_index(self) -> int:
        return int(self._texture["index"]) if self._texture else -1

    def colors(self, attribute: Attribute) -> tuple[Bytes | None, Bytes | None]:
        """Return a colour for each vertex or else one for the whole primitive, and None for the other.

        Those of vertices have alpha if the material uses it.
        """
        if (colors := attribute("COLOR_0")) is None:
            return None, None if self._factor is None else _srgb(self._factor)
        if colors.dtype.kind != "f":  # Exporters forget to mark them as normalized.
            colors = colors / np.iinfo(colors.dtype).max
        rgb = _srgb(colors[:, :3] * (1 if self._factor is None else self._factor))
        return np.hstack([rgb, to_rgb(colors[:, 3:], 1)]) if self.cutoff else rgb, None

    def texture(self, attribute: Attribute, load: Callable[[int], Bytes | None]) -> dict[str, Any]:
        """Return Mesh's `uv`, `texture` and `wrap`, or nothing."""
        if not (reference := self._texture):
            return {}
        texture = self._document.item("textures", reference["index"])
        webp = texture.get("extensions", {}).get("EXT_texture_webp", {})
        source = texture.get("source", webp.get("source"))
        transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
        uv = attribute(f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}")
        if uv is None or source is None or (image := load(source)) is None:
            return {}
        cos, sin = np.cos(float(transform.get("rotation", 0))), np.sin(float(transform.get("rotation", 0)))
        uv = uv * np.array(transform.get("scale", 1), float) @ [[cos, -sin], [sin, cos]]
        uv += np.array(transform.get("offset", 0), float)
        sampler = self._document.item("samplers", texture["sampler"]) if "sampler" in texture else {}
        wrap = tuple(_WRAPS.get(sampler.get(name, 0), "repeat") for name in ("wrapS", "wrapT"))
        # glTF's v runs down. The image is turned over, not v, so that each texel keeps the edges it holds.
        return {"uv": uv, "texture": image[::-1, :, : 4 if self.cutoff else 3], "wrap": wrap}


def _srgb(linear: Array) -> Bytes:
    """Convert glTF's factors and vertex colours, which are linear, to sRGB, as textures and scenes are."""
    linear = np.clip(linear, 0, 1)
    return to_rgb(np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055), 1)
