"""Packing an edited tree into new pages of a draft. A large edit is split into parts, for threads."""

import itertools
import threading
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Bools, Int64s
from treeletcl.edit.opening import Opener
from treeletcl.edit.states import Draft
from treeletcl.process.threads import in_parts
from treeletcl.process.turns import give_way
from treeletcl.tree.header import VERSION
from treeletcl.tree.packing import Packer
from treeletcl.tree.runs import Run, concatenate, link_ranks, only_link, rows_of, take

_PART_WORK = 1 << 19
"""The work of one part, in voxels. Each part leaves about one treelet underfull, so they can't be small."""
_NODE_WORK = 6
"""Packing a node takes about as long as this many voxels."""


def write_root(draft: Draft, opener: Opener, root: Run) -> None:
    """Make `root` the draft's root. Its new treelets take the place of those that `opener` has removed."""
    levels = list(opener.open_with_inline(root).levels())
    if (count := sum(_entry_work(run) * run.entry_count for run in levels) // _PART_WORK) > 1:
        # Split the highest level that gives over half the parts wanted. The levels above it are packed
        # afterwards, and can be cut only between the parts' links, so they should have few nodes.
        first_children = [run.first_children() for run in levels[:-1]]
        for index in range(1, len(levels) - 1):
            if 2 * len(parts := _split(levels[index:], first_children[index:], count)) > count:
                levels[index - 1].children = _write(draft, opener, parts)
                break
    links = _write(draft, opener, [root]).links
    header, removed = draft.header, opener.removed
    draft.header = replace(
        header,
        version=VERSION,
        root=only_link(links),
        depth=root.level,
        treelet_count=header.treelet_count - removed.treelet_count,
        used_bytes=header.used_bytes - removed.used_bytes,
    )


def _entry_work(run: Run) -> int:
    return _NODE_WORK if run.level else 1


def _write(draft: Draft, opener: Opener, runs: list[Run]) -> Run:
    """Add the treelets of neighbouring runs to the draft, and return a run of the links to them.

    All runs are cut before any is written, since a run's first page depends on the treelets of those before.
    """
    header, lock = draft.header, threading.Lock()
    packers: dict[int, Packer] = {}
    linked: dict[int, Run] = {}
    used_bytes: dict[int, int] = {}

    def open_links(run: Run, flags: Bools) -> Run:
        with lock:
            return opener.open_with_inline(run, flags)

    def cut(part: slice) -> None:
        for index in range(part.start, part.stop):
            give_way()
            packers[index] = Packer(runs[index], header.schema, header.treelet_bytes, open_links)

    def write(part: slice) -> None:
        for index in range(part.start, part.stop):
            give_way()
            packed, own = packers.pop(index).write(first_pages[index]), draft.draft()
            own.header = replace(header, page_count=first_pages[index])
            own.spill(packed.treelets)
            linked[index] = Run.linked(runs[0].level, header.schema.value_bytes, packed.links)
            used_bytes[index] = packed.used_bytes

    in_parts(cut, len(runs), 1)
    counts = [packers[index].treelet_count for index in range(len(runs))]
    first_pages = list(itertools.accumulate(counts, initial=header.page_count))
    in_parts(write, len(runs), 1)
    draft.header = replace(
        header,
        page_count=first_pages[-1],
        treelet_count=header.treelet_count + sum(counts),
        used_bytes=header.used_bytes + sum(used_bytes.values()),
    )
    return concatenate([linked[index] for index in range(len(runs))])


def _split(levels: list[Run], first_children: list[Int64s], count: int) -> list[Run]:
    """Split `levels[0]` and all below it into about `count` parts of equal work, without splitting a link."""
    # Follow a cut before each top node, and one after the last, down through the levels. On each level it has
    # a row and some links before it. It is clean if it never falls inside a link.
    top = levels[0]
    rows = np.arange(top.entry_count + 1)
    cuts, is_clean = [(rows, top.links["row"].searchsorted(rows))], np.ones(len(rows), bool)
    cuts[0][1][-1] = len(top.links)
    for first_child, below in zip(first_children, levels[1:], strict=True):
        ranks, link_stops = first_child.take(rows), link_ranks(below.links) + below.links["entry_count"]
        rows, links_before = rows_of(below.links, ranks)
        is_clean &= np.append(0, link_stops).take(links_before) <= ranks
        cuts.append((rows := rows.clip(0), links_before))

    clean = is_clean.nonzero()[0]
    work = np.sum(
        [_entry_work(run) * rows.take(clean) for run, (rows, _) in zip(levels, cuts, strict=True)], 0
    )
    chosen = np.unique(
        [*clean.take(work.searchsorted(np.arange(count) * work[-1] // count)), top.entry_count]
    )
    parts: list[Run] = []
    for start, stop in itertools.pairwise(chosen):
        part = None
        for run, (rows, links_before) in zip(levels[::-1], cuts[::-1], strict=True):
            part = replace(take(run, slice(rows[start], rows[stop])), children=part)
            part.links = run.links[links_before[start] : links_before[stop]].copy()
            part.links["row"] -= rows[start]
        parts += filter(None, [part])
    return parts
