"""glTF 2.0 and GLB: what a viewer shows of the default scene at rest, in world space."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Array, Bools, Bytes, Float64s
from treeletcl.data.crs import System
from treeletcl.data.sources import Mesh, Points
from treeletcl.readers import meshes
from treeletcl.readers.gltf_document import Document, Json
from treeletcl.readers.gltf_materials import GltfMaterial
from treeletcl.readers.gltf_nodes import INSTANCING, Copies, walk
from treeletcl.readers.reading import Reading, Request

MAX_PLACED_ITEMS = 1 << 28
"""Triangles and points, with every copy counted."""
MAX_POSED_PRIMITIVES = 1 << 20

_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_ITEMS_AT_ONCE = 1 << 20
_DRACO = "KHR_draco_mesh_compression"
_UNDERSTOOD = (
    *(_DRACO, INSTANCING, "CESIUM_RTC", "EXT_texture_webp", "MSFT_lod", "KHR_mesh_quantization"),
    *("KHR_node_", "KHR_materials_", "KHR_texture_transform"),
    # These change neither shape nor colour.
    *("KHR_lights_", "EXT_lights_", "KHR_animation_", "KHR_interactivity", "KHR_xmp", "KHR_audio"),
    *("EXT_mesh_features", "EXT_instance_features", "EXT_structural_metadata"),
)


@contextmanager
def _checking() -> Iterator[None]:
    """Turn the errors of JSON that is missing or of the wrong type into one message."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"its structure is not valid glTF ({type(error).__name__}: {error})") from error


def read(path: Path, request: Request) -> Reading:
    request.check()
    with _checking():
        document = Document(path)
        for name in document.json.get("extensionsRequired", []):
            if not name.startswith(_UNDERSTOOD):
                raise ValueError(f"it needs the extension {name}, which is not read; export it without")
        count, modes, is_colored = 0, set(), False
        for copies, json, _ in _parts(document, walk(document)[0]):
            modes.add(json.get("mode", _TRIANGLES))
            is_colored |= "COLOR_0" in json["attributes"] or "material" in json
            _check_count(count := count + copies.count * _item_count(document, json))
        files = [document.locate(buffer, needed=True) for buffer in document.json.get("buffers", [])]
        files += [document.locate(image, needed=False) for image in document.json.get("images", [])]
    if not modes:
        raise ValueError("its scene shows no triangles and no points; any that it has are hidden or clear")
    return Reading(
        "points" if modes == {_POINTS} else "mesh",
        "y",
        lambda _: _chunks(path, is_colored),
        count=count,
        system=System(units=(1.0, 1.0, 1.0)),
        companions=tuple(dict.fromkeys(file for file in files if file)),
    )


def _check_count(count: int) -> None:
    if count > MAX_PLACED_ITEMS:
        raise ValueError(
            f"with every instance counted it has {count:,} or more triangles and points, and the limit is "
            f"{MAX_PLACED_ITEMS:,}; export fewer instances to a file"
        )


def _parts(document: Document, shown: list[Copies]) -> Iterator[tuple[Copies, Json, GltfMaterial]]:
    """Yield each primitive that can be seen, once for each pose of its mesh."""
    if (count := sum(len(copies.mesh["primitives"]) for copies in shown)) > MAX_POSED_PRIMITIVES:
        raise ValueError(
            f"it poses {count:,} primitives, and the limit is {MAX_POSED_PRIMITIVES:,}; join some"
        )
    for copies in shown:
        for json in copies.mesh["primitives"]:
            material = GltfMaterial(document, json)
            is_drawn = json.get("mode", _TRIANGLES) in (_POINTS, _TRIANGLES, _STRIP, _FAN)
            if is_drawn and material.is_shown and "POSITION" in json["attributes"]:
                yield copies, json, material


def _item_count(document: Document, json: Json) -> int:
    """Return a primitive's triangles or points, from the JSON alone where that tells."""
    index = json.get("indices", json["attributes"]["POSITION"])
    accessor = document.item("accessors", index)
    is_stored = "bufferView" in accessor or _DRACO in json.get("extensions", {})
    corners: int = accessor["count"] if is_stored else len(document.accessor(index))
    return max(1, {_POINTS: corners, _TRIANGLES: corners // 3}.get(json.get("mode", _TRIANGLES), corners - 2))


class _Primitive:
    """One primitive, from accessors or from a Draco stream.

    `used` picks its vertices from the accessors, and `items` numbers those of each triangle or point.
    """

    def __init__(self, document: Document, json: Json) -> None:
        self.document, self.json = document, json
        self._draco = json.get("extensions", {}).get(_DRACO)
        if self._draco:
            import DracoPy

            data = bytes(document.view(self._draco["bufferView"]))
            try:
                self._decoded = DracoPy.decode(data)
            except Exception as error:
                raise ValueError(f"a Draco stream cannot be decoded: {error}") from error
        positions = self._stored("POSITION")
        self.used: Array | slice = slice(None)
        self.items = self._items(len(positions))
        if self.items.size < len(positions):  # Primitives may share one large accessor.
            self.used, self.items = meshes.compact(self.items, len(positions))
        self.positions = positions[self.used]

    def attribute(self, name: str) -> Array | None:
        return self._stored(name)[self.used] if name in self.json["attributes"] else None

    def _stored(self, name: str) -> Array:
        decoded = None
        if self._draco and name in self._draco["attributes"]:
            decoded = self._decoded.get_attribute_by_unique_id(self._draco["attributes"][name])["data"]
        return self.document.accessor(self.json["attributes"][name], decoded)

    def _items(self, count: int) -> Array:
        """Return the vertex indices of each triangle, or of each point as a row of one."""
        mode = self.json.get("mode", _TRIANGLES)
        if self._draco and mode != _POINTS:
            return meshes.checked_indices(np.asarray(self._decoded.faces), count).reshape(-1, 3)
        if "indices" in self.json:
            indices = meshes.checked_indices(self.document.accessor(self.json["indices"]).ravel(), count)
        else:
            indices = np.arange(count)
        if mode == _STRIP:
            return meshes.strip_triangles(indices)
        if mode == _FAN:
            return np.stack([np.resize(indices[:1], len(indices[2:])), indices[1:-1], indices[2:]], axis=1)
        width = 1 if mode == _POINTS else 3
        return indices[: len(indices) - len(indices) % width].reshape(-1, width)


def _chunks(path: Path, is_colored: bool) -> Iterator[Mesh | Points]:
    """Yield the meshes and points of the scene. With `is_colored`, points without a colour are white."""
    with _checking():
        document = Document(path)
        load = functools.lru_cache(4)(document.image)
        shown, world = walk(document)
        count = 0
        # Sorted by texture, so that each image is decoded and stored once.
        for copies, json, material in sorted(_parts(document, shown), key=lambda part: part[2].texture_index):
            primitive = _Primitive(document, json)
            if not len(primitive.items):
                continue
            # A Draco stream may hold more than the JSON declares.
            _check_count(count := count + copies.count * len(primitive.items))
            placed = _placed(primitive, copies, world)
            if primitive.items.shape[1] == 1:
                yield from _points(primitive, material, placed, is_colored)
            else:
                yield from _meshes(primitive, material, placed, load)


def _placed(
    primitive: _Primitive, copies: Copies, world: dict[int, Float64s]
) -> Iterator[tuple[Array, Bools]]:
    """Yield positions in the world, of shape (copies, vertices, 3), and which copies are mirrored."""
    document, positions = primitive.document, primitive.positions
    for weight, target in zip(copies.weights, primitive.json.get("targets", []), strict=False):
        if weight and "POSITION" in target:
            positions = positions + np.float64(weight) * document.accessor(target["POSITION"])[primitive.used]
    if copies.skin is not None and "JOINTS_0" in primitive.json["attributes"]:
        yield _skinned(primitive, positions, document.item("skins", copies.skin), world)
        return
    step = max(1, _ITEMS_AT_ONCE // max(len(positions), len(primitive.items)))
    for matrices in copies.matrices(document):
        for start in range(0, len(matrices), step):
            some = matrices[start : start + step]
            if len(some) == 1 and (some == np.eye(4)).all():
                yield positions[None], np.zeros(1, bool)
                continue
            moved = some[:, :3, :3] @ positions.T
            moved += some[:, :3, 3:]
            yield moved.transpose(0, 2, 1), np.linalg.det(some[:, :3, :3]) < 0


def _skinned(
    primitive: _Primitive, positions: Array, skin: Json, world: dict[int, Float64s]
) -> tuple[Array, Bools]:
    """Return what `_placed` yields, for a skinned mesh. Its joints place it, and its node does not."""
    joints = np.array([world.get(joint, np.eye(4)) for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        inverse = primitive.document.accessor(skin["inverseBindMatrices"])[: len(joints)]
        joints = joints @ inverse.reshape(-1, 4, 4).transpose(0, 2, 1)
    blend = np.zeros((len(positions), 4, 4))
    for group in range(2):
        indices, weights = primitive.attribute(f"JOINTS_{group}"), primitive.attribute(f"WEIGHTS_{group}")
        if indices is not None and weights is not None:
            for index, weight in zip(indices.T, weights.T, strict=True):
                blend += joints[index.astype(np.int64)] * weight[:, None, None]
    moved: Float64s = np.einsum("nij,nj->ni", blend[:, :3, :3], positions) + blend[:, :3, 3]
    moved = np.where(blend[:, 3:, 3] > 0, moved / blend[:, 3:, 3], positions)
    return moved[None], np.linalg.det(blend[:1, :3, :3]) < 0


def _meshes(
    primitive: _Primitive,
    material: GltfMaterial,
    placed: Iterator[tuple[Array, Bools]],
    load: Callable[[int], Bytes | None],
) -> Iterator[Mesh]:
    """Yield a `Mesh` for each group of copies that `placed` has."""
    color, face_color = material.colors(primitive.attribute)
    texture = material.texture(primitive.attribute, load)
    for positions, is_mirrored in placed:
        copies, count, _ = positions.shape
        faces = primitive.items
        if is_mirrored.any():  # The format reverses their winding, so that they still face outwards.
            faces = np.where(is_mirrored[:, None, None], faces[:, ::-1], faces)
        faces = faces + count * np.arange(copies)[:, None, None] if copies > 1 else faces
        uv = {"uv": np.tile(texture["uv"], (copies, 1))} if texture else {}
        yield Mesh(
            positions.reshape(-1, 3),
            faces.reshape(-1, 3),
            None if color is None else np.tile(color, (copies, 1)),
            face_color=face_color,
            alpha_cutoff=material.cutoff,
            **dict(texture, **uv),
        )


def _points(
    primitive: _Primitive, material: GltfMaterial, placed: Iterator[tuple[Array, Bools]], is_colored: bool
) -> Iterator[Points]:
    """Yield `Points` for each group of copies that `placed` has."""
    indices = primitive.items[:, 0]
    each, shared = material.colors(primitive.attribute)
    if each is not None and each.shape[1] == 4:
        indices = indices[each[indices, 3] / 255 >= material.cutoff]
    for positions, _ in placed:
        color = (255, 255, 255) if shared is None else shared
        color = color if each is None else np.tile(each[indices], (len(positions), 1))
        yield Points(positions[:, indices].reshape(-1, 3), color=color if is_colored else None)
