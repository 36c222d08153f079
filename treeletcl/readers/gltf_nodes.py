"""glTF's scene graph: which meshes the default scene shows, and where."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from treeletcl.arrays.types import Float64s
from treeletcl.readers.gltf_document import Document, Json

INSTANCING = "EXT_mesh_gpu_instancing"

_AT_REST = {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}
_COPIES_AT_ONCE = 1 << 14


@dataclass
class Copies:
    """The nodes that show one mesh with the same morph weights and skin, each with its world matrix."""

    mesh: Json
    weights: list[float]
    skin: int | None
    nodes: list[tuple[Json, Float64s]] = field(default_factory=list)
    count: int = 0

    def add(self, document: Document, node: Json, matrix: Float64s) -> None:
        """Add a node, and count its instances without reading their buffers."""
        counts = [document.item("accessors", index)["count"] for index in _instances(node).values()]
        self.count += max([1, *counts])
        self.nodes.append((node, matrix))

    def matrices(self, document: Document) -> Iterator[Float64s]:
        """Yield the copies' matrices, many at a time, without those that shrink it to a line or a point."""
        waiting, count = [], 0
        for number, (node, matrix) in enumerate(self.nodes, 1):
            if given := _instances(node):
                parts = (document.accessor(given[k]) if k in given else [v] for k, v in _AT_REST.items())
                matrix = matrix @ _compose(*(np.array(part, float) for part in parts))
            waiting.append(matrix.reshape(-1, 4, 4))
            if (count := count + len(waiting[-1])) >= _COPIES_AT_ONCE or number == len(self.nodes):
                matrices, waiting, count = np.concatenate(waiting), [], 0
                # The cofactors are all zero where the rank is below 2.
                a, b = matrices[:, [1, 2, 0], :3], matrices[:, [2, 0, 1], :3]
                cofactors = a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]
                yield matrices[cofactors.any(axis=(1, 2))]


def _extension(item: Json, name: str) -> Json:
    found: Json = item.get("extensions", {}).get(name, {})
    return found


def _instances(node: Json) -> dict[str, int]:
    """Return the accessors of a node's instanced translations, rotations and scales, by name."""
    attributes = _extension(node, INSTANCING).get("attributes", {})
    return {name.lower(): accessor for name, accessor in attributes.items()}


def _compose(translation: Float64s, rotation: Float64s, scale: Float64s) -> Float64s:
    """Return the 4 x 4 matrix of each translation, quaternion and scale. A zero quaternion is no rotation."""
    x, y, z, w = (rotation / np.linalg.norm(rotation, axis=1, keepdims=True).clip(1e-300)).T
    turn = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    matrices = np.tile(np.eye(4), (max(len(translation), len(rotation), len(scale)), 1, 1))
    matrices[:, :3, :3] = np.moveaxis(np.array(turn), 2, 0) * scale[:, None, :]
    matrices[:, :3, 3] = translation
    return matrices


def walk(document: Document) -> tuple[list[Copies], dict[int, Float64s]]:
    """Return what the default scene shows, and the world matrix of each of its nodes, hidden or not.

    Without scenes every root counts, and without nodes every mesh.
    """
    nodes = document.json.get("nodes", [])
    if not nodes:
        meshes = document.json.get("meshes", [])
        return [Copies(mesh, mesh.get("weights", []), None, [({}, np.eye(4))], 1) for mesh in meshes], {}
    if document.json.get("scenes"):
        roots = document.item("scenes", document.json.get("scene", 0)).get("nodes", [])
    else:
        roots = sorted(set(range(len(nodes))) - {k for node in nodes for k in node.get("children", [])})
    coarser = {index for node in nodes for index in _extension(node, "MSFT_lod").get("ids", [])}
    origin = np.eye(4)
    # The centre has z up, and is added after the model has been turned to match.
    x, y, z = _extension(document.json, "CESIUM_RTC").get("center", (0, 0, 0))
    origin[:3, 3] = x, z, -y

    shown: dict[object, Copies] = {}
    world: dict[int, Float64s] = {}
    pending = [(root, origin, True) for root in reversed(dict.fromkeys(roots))]
    while pending:
        index, matrix, is_shown = pending.pop()
        node = document.item("nodes", index)
        if index in world:
            raise ValueError(f"node {index} has two parents, or is its own ancestor")
        if "matrix" in node:
            matrix = matrix @ np.array(node["matrix"], float).reshape(4, 4).T
        elif node.keys() & _AT_REST:
            matrix = matrix @ _compose(*(np.array([node.get(k, v)], float) for k, v in _AT_REST.items()))[0]
        world[index] = matrix
        is_shown &= index not in coarser and bool(_extension(node, "KHR_node_visibility").get("visible", 1))
        pending += [(child, matrix, is_shown) for child in reversed(node.get("children", []))]
        if is_shown and "mesh" in node:
            mesh, skin = document.item("meshes", node["mesh"]), node.get("skin")
            copies = Copies(mesh, node.get("weights") or mesh.get("weights", []), skin)
            shown.setdefault((node["mesh"], skin, *copies.weights), copies).add(document, node, matrix)
    return list(shown.values()), world
