"""A tree, or a part of one, in memory: arrays for each level, with links where treelets stay on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, copy_items, count_bits
from treeletcl.arrays.types import Array
from treeletcl.tree.keys import siblings
from treeletcl.tree.layout import FULL_MASK, Link
from treeletcl.tree.schema import Schema

SPAN = np.dtype([(name, np.int64) for name in (*Link._fields, "quad", "links_before", "row")])
"""A link to stored entries, and its rank in a `Run`: before the entry at `row`.

The entries start at `quad` of their treelet, after the runs that own its first `links_before` links. Only a
treelet's first run, at quad 1, can be linked from another treelet; the others are called inline.
"""
_NO_MASKS, _NO_FLAGS, _NO_LINKS = np.empty(0, np.uint64), np.empty(0, bool), np.empty(0, SPAN)


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive entries of one level, in Morton order, with all that lies below them.

    The arrays hold the entries that are in memory, and `links` stand for the others between them. Voxels
    (level 0) have only `values`. Each occupied cell of each node in memory that isn't solid has an entry one
    level down, and `children` holds exactly those. An entry's *rank* counts the linked entries too; its
    *row* doesn't.
    """

    level: int
    values: Array
    masks: Array = field(default_factory=lambda: _NO_MASKS)
    solid: Array = field(default_factory=lambda: _NO_FLAGS)
    children: "Run | None" = None
    links: Array = field(default_factory=lambda: _NO_LINKS)

    @classmethod
    def linked(cls, level: int, value_bytes: int, links: Array = _NO_LINKS) -> Self:
        """Return a run with no entries in memory."""
        return cls(level, np.empty((0, value_bytes), np.uint8), links=links)

    @property
    def entry_count(self) -> int:
        """How many entries of its own level the run has in memory."""
        return len(self.values)

    @property
    def below(self) -> "Run":
        """The children, as a run even where there are none."""
        return self.children or Run.linked(self.level - 1, self.values.shape[1])

    def levels(self) -> Iterator["Run"]:
        """Yield this run and those below it."""
        run: Run | None = self
        while run:
            yield run
            run = run.children

    def first_children(self) -> Array:
        """Return the rank of each node's first child; then the number of children."""
        first = np.empty(len(self.masks) + 1, np.int64)
        _count_children(self.masks.view(np.int64), self.solid, first)
        return first

    def own_voxel_count(self) -> int:
        """Count the voxels of this run's leaves and solid nodes, so that each is counted on one level."""
        if self.level == 0:
            return 0
        masks = self.masks if self.level == 1 else self.masks[self.solid]
        return int(np.bitwise_count(masks).sum()) << 6 * (self.level - 1)

    def voxel_count(self) -> int:
        """Count the voxels here and in the runs below, but not those behind links."""
        return sum(run.own_voxel_count() for run in self.levels())


@compiled
def _count_children(masks: Array, solid: Array, first: Array) -> None:
    first[0] = total = 0
    for node in range(len(masks)):
        total += 0 if solid[node] else count_bits(masks[node])
        first[node + 1] = total


def root_links(root: Link) -> Array:
    """Return a header's root as `SPAN`s."""
    return np.array([(*root, 1, 0, 0)], SPAN)


def only_link(links: Array) -> Link:
    """Return one `SPAN` as a header's root."""
    return Link(*links.item()[: len(Link._fields)])


def link_ranks(links: Array) -> Array:
    """Return the rank of each link's first entry."""
    counts = links["entry_count"]
    ranks: Array = counts.cumsum() - counts + links["row"]
    return ranks


def join_links(runs: Sequence[Run]) -> Array:
    """Return the links of runs, with rows that count on from one run to the next."""
    links = np.frombuffer(bytearray().join([run.links.data for run in runs]), SPAN)
    rows = np.array([run.entry_count for run in runs])
    links["row"] += (rows.cumsum() - rows).repeat([len(run.links) for run in runs])
    return links


def concatenate(runs: Sequence[Run]) -> Run:
    """Join neighbouring runs of one level."""
    if len(runs) == 1:
        return runs[0]
    below = [run.children for run in runs if run.children]
    return Run(
        runs[0].level,
        np.concatenate([run.values for run in runs]),
        np.concatenate([run.masks for run in runs]),
        np.concatenate([run.solid for run in runs]),
        concatenate(below) if below else None,
        join_links(runs),
    )


def solid_cubes(level: int, values: Array) -> Run:
    """Return entries that are filled throughout, each with its value."""
    if level == 0:
        return Run(0, values)
    return Run(level, values, np.full(len(values), FULL_MASK), np.ones(len(values), bool))


def blank(level: int, count: int, value_bytes: int) -> Run:
    """Return entries that are yet to be written."""
    nodes = count if level else 0
    values = np.empty((count, value_bytes), np.uint8)
    return Run(level, values, np.empty(nodes, np.uint64), np.empty(nodes, bool))


def take(run: Run, rows: Array | slice) -> Run:
    """Return some entries, without their children."""
    values = run.values[rows] if isinstance(rows, slice) else run.values.take(rows, axis=0)
    return Run(run.level, values, run.masks[rows], run.solid[rows]) if run.level else Run(0, values)


def arrays(run: Run) -> tuple[Array, Array, Array]:
    """Return a run's bytes of values, its masks and its flags, as compiled code takes them."""
    return run.values.reshape(-1), run.masks.view(np.int64), run.solid


def splice(old: Run, new: Run, changes: Array, links_after: Array) -> Run:
    """Replace stretches of `old`, which keeps its children, with stretches of `new`.

    `changes` has four rows: where each stretch starts in `old` and its length, and the same in `new`.
    `links_after` tells for each of the old run's links how many stretches come before it.
    """
    width, growth = old.values.shape[1], np.empty(changes.shape[1] + 1, np.int64)
    run = blank(old.level, old.entry_count + int((changes[3] - changes[1]).sum()), width)
    _splice(arrays(old), arrays(new), arrays(run), old.entry_count, width, changes, growth)
    run.children, run.links = old.children, old.links.copy()
    run.links["row"] += growth.take(links_after)
    return run


@compiled
def _splice(
    old: tuple[Array, Array, Array],
    new: tuple[Array, Array, Array],
    out: tuple[Array, Array, Array],
    old_count: int,
    width: int,
    changes: Array,
    growth: Array,
) -> None:
    done = row = growth[0] = 0
    for step in range(2 * changes.shape[1] + 1):
        change = step >> 1
        if step & 1:
            source, start, count = new, changes[2, change], changes[3, change]
            done = changes[0, change] + changes[1, change]
            growth[change + 1] = row + count - done
        else:
            stop = changes[0, change] if change < changes.shape[1] else old_count
            source, start, count = old, done, stop - done
        copy_items(source[0], start * width, out[0], row * width, count * width)
        if len(out[1]):
            copy_items(source[1], start, out[1], row, count)
            copy_items(source[2], start, out[2], row, count)
        row += count


def summarize(children: Run, starts: Array, schema: Schema) -> tuple[Array, Array]:
    """Return the value of each group of siblings' parent, and whether that parent is solid."""
    solid = np.empty(len(starts), bool)
    solid_count = _find_solid(arrays(children), children.entry_count, schema.value_bytes, starts, solid)
    if solid_count == len(starts):
        return children.values.take(starts, axis=0), solid
    values = schema.merge(children.values, starts)
    if solid_count and any(attribute.dtype.base.kind == "f" for attribute in schema.attributes):
        # A mean of equal floats may round, and here the value stands for the voxels themselves.
        values[solid] = children.values[starts[solid]]
    return values, solid


@compiled
def _find_solid(
    children: tuple[Array, Array, Array], count: int, width: int, starts: Array, out: Array
) -> int:
    """Flag and count the groups whose entries are all filled throughout with one value."""
    values, masks, solid = children
    total = 0
    for group in range(len(starts)):
        start, stop = starts[group], starts[group + 1] if group + 1 < len(starts) else count
        byte, end = start * width, (stop - 1) * width
        while byte < end and values[as_index(byte)] == values[as_index(byte + width)]:
            byte += 1
        row = start if len(masks) else stop
        while row < stop and solid[row] and masks[row] == -1:
            row += 1
        out[group] = byte == end and row == stop
        total += out[group]
    return total


def parents(children: Run, keys: Array, schema: Schema) -> tuple[Run, Array]:
    """Return the nodes one level up, and their keys, for entries with the given sorted, distinct keys."""
    parent_keys, masks, starts = siblings(keys)
    values, solid = summarize(children, starts, schema)
    level = children.level + 1
    rows = solid.nonzero()[0]
    if len(rows) == len(solid):
        return Run(level, values, masks, solid), parent_keys
    if len(rows):
        changes = np.zeros((4, len(rows)), np.int64)
        changes[0], changes[1] = starts.take(rows), np.bitwise_count(masks.take(rows))
        children = splice(children, children, changes, rows[:0])
    return Run(level, values, masks, solid, children), parent_keys


def empty_root(schema: Schema) -> Run:
    """Return the root of a scene with no voxels."""
    return Run(1, np.zeros((1, schema.value_bytes), np.uint8), np.zeros(1, np.uint64), np.ones(1, bool))
