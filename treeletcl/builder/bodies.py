"""The closed bodies that triangles form, and which way each triangle faces.

Files wind their faces carelessly, split a body by material, and mirror whole parts. So bodies are found from
the triangles' edges, and a triangle that disagrees with most of its surface is flipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.groups import group_sizes, group_starts
from treeletcl.arrays.types import Array, Bools, Bytes, Float64s, Int64s
from treeletcl.builder.grid import VOXEL_UNITS, Grid
from treeletcl.builder.pieces import MeshPiece
from treeletcl.builder.scratch import mapped
from treeletcl.builder.triangles import body_colors
from treeletcl.tree import keys as keying


@dataclass(frozen=True, eq=False)
class Bodies:
    """The bodies of all meshes of a build, and their holes."""

    tags: Int64s
    """``body << 1 | is_flipped`` for each triangle, in order."""
    volumes: Float64s
    """In proportion to each body's volume, and negative if it faces inwards."""
    is_unoriented: Bools
    """Whether over a quarter of a body's faces had to be flipped, so that its volume's sign means nothing."""
    holes: Float64s
    """A corner of each hole, in voxels from the grid's corner."""
    hole_areas: Float64s
    """Each hole's area as seen along each axis."""
    colors: Bytes
    """Each body's mean colour."""


def find_bodies(meshes: Sequence[MeshPiece], grid: Grid) -> Bodies:
    """Join triangles into bodies. Each step joins more loosely those that aren't part of a closed body yet.

    A body is closed if each of its edges has an even number of its faces.

    1. By the vertex numbers of an edge that has two faces. This keeps apart bodies that touch.
    2. By the positions of such an edge. This joins materials, texture seams and STL's separate triangles.
    3. The same, with the two copies of a double-sided surface kept apart.
    4. By the positions of any edge.
    5. The rest, which have holes or T-junctions, are one body.
    """
    points, faces = _joined(meshes, grid)
    body, is_flipped = np.zeros(len(faces), np.int64), np.zeros(len(faces), bool)
    open_faces, numbers, body_count = np.arange(len(faces)), faces, 1
    # If no vertex is shared, as in STL, step 1 can find nothing.
    for step in range(1 if len(points) < faces.size else 2, 5):
        if step == 2:
            numbers = _weld(points, faces[open_faces])
        elif step == 3:
            numbers = numbers + len(points) * _copy_numbers(numbers)[:, None]
        # A triangle that repeats a vertex crosses no column, and would give an edge two more faces.
        is_proper = np.logical_and.reduce([numbers[:, k] != numbers[:, k - 1] for k in range(3)])
        open_faces, numbers = open_faces[is_proper], numbers.compress(is_proper, axis=0)
        if not len(open_faces):
            break
        edges = _Edges(numbers)
        if step == 4:
            part = edges.connected_parts()
        else:
            part, is_flipped[open_faces] = edges.surfaces(points, faces.take(open_faces, axis=0))
        is_closed = ~np.isin(part, part[edges.unpaired(part) // 3])
        body[open_faces[is_closed]] = body_count + part[is_closed]
        body_count += len(open_faces)
        open_faces, numbers = open_faces[~is_closed], numbers[~is_closed]
        if not len(open_faces):
            break

    _, first, body = np.unique(body, return_index=True, return_inverse=True)
    volumes: Array = np.ones(1)
    if len(first) > 1:
        a, b, c = points.take(faces.T, axis=0) - points[faces[first, 0]].take(body, axis=0)
        # Six times the signed volume of the tetrahedron from a vertex of the body to each triangle.
        cones = np.einsum("ij,ij->i", a, np.cross(b, c))
        volumes = np.bincount(body, np.where(is_flipped, -cones, cones))
    is_unoriented = 4 * np.bincount(body, is_flipped) > np.bincount(body)
    holes = _holes(points, numbers % len(points), is_flipped[open_faces])
    return Bodies(body << 1 | is_flipped, volumes, is_unoriented, *holes, body_colors(meshes, body, grid))


def _joined(meshes: Sequence[MeshPiece], grid: Grid) -> tuple[Float64s, Int64s]:
    """Return all vertices in voxels, rounded as the voxelizer rounds them, and all faces."""
    vertices, faces, count = [], [], 0
    firsts: dict[int, int] = {}
    for mesh in meshes:
        if id(stored := mesh.arrays["vertices"]) not in firsts:
            firsts[id(stored)] = count
            vertices.append(mapped(stored))
            count += len(stored)
        faces.append(mesh.arrays["faces"][:].astype(np.int64) + firsts[id(stored)])
    points = np.concatenate(vertices, dtype=np.float64)
    grid.to_units(points.T)
    return np.rint(points) / VOXEL_UNITS, np.concatenate(faces)


def _weld(points: Float64s, faces: Int64s) -> Int64s:
    """Return the faces with one vertex number for each position."""
    used = np.flatnonzero(np.bincount(faces.ravel()))
    order, starts = _equal_rows((points.take(used, axis=0) * VOXEL_UNITS).astype(np.int64))
    used = used[order]
    numbers = np.empty(len(points), np.int64)
    numbers[used] = used[starts].repeat(group_sizes(starts, len(used)))
    welded: Int64s = numbers[faces]
    return welded


def _equal_rows(triples: Int64s, stable: bool = False) -> tuple[Int64s, Int64s]:
    """Return an order that brings equal rows together, and where each group starts in it.

    Sorting by a hash is several times as fast as by three columns.
    """
    hashes = np.zeros(len(triples), np.int64)
    for column in triples.T:
        hashes = (hashes + column + 1) * 0x5851F42D4C957F2D
        hashes ^= hashes >> 29
    order = hashes.argsort(stable=stable)
    x, y, z = np.diff(triples.take(order, axis=0), axis=0).T
    return order, np.append(0, np.flatnonzero(x | y | z) + 1)


def _copy_numbers(faces: Int64s) -> Int64s:
    """Number each triangle's copies from 0, in connected parts where all triangles have copies; else 0."""
    order, starts = _equal_rows(np.sort(faces, axis=1), stable=True)
    sizes, part = group_sizes(starts, len(faces)), _Edges(faces).connected_parts()
    numbers = np.empty(len(faces), np.int64)
    numbers[order] = np.arange(len(faces)) - starts.repeat(sizes)
    return np.where(np.isin(part, part[order[starts[sizes == 1]]]), 0, numbers)


class _Edges:
    """The sides of triangles, sorted so that those of one edge are together.

    Side ``3 * i + k`` runs from corner k of triangle i to the next corner.
    """

    def __init__(self, faces: Int64s) -> None:
        self.count = len(faces)
        self.tails, self.heads = faces.ravel(), faces.take([1, 2, 0], axis=1).ravel()
        keys = np.minimum(self.tails, self.heads) * (faces.max() + 1) + np.maximum(self.tails, self.heads)
        keys, self.sides = keying.sort(keys, np.arange(len(keys)))
        self.starts = group_starts(keys)
        self.sizes = group_sizes(self.starts, len(keys))

    def surfaces(self, points: Float64s, faces: Int64s) -> tuple[Int64s, Bools]:
        """Join triangles across edges with two faces. Return each one's surface, and whether to flip it."""
        one, other = (self.sides[self.starts[self.sizes == 2] + k] for k in (0, 1))
        disagree = self.tails[one] == self.tails[other]
        if not disagree.any():
            return _components(self.count, one // 3, other // 3), np.zeros(self.count, bool)
        # In this graph, node 2i is triangle i and node 2i + 1 is that triangle flipped. Neighbours are
        # joined where their windings match, so each component is one consistent orientation.
        one, other = one // 3 * 2, other // 3 * 2 + disagree
        labels = _components(2 * self.count, np.append(one, one ^ 1), np.append(other, other ^ 1))[::2]
        surface, differs = labels >> 1, (labels & 1).astype(bool)
        # Of a surface's two orientations, keep the one that more of its area has.
        a, b, c = points[faces.T]
        areas = np.linalg.norm(np.cross(b - a, c - a), axis=1)
        return surface, differs ^ (np.bincount(surface, np.where(differs, areas, -areas)) > 0)[surface]

    def connected_parts(self) -> Int64s:
        """Join triangles across every edge, and return each one's part."""
        return _components(self.count, self.sides[self.starts].repeat(self.sizes) // 3, self.sides // 3)

    def unpaired(self, part: Int64s) -> Int64s:
        """Return a side for each edge that an odd number of one part's triangles have."""
        # The two faces of an edge are always in one part.
        sides, sizes = self.sides[(self.sizes != 2).repeat(self.sizes)], self.sizes[self.sizes != 2]
        keys = np.arange(len(sizes)).repeat(sizes) * self.count + part[sides // 3]
        keys, sides = keying.sort(keys, sides)
        starts = group_starts(keys)
        unpaired: Int64s = sides[starts[group_sizes(starts, len(keys)) & 1 == 1]]
        return unpaired


def _components(count: int, ones: Int64s, others: Int64s) -> Int64s:
    """Label the connected components of a graph of `count` nodes, each with its lowest node."""
    labels = np.arange(count)
    while len(ones):
        np.minimum.at(labels, np.maximum(ones, others), np.minimum(ones, others))
        while ((above := labels[labels]) != labels).any():
            labels = above
        ones, others = labels[ones], labels[others]
        apart = ones != others
        ones, others = ones[apart], others[apart]
    return labels


def _holes(points: Float64s, faces: Int64s, is_flipped: Bools) -> tuple[Float64s, Float64s]:
    """Find the loops of unpaired edges that enclose over a voxel's area. A T-junction's encloses none."""
    if not len(faces):
        return np.empty((0, 3)), np.empty((0, 3))
    edges = _Edges(np.where(is_flipped[:, None], faces[:, ::-1], faces))
    rim = edges.unpaired(np.zeros(len(faces), np.int64))
    tails, heads = edges.tails[rim], edges.heads[rim]
    first, loop = np.unique(_components(len(points), tails, heads)[tails], return_inverse=True)
    fan = np.cross(points[tails] - points[first][loop], points[heads] - points[first][loop]) / 2
    areas = np.abs([np.bincount(loop, column, len(first)) for column in fan.T]).T
    is_hole = areas.max(axis=1) > 1
    return points[first[is_hole]], areas[is_hole]
