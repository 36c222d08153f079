"""MagicaVoxel ``.vox``: the visible models of the first frame, placed by the scene graph."""

import itertools
import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.data.sources import Voxels
from treeletcl.readers.reading import Axis, Reading, Request, checked_grid
from treeletcl.readers.vox_materials import ATTRIBUTES, VoxMaterials

MAX_DEPTH = 256
MAX_PLACED_NODES = 1_000_000
MAX_PLACED_VOXELS = 1 << 30
GRID_KEY = b"treeletcl_grid"
"""In the root node of an export: the scene's grid, and the pose that turns the file's voxels back onto it."""

_CHUNK_NAMES = (b"SIZE", b"XYZI", b"RGBA", b"LAYR", b"nTRN", b"nGRP", b"nSHP")

_Triple = tuple[int, ...]


@dataclass(frozen=True)
class Pose:
    """A rotation by right angles, and a shift: output axis k is ``signs[k] * input[axes[k]] + shift[k]``."""

    axes: _Triple = (0, 1, 2)
    signs: _Triple = (1, 1, 1)
    shift: _Triple = (0, 0, 0)

    def after(self, inner: "Pose") -> "Pose":
        """Return the pose that applies `inner` and then this one."""
        rows = list(zip(self.axes, self.signs, self.shift, strict=True))
        return Pose(
            tuple(inner.axes[axis] for axis in self.axes),
            tuple(sign * inner.signs[axis] for axis, sign, _ in rows),
            tuple(sign * inner.shift[axis] + shift for axis, sign, shift in rows),
        )

    def inverse(self) -> "Pose":
        rows = sorted(zip(self.axes, range(3), self.signs, self.shift, strict=True))
        return Pose(*zip(*((out, sign, -sign * shift) for _, out, sign, shift in rows), strict=True))


@dataclass
class _Node:
    """A node of the scene graph: a transform, a group, or a shape that shows a model."""

    hidden: bool
    children: list[int] = field(default_factory=list)
    pose: Pose | None = None
    layer: int = -1
    model: int | None = None


class _Cursor:
    """Reads the format's integers, strings and dictionaries from one chunk."""

    def __init__(self, data: memoryview) -> None:
        self.data = data

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data):
            raise ValueError(f"it is truncated or damaged: {size} bytes are declared, {len(self.data)} left")
        taken, self.data = self.data[:size], self.data[size:]
        return taken

    def integer(self) -> int:
        return int(struct.unpack("<i", self.take(4))[0])

    def string(self) -> bytes:
        return bytes(self.take(self.integer()))

    def dictionary(self) -> dict[bytes, bytes]:
        return {self.string(): self.string() for _ in range(self.integer())}


class _File:
    """A parsed file. Each of `models` has a row of x, y, z and palette index for each voxel."""

    def __init__(self, data: bytes, reads_materials: bool = False) -> None:
        if data[:4] != b"VOX ":
            raise ValueError("it is not a MagicaVoxel file, which starts with 'VOX '")
        cursor = _Cursor(memoryview(data)[4:])
        self.version = cursor.integer()
        self.sizes: list[_Triple] = []
        self.models: list[Bytes] = []
        self.nodes: dict[int, _Node] = {}
        self.hidden_layers: set[int] = set()
        self.palette = _default_palette()
        self.materials = VoxMaterials() if reads_materials else None
        self.models_are_frames = False
        self.recorded_grid: bytes | None = None
        if bytes(cursor.take(4)) != b"MAIN":
            raise ValueError("it is damaged: the MAIN chunk is missing")
        content_size, children_size = cursor.integer(), cursor.integer()
        cursor.take(content_size)
        if children_size > len(cursor.data):
            raise ValueError(f"it is truncated: {children_size} bytes are declared, {len(cursor.data)} left")
        # Some exporters understate MAIN's size, and others leave padding after it.
        spare = len(cursor.data) - children_size
        while len(cursor.data) >= 12:
            name, content_size, _ = bytes(cursor.take(4)), cursor.integer(), cursor.integer()
            is_junk = len(cursor.data) < spare and name not in _CHUNK_NAMES
            if is_junk and not 0 <= content_size <= len(cursor.data):
                break
            self._add(name, _Cursor(cursor.take(content_size)))
        if not self.models or len(self.models) != len(self.sizes):
            raise ValueError(f"it has {len(self.sizes)} SIZE chunks and {len(self.models)} XYZI chunks")

    def _add(self, name: bytes, chunk: _Cursor) -> None:
        """Take one chunk."""
        if name == b"SIZE":
            self.sizes.append((chunk.integer(), chunk.integer(), chunk.integer()))
        elif name == b"XYZI":
            voxels = np.frombuffer(chunk.take(4 * chunk.integer()), np.uint8).reshape(-1, 4)
            has_gaps = voxels.view("<u4").min(initial=1 << 24) < 1 << 24  # Colour index 0 is empty.
            self.models.append(voxels[voxels[:, 3] != 0] if has_gaps else voxels)
        elif name == b"RGBA":  # Entry i is the colour of index i + 1.
            entries = np.frombuffer(chunk.take(min(len(chunk.data) & ~3, 1020)), np.uint8).reshape(-1, 4)
            self.palette[1 : 1 + len(entries)] = entries[:, :3]
        elif name == b"MATL" and self.materials:
            self.materials.add(chunk.integer(), chunk.dictionary())
        elif name == b"MATT" and self.materials:
            self.materials.add_old(*struct.unpack("<iif", chunk.take(12)))
        elif name == b"PACK":
            self.models_are_frames = True
        elif name in (b"LAYR", b"nTRN", b"nGRP", b"nSHP"):
            number, attributes = chunk.integer(), chunk.dictionary()
            hidden = attributes.get(b"_hidden") == b"1"
            self.recorded_grid = attributes.get(GRID_KEY, self.recorded_grid)
            if name != b"LAYR":
                self.nodes[number] = _read_node(name, chunk, _Node(hidden))
            elif hidden:
                self.hidden_layers.add(number)

    def instances(self, root: Pose) -> list[tuple[int, Pose]]:
        """Return each visible model with its pose, so that of overlapping ones the last shows."""
        placed: list[tuple[int, Pose]] = []
        if not self.nodes:
            return [(model, root) for model in range(1 if self.models_are_frames else len(self.models))]
        self._check_graph()
        pending = [(0, root)]
        while pending:
            number, pose = pending.pop()
            node = self.nodes[number]
            if node.hidden or node.layer in self.hidden_layers:
                continue
            pose = pose.after(node.pose) if node.pose else pose
            pending += [(child, pose) for child in reversed(node.children)]
            if node.model is not None:
                placed.append((node.model, pose))
        return placed[::-1] if self.version >= 200 else placed

    def _check_graph(self) -> None:
        """Refuse a graph that is broken, or that places too much. Each node is visited only once."""
        known: dict[int, tuple[int, int]] = {}

        def counts(number: int, depth: int) -> tuple[int, int]:
            if number not in self.nodes:
                raise ValueError(f"the scene graph names node {number}, which is missing")
            if depth > MAX_DEPTH:
                raise ValueError(f"the scene graph has a cycle, or is more than {MAX_DEPTH} nodes deep")
            node = self.nodes[number]
            if node.hidden or node.layer in self.hidden_layers:
                return 1, 0
            if node.model is not None and not 0 <= node.model < len(self.models):
                raise ValueError(f"node {number} shows model {node.model}; there are {len(self.models)}")
            if number not in known:
                own = 1, 0 if node.model is None else len(self.models[node.model])
                nodes, voxels = zip(own, *(counts(child, depth + 1) for child in node.children), strict=True)
                known[number] = sum(nodes), sum(voxels)
            return known[number]

        limits = {"nodes": MAX_PLACED_NODES, "voxels": MAX_PLACED_VOXELS}
        for count, (name, limit) in zip(counts(0, 1), limits.items(), strict=True):
            if count > limit:
                raise ValueError(
                    f"with every instance counted it has {count:,} {name}, more than the limit of {limit:,}; "
                    "hide some, or save fewer to a file"
                )


def _read_node(name: bytes, chunk: _Cursor, node: _Node) -> _Node:
    """Fill in a node from the rest of its chunk. Of an animation, it takes the first frame."""

    def frame_number(frame: dict[bytes, bytes]) -> int:
        return int(frame.get(b"_f", 0))

    if name == b"nGRP":
        node.children = [chunk.integer() for _ in range(chunk.integer())]
    elif name == b"nSHP":
        models = [(chunk.integer(), chunk.dictionary()) for _ in range(chunk.integer())]
        node.model = min(models, key=lambda model: frame_number(model[1]))[0] if models else None
    else:
        node.children, _, node.layer = [chunk.integer()], chunk.integer(), chunk.integer()
        frames = [chunk.dictionary() for _ in range(chunk.integer())]
        node.pose = _read_pose(min(frames, key=frame_number) if frames else {})
    return node


def _read_pose(frame: dict[bytes, bytes]) -> Pose:
    """Decode a frame. In its rotation, bits 0-1 and 2-3 are the axes of x and y, and bits 4-6 the signs."""
    bits = int(frame.get(b"_r", 4))
    first, second = bits & 3, bits >> 2 & 3
    shift = tuple(map(int, frame.get(b"_t", b"0 0 0").split()))
    if first == second or 3 in (first, second):
        raise ValueError(f"a node's rotation is {bits}, which is no rotation")
    if len(shift) != 3 or max(map(abs, shift)) > 2**31:
        raise ValueError(f"a node's translation is {shift}; it must be three 32-bit integers")
    signs = tuple(-1 if bits >> bit & 1 else 1 for bit in (4, 5, 6))
    return Pose((first, second, 3 - first - second), signs, shift)


def _default_palette() -> Bytes:
    """Index 0 is unused. Then a colour cube without black, and ramps of red, green, blue and grey."""
    cube = list(itertools.product(range(255, -1, -51), repeat=3))[:-1]
    ramp = [level for level in range(238, 0, -17) if level % 51]
    ramps = [np.outer(ramp, hue) for hue in ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1))]
    return np.concatenate([[(0, 0, 0)], cube, *ramps]).astype(np.uint8)


def read(path: Path, request: Request) -> Reading:
    request.check([*ATTRIBUTES, "palette_index"])
    header = _File(path.read_bytes())
    origin, voxel_size, up, root = _recorded_grid(header.recorded_grid)
    count = sum(len(header.models[model]) for model, _ in header.instances(root))

    def chunks(_: int) -> Iterator[Voxels]:
        file = _File(path.read_bytes(), not set(ATTRIBUTES).isdisjoint(request.attributes))
        known = {"palette_index": np.arange(256, dtype=np.uint8)} | (file.materials or VoxMaterials()).tables
        tables = {"color": file.palette} | {name: known[name] for name in request.attributes}
        for model, pose in file.instances(root):
            voxels = file.models[model]
            values = {name: table.take(voxels[:, 3], axis=0) for name, table in tables.items()}
            yield Voxels(_place(voxels, file.sizes[model], pose), **values)

    return Reading("voxels", up, chunks, origin=origin, voxel_size=voxel_size, count=count)


def _recorded_grid(text: bytes | None) -> tuple[tuple[float, float, float], float, Axis, Pose]:
    """Return the origin, voxel size, up axis and pose that an export recorded, or the defaults."""
    if text is None:
        return *checked_grid(), Pose()
    try:
        record = json.loads(text)
        rows = np.array([record["pose"][name] for name in ("axes", "signs", "shift")], np.int64).reshape(3, 3)
        if sorted(rows[0]) != [0, 1, 2] or set(rows[1]) - {-1, 1} or abs(rows[2]).max() > 2**61:
            raise ValueError("the pose is impossible")
        return *checked_grid(**record["grid"]), Pose(*map(tuple, rows.tolist()))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the grid that it records is damaged: {error}") from error


def _place(voxels: Bytes, size: _Triple, pose: Pose) -> Int64s:
    """Return the indices of a model's voxels in the world.

    A voxel v lands at ``floor(R (v + 0.5 - size // 2) + t)``, so a mirrored axis moves it down by one.
    """
    coords = np.empty((len(voxels), 3), np.int64)
    for out, axis, sign, shift in zip(coords.T, pose.axes, pose.signs, pose.shift, strict=True):
        if sign > 0:
            np.add(np.int64(shift - size[axis] // 2), voxels[:, axis], out=out)
        else:
            np.subtract(np.int64(shift + size[axis] // 2 - 1), voxels[:, axis], out=out)
    return coords
