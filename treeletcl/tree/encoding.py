"""The words of a packed run: how many they will be, and writing them. docs/format.md has a figure.

Each column of values takes the smaller of two forms, unless the raw values are smaller than all together:

- a table of its distinct words, and an index for each entry;
- blocks of 32 entries, each with the least of each lane, and every entry's offsets from those.

Leaves add a table of the 32-bit halves of their masks, and where their children are.
"""

from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, bit_length, compiled, copy_items, helper
from treeletcl.arrays.types import Array
from treeletcl.tree.layout import BLOCK, POSITION_BITS, QUAD_BYTES, RAW, WIDTH_SHIFT

_MOST_COLORS = 256
"""The longest table of values. A column with more is given up early, and costs no further hashing."""
_COLUMN_SLOTS = 4 * _MOST_COLORS
_INDEX_BITS = 15
_INDEX = (1 << _INDEX_BITS) - 1
_Lane = tuple[int, int]


class Entries(NamedTuple):
    """Every level's entries in memory, top level first. Ranks count on from one level to the next too.

    `words` has a row a column, with signs flipped so that small numbers of both signs lie close together.
    A row has a block to spare, since loops over a whole block compile to a few vector instructions.
    `halves` views the nodes' masks. A node is solid if the `first` child of the next is also its own.
    """

    values: Array
    value_bytes: int
    columns: Array
    words: Array
    halves: Array
    first: Array


class EncodingBuffers(NamedTuple):
    """What `measure` works with, and what it leaves for `write_packed`."""

    slots: Array
    """Hash tables: one for each column, and then the masks'. A slot has a 16-bit stamp, the word, and its
    index inverted. Each run takes a new stamp, which frees all slots. The last item is the latest stamp."""
    totals: Array
    indices: Array
    """Each of `Entries.words` by its rank in its run's table. Tables are in the order of first use, so a
    shortened run keeps its indices. They end at the first that is too large."""
    half_indices: Array
    items: Array

    @classmethod
    def of(cls, entries: Entries, treelet_bytes: int, most_entries: int) -> "EncodingBuffers":
        """Allocate for runs of up to `most_entries`."""
        mask_slot_count, column_count = treelet_bytes, len(entries.columns)
        return cls(
            np.zeros(column_count * _COLUMN_SLOTS + mask_slot_count + 1, np.int64),
            np.empty((column_count, 2), np.int64),
            np.empty(entries.words.shape, np.uint32),
            np.empty(len(entries.halves), np.uint32),
            np.empty(most_entries + BLOCK, np.uint32),
        )


@compiled
def split_columns(values: Array, value_bytes: int, columns: Array, words: Array) -> None:
    """Fill in `Entries.words`."""
    for index in range(len(columns)):
        column, out = columns[index], words[index]
        offset, size, is_color, signs = column.offset, column.size, column.is_color, column.signs
        for row in range(len(out) - BLOCK):
            at = row * value_bytes + offset
            a = as_int(values[as_index(at)])
            b = as_int(values[as_index(at + 1)]) if size > 1 else 0
            c = as_int(values[as_index(at + 2)]) if size > 2 else 0
            d = as_int(values[as_index(at + 3)]) if size > 3 else 0
            if is_color:
                a, c = a - b & 255, c - b & 255
            out[as_index(row)] = (a | b << 8 | c << 16 | d << 24) ^ signs


@helper
def _words(count: int, width: int) -> int:
    return count * width + 31 >> 5


@helper
def _number(words: Array, indices: Array, slots: Array, stamp: int, known: int, most: int) -> int:
    """Give each word its index, numbering new words from `known` on, and return their total.

    `slots` is the hash table. Numbering stops once the total is above `most`.
    """
    last, previous, index = len(slots) - 1, -1, 0
    for item in range(len(words)):
        word = as_int(words[item])
        if word == previous:
            indices[item] = index
            continue
        previous, key, slot = word, stamp << 32 | word, word * 0x61C8864680B583EB >> 44 & last
        while as_index((slots[as_index(slot)] >> _INDEX_BITS ^ key) - 1) < as_index(0xFFFFFFFF):
            slot = slot + 1 & last
        # Whether a word is new is too hard to predict. A newer stamp wins here, and else the earlier index.
        slots[as_index(slot)] = kept = max(slots[as_index(slot)], key << _INDEX_BITS | _INDEX - known)
        indices[item] = index = ~kept & _INDEX
        known = max(known, index + 1)
        if known > most:
            break
    return known


@helper
def _table_length(indices: Array, most: int) -> int:
    """Return the length of the table that indices need, or else some number above `most`."""
    largest = np.uint32(0)
    for start in range(0, len(indices), 8 * BLOCK):
        for index in indices[start : start + 8 * BLOCK]:
            largest = max(largest, index)
        if largest >= most:
            break
    return as_int(largest) + 1


@helper
def _block(words: Array, start: int, count: int, lane_bits: int) -> tuple[int, int, int]:
    """Return the least of each lane as a word, the lanes' widths as stored, and their sum."""
    base = widths = total = 0
    for shift in range(0, 32, lane_bits):
        lane = np.uint32((1 << lane_bits) - 1 << shift)
        least, most = lane, np.uint32(0)
        for row in range(BLOCK):
            number, is_past = np.uint32(words[as_index(start + row)] & lane), np.int32(row) >= np.int32(count)
            least = min(least, lane if is_past else number)
            most = max(most, np.uint32(0 if is_past else number))
        width = bit_length(as_int(most) - as_int(least) >> shift)
        base, widths, total = base | as_int(least), widths | width << (shift >> 1), total + width
    return base, widths, total


@helper
def lanes(widths: int, lane_bits: int) -> tuple[_Lane, _Lane, _Lane, _Lane]:
    """Return each lane's bits in a word of offsets, and how far down they move when packed side by side."""
    field, half = (1 << (lane_bits >> 1)) - 1, lane_bits >> 1
    a, b = widths & field, widths >> half & field
    c, d = widths >> 2 * half & field, widths >> 3 * half & field
    # Only lanes of 8 bits have a third and a fourth.
    return (
        ((1 << a) - 1, as_int(0)),
        ((1 << b) - 1 << lane_bits, lane_bits - a),
        ((1 << c) - 1 << 16, (16 - a - b) & 31),
        ((1 << d) - 1 << 24, (24 - a - b - c) & 31),
    )


@helper
def _offset(first: Array, leaf: int, block: int) -> int:
    """Return 0 for a solid leaf, and else where its children start among its block's, from 1."""
    own = as_int(first[as_index(leaf)])
    return (own - as_int(first[as_index(block)]) + 1) * (as_int(first[as_index(leaf + 1)]) > own)


@helper
def measure(
    entries: Entries, scratch: EncodingBuffers, sizes: Array, level: int, start: int, count: int, room: int
) -> int:
    """Return how many of `count` entries from row `start` fit in `room` bytes.

    For each of those rows, `sizes` gets an upper bound on the bytes of the run that ends with it.
    """
    column_count, totals, first = len(entries.columns), scratch.totals, entries.first
    if scratch.slots[-1] == 0xFFFF:
        for slot in range(len(scratch.slots)):
            scratch.slots[slot] = 0
    scratch.slots[-1] = stamp = scratch.slots[-1] + 1
    half_count = offset_width = as_int(0)
    for column in range(column_count):
        totals[column, 0] = totals[column, 1] = 0
    for done in range(0, count, BLOCK):
        row, length = start + done, min(BLOCK, count - done)
        # The words of all columns up to the block's end, and the bits that each of its entries adds.
        total, entry_bits, rows = column_count, 0, slice(row, row + length)
        for column in range(column_count):
            words = entries.words[column]
            width = _block(words, row, length, entries.columns[column].lane_bits)[2]
            totals[column, 0] += 2 + _words(length, width)
            size, known, most = totals[column, 0], totals[column, 1], as_int(_MOST_COLORS)
            if known <= most:
                slots = scratch.slots[column * _COLUMN_SLOTS :][:_COLUMN_SLOTS]
                known = _number(words[rows], scratch.indices[column][rows], slots, stamp, known, most)
                totals[column, 1], index_width = known, bit_length(known - 1)
                if known <= most and known + _words(done + length, index_width) <= size:
                    size, width = known + _words(done + length, index_width), index_width
            total, entry_bits = total + size, entry_bits + width
        for item in range(length):
            # Each column rounds up to whole words.
            spared = max(((length - 1 - item) * entry_bits >> 5) - column_count, 0)
            raw = (done + item + 1) * entries.value_bytes + 3 >> 2
            sizes[as_index(row + item)] = QUAD_BYTES + 4 * min(total - spared, raw)
        if level:
            slots, rows = scratch.slots[column_count * _COLUMN_SLOTS : -1], slice(2 * row, 2 * (row + length))
            indices = scratch.half_indices[rows]
            _number(entries.halves[rows], indices, slots, stamp, half_count, len(slots))
            for item in range(length):
                halves = max(indices[as_index(2 * item)], indices[as_index(2 * item + 1)])
                half_count, leaves = max(half_count, as_int(halves) + 1), done + item + 1
                offset_width = max(offset_width, bit_length(_offset(first, row + item, row)))
                size = half_count + _words(2 * leaves, bit_length(half_count - 1))
                if offset_width:
                    size += _words(leaves, offset_width) + done // BLOCK + 1
                sizes[as_index(row + item)] += 4 * size
        if sizes[row + length - 1] > room:
            while sizes[start + done] <= room:
                done += 1
            return done
    return count


@helper
def _put(items: Array, count: int, width: int, out: Array, position: int) -> int:
    """Write items of `width` bits from a word on, lowest bit first, and return the position after them."""
    pending = filled = 0
    for item in range(count if width else 0):
        pending |= as_int(items[as_index(item)]) << filled
        out[as_index(position)] = pending
        filled += width
        position, pending, filled = position + (filled >> 5), pending >> (filled & 32), filled & 31
    if filled:
        out[position] = pending
    return position + (filled > 0)


@helper
def _put_table(
    words: Array, indices: Array, known: int, signs: int, out: Array, position: int
) -> tuple[int, int]:
    """Write words' indices, and then their table. Return the list and the next position."""
    width = bit_length(known - 1)
    table = _put(indices, len(indices), width, out, position)
    for item in range(len(words)):
        out[as_index(table + as_int(indices[item]))] = words[item] ^ signs
    return position | table << POSITION_BITS | width << WIDTH_SHIFT, table + known


@helper
def _put_columns(
    entries: Entries, scratch: EncodingBuffers, start: int, count: int, out: Array, lists: int, end: int
) -> int:
    """Write a list for each column and then their words, and return the next position.

    Gives up, and returns `end`, where they would reach that far.
    """
    position, offsets, most = lists + len(entries.columns), scratch.items, as_int(_MOST_COLORS)
    for index in range(len(entries.columns)):
        words, lane_bits = entries.words[index], entries.columns[index].lane_bits
        signs, block_count = entries.columns[index].signs, (count + BLOCK - 1) // BLOCK
        indices = scratch.indices[index][start : start + count]
        known = _table_length(indices, most)
        table_size = known + _words(count, bit_length(known - 1)) if known <= most else end
        # Blocks are written until they prove larger than the table.
        limit, cursor = min(position + table_size, end), position + 2 * block_count
        for block in range(block_count):
            row, length = start + block * BLOCK, min(BLOCK, count - block * BLOCK)
            base, widths, width = _block(words, row, length, lane_bits)
            if cursor + _words(length, width) >= limit:
                cursor = limit
                break
            out[position + 2 * block], out[position + 2 * block + 1] = base ^ signs, cursor | widths << 16
            a, b, c, d = lanes(widths, lane_bits)
            for item in range(BLOCK):
                word = as_int(words[as_index(row + item)]) - base
                offsets[item] = (
                    word & a[0] | (word & b[0]) >> b[1] | (word & c[0]) >> c[1] | (word & d[0]) >> d[1]
                )
            cursor = _put(offsets, length, width, out, cursor)
        if cursor >= end:
            return end
        if cursor < limit:
            out[lists + index], position = position, cursor
        else:
            out[lists + index], position = _put_table(
                words[start : start + count], indices, known, signs, out, position
            )
    return position


@helper
def pointer(out: Array, link: int, rank: int) -> int:
    """Return a node's `first` and `link` as a word, for the child at `rank` of the link in that quad on."""
    while rank >= out[4 * link + 1]:
        link, rank = link + 1, rank - out[4 * link + 1]
    return link << 16 | rank


@helper
def write_packed(
    entries: Entries,
    scratch: EncodingBuffers,
    level: int,
    start: int,
    count: int,
    treelet: Array,
    out: Array,
    quad: int,
    link: int,
    begin: int,
) -> int:
    """Write a packed run's quad, and its words from position `begin` on. Return the position after them.

    `out` views `treelet` as words. The run's links are there already, from quad `link` on.
    """
    byte_count, first, items = count * entries.value_bytes, entries.first, scratch.items
    raw_end = begin + (byte_count + 3 >> 2)
    position = _put_columns(entries, scratch, start, count, out, begin, raw_end)
    out[4 * quad + 3] = begin
    if position == raw_end:
        out[4 * quad + 3] = begin | RAW
        if byte_count:
            out[raw_end - 1] = 0
        copy_items(entries.values, start * entries.value_bytes, treelet, 4 * begin, byte_count)
    if level:
        halves = slice(2 * start, 2 * (start + count))
        indices = scratch.half_indices[halves]
        known = _table_length(indices, len(out))
        out[4 * quad], position = _put_table(entries.halves[halves], indices, known, as_int(0), out, position)
    if level and first[start + count] > first[start]:
        largest = 0
        for item in range(count):
            items[as_index(item)] = offset = _offset(first, start + item, start + (item & -BLOCK))
            largest |= offset
        table = _put(items, count, bit_length(largest), out, position)
        out[4 * quad + 1] = position | table << POSITION_BITS | bit_length(largest) << WIDTH_SHIFT
        position, word, rank = table, link << 16, first[start]
        for row in range(start, start + count, BLOCK):
            if first[row] < first[start + count]:
                word, rank = pointer(out, word >> 16, (word & 0xFFFF) + first[row] - rank), first[row]
            out[position] = word if first[row] < first[start + count] else 0
            position += 1
    out[4 * quad + 2] = position - begin
    return position
