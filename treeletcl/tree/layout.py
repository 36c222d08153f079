"""The bytes of a treelet, for host and device alike. docs/format.md is the specification.

A treelet holds a few runs of entries, one a level. An entry is a node or a voxel, and a leaf is a node of
level 1. A quad is 16 bytes. A plain run has a quad for each node. A packed run, of leaves or of voxels, has
one quad in all, and its entries lie bit-packed further on. Format 1 has only plain runs.

    | header | plain nodes, packed runs' quads | links | plain values | packed runs' words | zeros |
"""

import functools
from typing import NamedTuple

import numpy as np

from treeletcl.arrays.groups import ranges
from treeletcl.arrays.types import Array, Bytes, Int64s, UInt32s, UInt64s
from treeletcl.tree.schema import Schema

MIN_TREELET_BYTES = 1 << 10
MAX_TREELET_BYTES = 1 << 16
DEFAULT_TREELET_BYTES = 1 << 13
QUAD_BYTES = 16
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
"""`level` and `entry_count` are the first run's. `node_count` counts the quads before the links, those of
packed runs too. Stamps are the device's, and zero in a file."""

NODE = np.dtype([("mask", "<u8"), ("first", "<u2"), ("link", "<u2"), ("zero", "<u4")])
"""Occupied cells, and where their entries are: from rank `first` of the link in quad `link` onwards."""
SOLID = 0
"""As a node's `link`: every occupied cell is filled with the node's own value, and has no entry."""
FULL_MASK = np.uint64(2**64 - 1)

LINK = np.dtype(
    [("target", "<u4"), ("entry_count", "<u2"), ("stamp", "<u2"), ("distance", "<u4"), ("checksum", "<u4")]
)
"""Leads to a run of `entry_count` entries: later in this treelet, or in the one `distance` pages back."""
MISSING = 1 << 31
"""In a link's target: the entries are in another treelet. Otherwise the target is their run's quad."""
FILL_SHIFT = 24
FILL_STEPS = 127
"""Bits 24 to 30 of a missing target tell how full that treelet is, so that edits find underfull ones."""
VOTES = (1 << FILL_SHIFT) - 1
"""The bits below count requests on the device, and are zero in a file."""

PACKED = np.dtype([("masks", "<u4"), ("children", "<u4"), ("word_count", "<u4"), ("values", "<u4")])
"""A packed run's quad. `values` is never zero, unlike the same word of a node."""
PACKED_LEVELS = 2
"""Only the levels below this can be packed."""
POSITION_BITS = 14
"""A position counts 32-bit words from the treelet's start."""
RAW = 1 << POSITION_BITS
"""A flag in a packed run's `values`: that position has the values as they are, in place of columns."""
WIDTH_SHIFT = 2 * POSITION_BITS
"""A list is ``items | table << POSITION_BITS | width << WIDTH_SHIFT``: two positions, and an item's bits."""
BLOCK = 32
"""The entries that share a base. With 32, a block of `width` bits an entry takes exactly `width` words."""
MAX_ENTRIES = 2**16 - 1
MAX_EXPANSION = 32
"""A run's values unpack to at most this many times its treelet's size, which bounds a reader's memory."""

COLUMN = np.dtype([(name, np.int64) for name in ("offset", "size", "lane_bits", "is_color", "signs")])
"""Up to four bytes of one attribute, as a word of lanes: one a component, or half of a 64-bit one.

A colour's lanes are red - green, green and blue - green. `signs` has the top bit of each signed lane.
"""


class Link(NamedTuple):
    """Leads to the first run of the treelet at `page`, which is `fill` / FILL_STEPS full."""

    page: int
    checksum: int
    entry_count: int
    fill: int


@functools.lru_cache(maxsize=64)
def columns(schema: Schema) -> Array:
    """Return the `COLUMN`s that a packed run stores values in."""
    rows = []
    for attribute in schema.attributes:
        base, size = attribute.dtype.base, attribute.dtype.itemsize
        lane_bits = min(8 * base.itemsize, 32)
        is_color = attribute.name == "color" and base == np.uint8 and size == 3
        for start in range(0, size, 4):
            column_size = min(size - start, 4)
            top_bits = sum(1 << bit for bit in range(lane_bits - 1, 8 * column_size, lane_bits))
            signs = 0x800080 if is_color else top_bits if base.kind == "i" else 0
            rows.append((attribute.offset + start, column_size, lane_bits, is_color, signs))
    return np.array(rows, COLUMN)


def max_entries(treelet_bytes: int, value_bytes: int) -> int:
    """Return how many entries a run may have."""
    return min(MAX_ENTRIES, MAX_EXPANSION * treelet_bytes // max(value_bytes, 1))


def _splitmix64(count: int) -> UInt64s:
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return (state ^ state >> 31).astype(np.uint64)


CHECKSUM_KEYS = _splitmix64(MAX_TREELET_BYTES // 4 + 1)


def checksums(treelets: Bytes) -> UInt32s:
    """Return a 32-bit checksum for each row of bytes.

    It is a multilinear hash, which misses a change once in 2**32 like a CRC, and unlike one takes a whole
    batch in one NumPy call that releases the GIL.
    """
    words = treelets.view("<u4")
    keys = CHECKSUM_KEYS[: 1 + words.shape[1]]
    sums: Array = (np.einsum("ij,j->i", words, keys[1:]) + keys[0]) >> 32
    return sums.astype(np.uint32)


def remote_links(treelets: Bytes, rows: Int64s) -> tuple[Int64s, Int64s, Array]:
    """List the links that leave some `rows` of treelets: the index in `rows`, the quad, and the `LINK`."""
    headers = treelets.view(HEADER)[rows, 0]
    first = 1 + headers["node_count"].astype(np.int64)
    counts = np.minimum(headers["link_count"], treelets.shape[1] // QUAD_BYTES - first).clip(0)
    index = np.repeat(np.arange(len(rows)), counts)
    quad = ranges(first, counts)
    links = treelets.view(LINK)[rows[index], quad]
    is_remote = links["distance"] > 0
    return index[is_remote], quad[is_remote], links[is_remote]


def choose_treelet_bytes(treelet_bytes: int | None, value_bytes: int) -> int:
    """Check a treelet size against the attributes, or choose one for them."""
    # With room for fewer than 16 entries, a node's 64 children could need more links than fit beside it.
    least = max(MIN_TREELET_BYTES, 1 << (16 * (value_bytes + QUAD_BYTES) - 1).bit_length())
    if least > MAX_TREELET_BYTES:
        most = MAX_TREELET_BYTES // 16 - QUAD_BYTES
        raise ValueError(f"the attributes take {value_bytes} bytes a voxel; the limit is {most}")
    if treelet_bytes is None:
        return max(DEFAULT_TREELET_BYTES, min(4 * least, MAX_TREELET_BYTES))
    if not MIN_TREELET_BYTES <= treelet_bytes <= MAX_TREELET_BYTES or treelet_bytes.bit_count() != 1:
        raise ValueError(f"treelet_bytes is {treelet_bytes}; it must be a power of two from 1 KiB to 64 KiB")
    if treelet_bytes < least:
        raise ValueError(f"attributes of {value_bytes} bytes a voxel need treelet_bytes of {least} or more")
    return treelet_bytes
