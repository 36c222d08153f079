"""glTF 2.0 and GLB: the default scene at rest, in world space, with its base colours."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treeletcl.readers import meshes
from treeletcl.readers.colors import to_rgb
from treeletcl.readers.gltf_document import Document, Json
from treeletcl.readers.reading import Reading, Request
from treeletcl.sources import Array, Mesh, Points

_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_CLAMP, _MIRROR = 33071, 33648
_DRACO = "KHR_draco_mesh_compression"
_INSTANCING = "EXT_mesh_gpu_instancing"
_UNDERSTOOD = (
    _DRACO,
    _INSTANCING,
    "EXT_texture_webp",
    "KHR_lights_",
    "KHR_materials_",
    "KHR_mesh_quantization",
    "KHR_texture_transform",
)


@contextmanager
def _checking() -> Iterator[None]:
    """Any part of the JSON may be missing or of the wrong type; each place does not ask."""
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
        modes = {
            primitive.get("mode", _TRIANGLES)
            for index, _ in _placed_meshes(document, _world_matrices(document))
            for primitive in document.item("meshes", index)["primitives"]
        }
        files = [document.locate(buffer, needed=True) for buffer in document.json.get("buffers", [])]
        files += [document.locate(image, needed=False) for image in document.json.get("images", [])]
    companions = tuple(dict.fromkeys(file for file in files if file))
    if modes & {_TRIANGLES, _STRIP, _FAN}:
        return Reading("mesh", "y", lambda _: _meshes(path), companions=companions)
    if _POINTS in modes:
        return Reading("points", "y", lambda _: _points(path), companions=companions)
    raise ValueError("its scene has no triangles and no points")


def _compose(translation: Array, rotation: Array, scale: Array) -> Array:
    """Return a 4 x 4 matrix for each row of the three."""
    x, y, z, w = (rotation / np.linalg.norm(rotation, axis=1, keepdims=True)).T
    turn = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrices = np.tile(np.eye(4), (max(len(translation), len(rotation), len(scale)), 1, 1))
    matrices[:, :3, :3] = np.moveaxis(np.array(turn), 2, 0) * scale[:, None, :]
    matrices[:, :3, 3] = translation
    return matrices


_AT_REST = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}


def _world_matrices(document: Document) -> dict[int, Array]:
    """Return the matrix of each node of the default scene. Without scenes, every root counts."""
    if document.json.get("scenes"):
        roots = document.item("scenes", document.json.get("scene", 0)).get("nodes", [])
    else:
        nodes = document.json.get("nodes", [])
        roots = sorted(
            set(range(len(nodes))) - {child for node in nodes for child in node.get("children", [])}
        )
    world: dict[int, Array] = {}
    pending = [(root, np.eye(4)) for root in reversed(roots)]
    while pending:
        index, matrix = pending.pop()
        node = document.item("nodes", index)
        if index in world:
            raise ValueError(f"node {index} has two parents, or is its own ancestor")
        if "matrix" in node:
            matrix = matrix @ np.array(node["matrix"], float).reshape(4, 4).T
        elif node.keys() & _AT_REST:
            matrix = matrix @ _compose(*(np.array([node.get(k, v)], float) for k, v in _AT_REST.items()))[0]
        world[index] = matrix
        pending += [(child, matrix) for child in reversed(node.get("children", []))]
    return world


def _placed_meshes(document: Document, world: dict[int, Array]) -> list[tuple[int, int | None]]:
    """Return each mesh with the node that shows it. A file without nodes shows each mesh as it is."""
    if not document.json.get("nodes"):
        return [(mesh, None) for mesh in range(len(document.json.get("meshes", [])))]
    return [(node["mesh"], index) for index in world if "mesh" in (node := document.item("nodes", index))]


@dataclass
class _Primitive:
    """One primitive, whose attributes come from accessors or from a Draco stream."""

    document: Document
    json: Json

    def __post_init__(self) -> None:
        self.mode = self.json.get("mode", _TRIANGLES)
        self.draco = self.json.get("extensions", {}).get(_DRACO)
        if self.draco:
            import DracoPy

            data = bytes(self.document.view(self.draco["bufferView"]))
            try:
                self.decoded = DracoPy.decode(data)
            except Exception as error:
                raise ValueError(f"a Draco stream cannot be decoded: {error}") from error

    def attribute(self, name: str) -> Array | None:
        if name not in self.json["attributes"]:
            return None
        decoded = None
        if self.draco and name in self.draco["attributes"]:
            decoded = self.decoded.get_attribute_by_unique_id(self.draco["attributes"][name])["data"]
        return self.document.accessor(self.json["attributes"][name], decoded)

    def indices(self, count: int) -> Array:
        if self.draco and self.mode != _POINTS:
            return meshes.checked_indices(np.asarray(self.decoded.faces).ravel(), count)
        if "indices" in self.json:
            return meshes.checked_indices(self.document.accessor(self.json["indices"]).ravel(), count)
        return np.arange(count)

    def faces(self, count: int) -> Array:
        indices = self.indices(count)
        if self.draco or self.mode == _TRIANGLES:
            if len(indices) % 3:
                raise ValueError(f"a list of triangles has {len(indices)} corners")
            return indices.reshape(-1, 3)
        if self.mode == _STRIP:
            return meshes.strip_triangles(indices)
        return np.stack([np.resize(indices[:1], len(indices[2:])), indices[1:-1], indices[2:]], axis=1)


def _placements(document: Document, modes: tuple[int, ...]) -> Iterator[tuple[_Primitive, Array]]:
    """Yield each primitive with its positions in the world, of shape (copies, vertices, 3)."""
    world = _world_matrices(document)
    for index, node_index in _placed_meshes(document, world):
        mesh = document.item("meshes", index)
        node = {} if node_index is None else document.item("nodes", node_index)
        matrices = np.eye(4)[None] if node_index is None else world[node_index][None]
        if instances := node.get("extensions", {}).get(_INSTANCING):
            given = {name.lower(): accessor for name, accessor in instances["attributes"].items()}
            parts = (document.accessor(given[k]) if k in given else [v] for k, v in _AT_REST.items())
            matrices = matrices @ _compose(*(np.array(part, float) for part in parts))
        for json in mesh["primitives"]:
            if json.get("mode", _TRIANGLES) not in modes:
                continue
            primitive = _Primitive(document, json)
            if (stored := primitive.attribute("POSITION")) is None:
                continue
            positions = stored.astype(np.float64)
            weights = node.get("weights") or mesh.get("weights", [])
            for weight, target in zip(weights, json.get("targets", []), strict=False):
                if weight and "POSITION" in target:
                    positions += float(weight) * document.accessor(target["POSITION"])
            if "skin" in node and "JOINTS_0" in json["attributes"]:
                skin = document.item("skins", node["skin"])
                yield primitive, _skinned(primitive, positions, skin, world)[None]
                continue
            step = max(1, (1 << 20) // max(len(positions), 1))
            for start in range(0, len(matrices), step):
                some = matrices[start : start + step]
                moved = some[:, :3, :3] @ positions.T
                moved += some[:, :3, 3:]
                yield primitive, moved.transpose(0, 2, 1)


def _skinned(primitive: _Primitive, positions: Array, skin: Json, world: dict[int, Array]) -> Array:
    """Joints place a skinned mesh; its own node's transform does not count."""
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
    moved: Array = np.einsum("nij,nj->ni", blend[:, :3, :3], positions) + blend[:, :3, 3]
    return np.where(blend[:, 3:, 3] > 0, moved / blend[:, 3:, 3], positions)


def _srgb(linear: Array) -> Array:
    """glTF's factors and vertex colours are linear; its textures, and a scene's colours, are sRGB."""
    linear = np.clip(linear[..., :3], 0, 1)
    return to_rgb(np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055), 1)


def _base_color(primitive: _Primitive) -> tuple[Array | None, Array | None, Json | None]:
    """Return the vertices' colours, else the whole primitive's, and the reference to a texture."""
    factor = texture = None
    if "material" in primitive.json:
        material = primitive.document.item("materials", primitive.json["material"])
        model = material.get("pbrMetallicRoughness", {})
        model = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", model)
        factor = model.get("baseColorFactor", model.get("diffuseFactor"))
        factor = None if factor is None else np.array(factor, float)[:3]
        texture = model.get("baseColorTexture", model.get("diffuseTexture"))
    if (colors := primitive.attribute("COLOR_0")) is None:
        return None, None if factor is None else _srgb(factor), texture
    if colors.dtype.kind != "f":  # Exporters forget to mark them as normalized.
        colors = colors / np.iinfo(colors.dtype).max
    return _srgb(colors[:, :3] * (1 if factor is None else factor)), None, texture


def _texture(
    primitive: _Primitive, reference: Json, load: Callable[[int], Array | None]
) -> tuple[Array, Array] | tuple[None, None]:
    """Return uv and an image as Mesh takes them: v upwards, and repeating."""
    texture = primitive.document.item("textures", reference["index"])
    source = texture.get("source", texture.get("extensions", {}).get("EXT_texture_webp", {}).get("source"))
    transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
    uv = primitive.attribute(f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}")
    if uv is None or source is None or (image := load(source)) is None:
        return None, None
    cos, sin = np.cos(float(transform.get("rotation", 0))), np.sin(float(transform.get("rotation", 0)))
    uv = uv * np.array(transform.get("scale", 1), float) @ [[cos, -sin], [sin, cos]]
    uv += np.array(transform.get("offset", 0), float)
    sampler = primitive.document.item("samplers", texture["sampler"]) if "sampler" in texture else {}
    for column, axis, wrap in ((uv[:, 0], 1, sampler.get("wrapS")), (uv[:, 1], 0, sampler.get("wrapT"))):
        if wrap == _MIRROR and (column.min(initial=0) < 0 or column.max(initial=0) > 1):
            image = np.concatenate([image, np.flip(image, axis)], axis)
            column /= 2
        elif wrap in (_CLAMP, _MIRROR):
            np.clip(column, 0.01 / image.shape[axis], 1 - 0.01 / image.shape[axis], out=column)
    uv[:, 1] = 1 - uv[:, 1]
    return uv, image


def _meshes(path: Path) -> Iterator[Mesh]:
    with _checking():
        document = Document(path)
        load = functools.lru_cache(4)(document.image)
        for primitive, positions in _placements(document, (_TRIANGLES, _STRIP, _FAN)):
            copies, count, _ = positions.shape
            faces = primitive.faces(count)
            faces = faces + count * np.arange(copies)[:, None, None] if copies > 1 else faces
            color, face_color, reference = _base_color(primitive)
            uv, image = _texture(primitive, reference, load) if reference else (None, None)
            yield Mesh(
                positions.reshape(-1, 3),
                faces.reshape(-1, 3),
                None if color is None else np.tile(color, (copies, 1)),
                face_color=face_color,
                uv=None if uv is None else np.tile(uv, (copies, 1)),
                texture=image,
            )


def _points(path: Path) -> Iterator[Points]:
    with _checking():
        document = Document(path)
        colored = any(
            "COLOR_0" in primitive["attributes"] or "material" in primitive
            for mesh in document.json["meshes"]
            for primitive in mesh["primitives"]
        )
        for primitive, positions in _placements(document, (_POINTS,)):
            indices = primitive.indices(positions.shape[1])
            each, shared, _ = _base_color(primitive)
            color = (255, 255, 255) if shared is None else shared
            color = color if each is None else np.tile(each[indices], (len(positions), 1))
            yield Points(positions[:, indices].reshape(-1, 3), color=color if colored else None)
