"""The bytes of a treelet, for host and device alike. docs/format.md is the specification.

A treelet is a row of 16-byte cells: a header, its nodes, its links, and then the packed values of its
entries. An entry is a node or a voxel. Entries count from 1, so that node ``e`` is cell ``e``.
"""

import struct

import numpy as np

from treeletcl.groups import ranges
from treeletcl.sources import Array

MIN_TREELET_BYTES = 1 << 10
MAX_TREELET_BYTES = 1 << 16
DEFAULT_TREELET_BYTES = 1 << 13
CELL_BYTES = 16
MAX_DEPTH = 14
"""The highest level of a root. A node of level ``n`` spans ``4**n`` voxels an axis; a voxel is level 0."""

HEADER = np.dtype(
    [
        ("value_offset", "<u4"),
        ("level", "<u2"),
        ("entry_count", "<u2"),
        ("node_count", "<u2"),
        ("link_count", "<u2"),
        ("stamp", "<u4"),
    ]
)
"""`level` and `entry_count` are those of the first run. Stamps are the device's, and zero in a file."""

NODE = np.dtype([("mask", "<u8"), ("first", "<u2"), ("link", "<u2"), ("zero", "<u4")])
"""Occupied cells, and where their entries are: from place `first` of the link in cell `link` onwards."""
SOLID = 0
"""As a node's `link`: every occupied cell is filled with the node's own value, and has no entry."""
FULL_MASK = np.uint64(2**64 - 1)

LINK = np.dtype(
    [("target", "<u4"), ("entry_count", "<u2"), ("stamp", "<u2"), ("distance", "<u4"), ("checksum", "<u4")]
)
"""Where some entries are: in this treelet, or in the one `distance` pages back."""
MISSING = 1 << 31
"""In a link's target: the entries are in another treelet. Otherwise the target is their first entry."""
FILL_SHIFT = 24
FILL_STEPS = 127
"""Bits 24 to 30 of a missing target tell how full that treelet is, which guides edits."""
VOTES = (1 << FILL_SHIFT) - 1
"""The bits below count requests on the device, and are zero in a file."""

HEADER_CELL, LINK_CELL = (
    struct.Struct("<" + "".join(cell[index].char for index in range(len(cell.descr))))
    for cell in (HEADER, LINK)
)
"""The same layouts, for one cell at a time."""


def _splitmix64(count: int) -> Array:
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    keys: Array = state ^ state >> 31
    return keys


CHECKSUM_KEYS = _splitmix64(MAX_TREELET_BYTES // 4 + 1)


def checksums(treelets: Array) -> Array:
    """Return a 32-bit checksum for each row of bytes.

    It is a multilinear hash, which misses a change once in 2**32 like a CRC, and unlike one takes a whole
    batch in one NumPy call that releases the GIL.
    """
    words = treelets.view("<u4")
    keys = CHECKSUM_KEYS[: 1 + words.shape[1]]
    sums: Array = (np.einsum("ij,j->i", words, keys[1:]) + keys[0]) >> 32
    return sums.astype(np.uint32)


def remote_links(treelets: Array, rows: Array) -> tuple[Array, Array, Array]:
    """List the links out of some rows of treelets: the index in `rows`, the cell, and the link itself."""
    headers = treelets.view(HEADER)[rows, 0]
    first = 1 + headers["node_count"].astype(np.int64)
    counts = np.minimum(headers["link_count"], treelets.shape[1] // CELL_BYTES - first).clip(0)
    index = np.repeat(np.arange(len(rows)), counts)
    cell = ranges(first, counts)
    links = treelets.view(LINK)[rows[index], cell]
    is_remote = links["distance"] > 0
    return index[is_remote], cell[is_remote], links[is_remote]


def choose_treelet_bytes(treelet_bytes: int | None, value_bytes: int) -> int:
    """Check a treelet size against the attributes, or choose one for them."""
    # Below 16 values a treelet, a node's links could outgrow the treelet that holds it.
    least = max(MIN_TREELET_BYTES, 1 << (16 * (value_bytes + CELL_BYTES) - 1).bit_length())
    if least > MAX_TREELET_BYTES:
        most = MAX_TREELET_BYTES // 16 - CELL_BYTES
        raise ValueError(f"the attributes take {value_bytes} bytes a voxel; the limit is {most}")
    if treelet_bytes is None:
        return max(DEFAULT_TREELET_BYTES, min(4 * least, MAX_TREELET_BYTES))
    if not MIN_TREELET_BYTES <= treelet_bytes <= MAX_TREELET_BYTES or treelet_bytes.bit_count() != 1:
        raise ValueError(f"treelet_bytes is {treelet_bytes}; it must be a power of two from 1 KiB to 64 KiB")
    if treelet_bytes < least:
        raise ValueError(f"attributes of {value_bytes} bytes a voxel need treelet_bytes of {least} or more")
    return treelet_bytes
