"""Packing an edited tree into new pages of a draft. A large edit is shared among threads."""

import itertools
import threading
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.edit.opening import Opener
from treeletcl.edit.states import Draft
from treeletcl.process.threads import in_parts
from treeletcl.process.turns import give_way
from treeletcl.tree.header import VERSION
from treeletcl.tree.packing import Packer
from treeletcl.tree.runs import Run, concatenate, link_ranks, only_link, take

_PART_WORK = 1 << 19
"""The work of one part, in voxels. Each leaves about one treelet underfull."""
_NODE_WORK = 6


def write_root(draft: Draft, opener: Opener, root: Run) -> None:
    """Make `root` the draft's root, its treelets taking the place of those that `opener` took out."""
    levels = list(opener.open_inline(root).levels())
    if (count := sum(_work(run) * run.entry_count for run in levels) // _PART_WORK) > 1:
        # The higher the level that is split, the fewer nodes above it must be cut between its links.
        firsts = [run.first_children() for run in levels[:-1]]
        for index in range(1, len(levels) - 1):
            if 2 * len(parts := _parts(levels[index:], firsts[index:], count)) > count:
                levels[index - 1].children = _write(draft, opener, parts)
                break
    links = _write(draft, opener, [root]).links
    header, gone = draft.header, opener.gone
    draft.header = replace(
        header,
        version=VERSION,
        root=only_link(links),
        depth=root.level,
        treelet_count=header.treelet_count - gone.treelet_count,
        used_bytes=header.used_bytes - gone.used_bytes,
    )


def _work(run: Run) -> int:
    return _NODE_WORK if run.level else 1


def _write(draft: Draft, opener: Opener, runs: list[Run]) -> Run:
    """Add the treelets of neighbouring runs to the draft, and return the links to them."""
    header, lock = draft.header, threading.Lock()
    packers: dict[int, Packer] = {}
    linked: dict[int, Run] = {}
    used_bytes: dict[int, int] = {}

    def open_link(run: Run, flags: Array) -> Run:
        with lock:
            return opener.open_inline(run, flags)

    def cut(part: slice) -> None:
        for index in range(part.start, part.stop):
            give_way()
            packers[index] = Packer(runs[index], header.schema, header.treelet_bytes, open_link)

    def write(part: slice) -> None:
        for index in range(part.start, part.stop):
            give_way()
            packed, own = packers.pop(index).write(pages[index]), draft.draft()
            own.header = replace(header, page_count=pages[index])
            own.spill(packed.treelets)
            linked[index] = Run.linked(runs[0].level, header.schema.value_bytes, packed.links)
            used_bytes[index] = packed.used_bytes

    in_parts(cut, len(runs), 1)
    pages = list(
        itertools.accumulate((packers[i].treelet_count for i in range(len(runs))), initial=header.page_count)
    )
    in_parts(write, len(runs), 1)
    draft.header = replace(
        header,
        page_count=pages[-1],
        treelet_count=header.treelet_count + pages[-1] - pages[0],
        used_bytes=header.used_bytes + sum(used_bytes.values()),
    )
    return concatenate([linked[index] for index in range(len(runs))])


def _parts(levels: list[Run], firsts: list[Array], count: int) -> list[Run]:
    """Split a run into about `count` parts of equal work, at nodes where no link below is parted."""
    # For a cut before each node: the row on each level, and how many of that level's links come before.
    run = levels[0]
    rows = np.arange(run.entry_count + 1)
    cuts, is_clean = [(rows, run.links["row"].searchsorted(rows))], np.ones(len(rows), bool)
    for first, below in zip(firsts, levels[1:], strict=True):
        ranks, starts = first.take(rows), link_ranks(below.links)
        before = starts.searchsorted(ranks)
        is_clean &= np.append(0, starts + below.links["entry_count"]).take(before) <= ranks
        rows = (ranks - np.append(0, below.links["entry_count"].cumsum()).take(before)).clip(0)
        cuts.append((rows, before))
    cuts[0][1][-1] = len(run.links)
    clean = is_clean.nonzero()[0]
    work = np.sum([_work(level) * rows.take(clean) for level, (rows, _) in zip(levels, cuts, strict=True)], 0)
    edges = np.unique([*clean.take(work.searchsorted(np.arange(count) * work[-1] // count)), run.entry_count])
    parts: list[Run] = []
    for start, stop in itertools.pairwise(edges):
        part = None
        for level, (rows, before) in zip(levels[::-1], cuts[::-1], strict=True):
            part = replace(take(level, slice(rows[start], rows[stop])), children=part)
            part.links = level.links[before[start] : before[stop]].copy()
            part.links["row"] -= rows[start]
        parts += filter(None, [part])
    return parts
