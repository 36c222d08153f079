"""Malformed scene files whose checksums are right, for tests and for the fuzzer."""

import dataclasses
import itertools

import numpy as np

import treeletcl as tcl
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.layout import LINK, checksums, remote_links
from treeletcl.tree.levels import read_level
from treeletcl.tree.runs import root_links
from treeletcl.tree.store import Store


def forge(path, words):
    """Return the file with each (pages before the root, word, value) stored, and checksums mended."""
    with Store(path) as store:
        header = store.header
    pages = (
        np.frombuffer(path.read_bytes(), np.uint8, offset=DATA_OFFSET).reshape(header.page_count, -1).copy()
    )
    parents, quads, links = remote_links(pages, np.arange(len(pages)))
    for back, word, value in words:
        pages.view("<u4")[-1 - back % len(pages), word] = value
    for parent, quad, distance in zip(parents, quads, links["distance"], strict=True):
        pages.view(LINK)["checksum"][parent, quad] = checksums(pages[parent - distance][None])[0]
    root = header.root._replace(checksum=checksums(pages[-1:]).item())
    return 2 * dataclasses.replace(header, root=root).encode() + pages.tobytes()


def succeeds(call):
    try:
        call()
    except tcl.TreeletError:
        return False
    return True


def _unpack(store):
    """Open the first treelets of each level, as an edit does."""
    links = root_links(store.header.root)
    for level in range(store.header.depth, -1, -1):
        links = read_level(store, links[:50], level).run.below.links


def exercise(path, ray_count=200, device=True):
    """Return whether a file verifies, and whether each use of it worked. Only TreeletErrors are caught."""
    origins, targets = np.random.default_rng(0).uniform(0, 1, (2, ray_count, 3))
    with tcl.open(path, "24 KiB") as scene:
        low, high = scene.info.bounds
        calls = [lambda: list(itertools.islice(scene.iter_voxels(), 3)), lambda: _unpack(scene._store)]
        if device:
            calls += [
                lambda: scene.cast(low + origins * (high - low), (targets - origins) * (high - low)),
                scene.preload,
            ]
        return succeeds(lambda: tcl.verify(path)), [succeeds(call) for call in calls]
