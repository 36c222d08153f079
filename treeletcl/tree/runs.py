"""A tree, or a part of one, in memory: arrays for each level, with links for what stays in the file.

This level has 3 entries in memory and two links, to 4 and to 2 more::

    rank     0   1 2 3 4   5  6   7 8        counts all entries
             a  [ link  ]  b  c  [link]
    row      0             1  2              counts those in memory; the links have rows 1 and 3
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from treeletcl.arrays.compiled import as_index, compiled, copy_items, count_bits
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s, UInt64s
from treeletcl.tree.keys import siblings
from treeletcl.tree.layout import FULL_MASK, Link
from treeletcl.tree.schema import Schema

RUN_LINK = np.dtype([(name, np.int64) for name in (*Link._fields, "quad", "links_before", "row")])
"""A link in a `Run`, where it comes before the entry at `row`.

Its entries start at `quad` of their treelet, and their own links follow that treelet's first `links_before`.
For a treelet's first run those are 1 and 0. Any later run is *inline*: it lies in its parent's treelet.
"""
_NO_MASKS, _NO_FLAGS, _NO_LINKS = np.empty(0, np.uint64), np.empty(0, bool), np.empty(0, RUN_LINK)


FlatRun = tuple[Bytes, Int64s, Bools]
"""A run's values, masks and solid flags as compiled code takes them: the values are flat, and a full mask is
-1. It is a plain tuple because Numba takes three times as long to dispatch on a named one."""


class Replacements(NamedTuple):
    """In order, stretches of rows of an old run, and the stretch of a new run that replaces each."""

    old_starts: Int64s
    old_counts: Int64s
    new_starts: Int64s
    new_counts: Int64s


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive entries of one level, in Morton order, with all that lies below them.

    The arrays have a row for each entry in memory, and voxels (level 0) have only `values`. `children` has an
    entry, in memory or behind a link, for each occupied cell of each node in memory that isn't solid.
    """

    level: int
    values: Bytes
    masks: UInt64s = field(default_factory=lambda: _NO_MASKS)
    solid: Bools = field(default_factory=lambda: _NO_FLAGS)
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
        """`children`, or an empty run in place of None."""
        return self.children or Run.linked(self.level - 1, self.values.shape[1])

    def flat(self) -> FlatRun:
        return self.values.reshape(-1), self.masks.view(np.int64), self.solid

    def levels(self) -> Iterator["Run"]:
        """Yield this run and those below it."""
        run: Run | None = self
        while run:
            yield run
            run = run.children

    def first_children(self) -> Int64s:
        """Return the rank of each node's first child, followed by the number of children."""
        first = np.empty(len(self.masks) + 1, np.int64)
        _count_children(self.masks.view(np.int64), self.solid, first)
        return first

    def own_voxel_count(self) -> int:
        """Count the voxels in this level's leaves and solid nodes. Over all levels, each is counted once."""
        if self.level == 0:
            return 0
        masks = self.masks if self.level == 1 else self.masks[self.solid]
        return int(np.bitwise_count(masks).sum()) << 6 * (self.level - 1)

    def voxel_count(self) -> int:
        """Count the voxels here and in the runs below, but not those behind links."""
        return sum(run.own_voxel_count() for run in self.levels())


@compiled
def _count_children(masks: Int64s, solid: Bools, first: Int64s) -> None:
    first[0] = total = 0
    for node in range(len(masks)):
        total += 0 if solid[node] else count_bits(masks[node])
        first[node + 1] = total


def root_links(root: Link) -> Array:
    """Return a header's root as an array of one `RUN_LINK`."""
    return np.array([(*root, 1, 0, 0)], RUN_LINK)


def only_link(links: Array) -> Link:
    """Return an array of one `RUN_LINK` as a header's root."""
    return Link(*links.item()[: len(Link._fields)])


def link_ranks(links: Array) -> Int64s:
    """Return the rank of each link's first entry."""
    counts = links["entry_count"]
    ranks: Int64s = counts.cumsum() - counts + links["row"]
    return ranks


def rows_of(links: Array, ranks: Int64s) -> tuple[Int64s, Int64s]:
    """Return the row at each of some ranks, none of them inside a link, and the number of links before it."""
    links_before = link_ranks(links).searchsorted(ranks)
    return ranks - np.append(0, links["entry_count"].cumsum()).take(links_before), links_before


def join_links(runs: Sequence[Run]) -> Array:
    """Return the links of runs, with rows that count on from one run to the next."""
    # This is several times as fast as np.concatenate, which compares the dtypes field by field.
    links = np.frombuffer(bytearray().join([run.links.data for run in runs]), RUN_LINK)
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


def solid_cubes(level: int, values: Bytes) -> Run:
    """Return entries that are filled throughout, each with its value."""
    if level == 0:
        return Run(0, values)
    return Run(level, values, np.full(len(values), FULL_MASK), np.ones(len(values), bool))


def blank(level: int, count: int, value_bytes: int) -> Run:
    """Return uninitialized entries."""
    nodes = count if level else 0
    values = np.empty((count, value_bytes), np.uint8)
    return Run(level, values, np.empty(nodes, np.uint64), np.empty(nodes, bool))


def take(run: Run, rows: Int64s | slice) -> Run:
    """Return some entries, without children or links."""
    values = run.values[rows] if isinstance(rows, slice) else run.values.take(rows, axis=0)
    return Run(run.level, values, run.masks[rows], run.solid[rows]) if run.level else Run(0, values)


def splice(old: Run, new: Run, replacements: Replacements, before_links: Int64s) -> Run:
    """Return `old` with some stretches replaced by stretches of `new`. It keeps the old children and links.

    `before_links` has, for each link, the number of replacements that come before it.
    """
    value_bytes, growth = old.values.shape[1], np.empty(len(replacements.old_starts) + 1, np.int64)
    added = int((replacements.new_counts - replacements.old_counts).sum())
    run = blank(old.level, old.entry_count + added, value_bytes)
    _splice(old.flat(), new.flat(), run.flat(), old.entry_count, value_bytes, replacements, growth)
    run.children, run.links = old.children, old.links.copy()
    run.links["row"] += growth.take(before_links)
    return run


@compiled
def _splice(
    old: FlatRun,
    new: FlatRun,
    out: FlatRun,
    old_count: int,
    value_bytes: int,
    replacements: Replacements,
    growth: Int64s,
) -> None:
    """Copy from `old` and `new` in turn. `growth[i]` gets the rows that the first i replacements add."""
    old_starts, old_counts, new_starts, new_counts = replacements
    out_values, out_masks, out_solid = out
    old_row = row = growth[0] = 0
    for step in range(2 * len(old_starts) + 1):
        index = step >> 1
        if step & 1:
            source, start, count = new, new_starts[index], new_counts[index]
            old_row = old_starts[index] + old_counts[index]
            growth[index + 1] = row + count - old_row
        else:
            stop = old_starts[index] if index < len(old_starts) else old_count
            source, start, count = old, old_row, stop - old_row
        values, masks, solid = source
        copy_items(values, start * value_bytes, out_values, row * value_bytes, count * value_bytes)
        if len(out_masks):
            copy_items(masks, start, out_masks, row, count)
            copy_items(solid, start, out_solid, row, count)
        row += count


def summarize(children: Run, starts: Int64s, schema: Schema) -> tuple[Bytes, Bools]:
    """Return each parent's value and whether it is solid, for groups of siblings that begin at `starts`."""
    solid = np.empty(len(starts), bool)
    solid_count = _find_solid(children.flat(), children.entry_count, schema.value_bytes, starts, solid)
    if solid_count == len(starts):
        return children.values.take(starts, axis=0), solid
    values = schema.merge(children.values, starts)
    if solid_count and any(attribute.dtype.base.kind == "f" for attribute in schema.attributes):
        # A mean of equal floats may round, but a solid node's value must be exactly that of its voxels.
        values[solid] = children.values[starts[solid]]
    return values, solid


@compiled
def _find_solid(children: FlatRun, count: int, value_bytes: int, starts: Int64s, out: Bools) -> int:
    """Flag and count the groups whose entries have one value, and are all voxels or full solid nodes."""
    values, masks, solid = children
    total = 0
    for group in range(len(starts)):
        start, stop = starts[group], starts[group + 1] if group + 1 < len(starts) else count
        byte, end = start * value_bytes, (stop - 1) * value_bytes
        while byte < end and values[as_index(byte)] == values[as_index(byte + value_bytes)]:
            byte += 1
        row = start if len(masks) else stop
        while row < stop and solid[row] and masks[row] == -1:
            row += 1
        out[group] = byte == end and row == stop
        total += out[group]
    return total


def parents(children: Run, keys: Int64s, schema: Schema) -> tuple[Run, Int64s]:
    """Return the nodes one level up, and their keys, for entries with the given sorted, distinct keys."""
    parent_keys, masks, starts = siblings(keys)
    values, solid = summarize(children, starts, schema)
    level = children.level + 1
    rows = solid.nonzero()[0]
    if len(rows) == len(solid):
        return Run(level, values, masks, solid), parent_keys
    if len(rows):  # Remove the children of the solid ones.
        counts, zeros = np.bitwise_count(masks.take(rows)).astype(np.int64), np.zeros(len(rows), np.int64)
        children = splice(children, children, Replacements(starts.take(rows), counts, zeros, zeros), rows[:0])
    return Run(level, values, masks, solid, children), parent_keys


def empty_root(schema: Schema) -> Run:
    """Return the root of a scene with no voxels."""
    return Run(1, np.zeros((1, schema.value_bytes), np.uint8), np.zeros(1, np.uint64), np.ones(1, bool))
