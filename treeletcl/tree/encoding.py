"""Sizing and writing packed runs. docs/format.md gives their bytes, and docs/packing.md the reasons.

Values are cut into columns of one 32-bit word an entry, and each column takes the smaller of two forms. If
the raw values are smaller than all columns together, they are stored instead. For `n` entries, in words:

    form      holds                                                     size
    table     its k distinct words, and an index for each entry         k + n * bit_length(k - 1) / 32
    blocks    for every 32 entries the minimum of each lane, and        2 + w for each block, where w sums
              each entry's offsets from those                           bit_length(max - min) over the lanes

Leaves add the halves of their masks, as a table, and a pointer to their children for every 32 leaves, with
each leaf's offset from it.

`cutting` calls `measure` to learn how many entries fit in a treelet, and may then keep fewer. A table lists
its words in the order of first use, so the indices that `measure` found hold for any shorter run, and
`write_packed` hashes nothing again.
"""

from typing import NamedTuple

import numpy as np

from treeletcl.arrays.compiled import as_index, as_int, bit_length, compiled, copy_items, helper
from treeletcl.arrays.types import Array, Bytes, Int32s, Int64s, UInt32s
from treeletcl.tree.layout import BLOCK, POSITION_BITS, QUAD_BYTES, RAW, WIDTH_SHIFT

_MAX_TABLE = 256
"""A column with more distinct words than this is stored in blocks, and costs no further hashing."""
_COLUMN_BUCKETS = 4 * _MAX_TABLE
_INDEX_BITS = 15
_MAX_INDEX = (1 << _INDEX_BITS) - 1
_LAST_EPOCH = 0xFFFF
_Lane = tuple[int, int]


class Entries(NamedTuple):
    """The entries in memory of all levels, top level first. Rows and ranks count on from level to level."""

    values: Bytes
    """Flat, with `value_bytes` for each entry."""
    value_bytes: int
    columns: Array
    """The schema's `COLUMN`s."""
    words: UInt32s
    """By column and entry. Signed lanes have their top bit flipped, so that -1 and 0 are neighbours. Each row
    has a block to spare, since a loop over exactly 32 words compiles to a few vector instructions."""
    halves: UInt32s
    """The low and the high half of each node's mask."""
    first_child: Int64s
    """Node i has the children from rank `first_child[i]` up to `first_child[i + 1]`. A solid one has none."""


class EncodingBuffers(NamedTuple):
    """What `measure` finds, and the working memory of it and `write_packed`."""

    sizes: Int32s
    """For each entry, an upper bound on the bytes of its run if that ends with this entry."""
    indices: UInt32s
    """The index of each of `Entries.words` in its run's table, up to the first that exceeds _MAX_TABLE."""
    half_indices: UInt32s
    """The same for `Entries.halves`."""
    buckets: Int64s
    """A hash table for each column, one for the halves, and last the current epoch. See `_find_indices`."""
    block_words: Int64s
    """For each column, its size so far in blocks."""
    table_lengths: Int64s
    """For each column, its distinct words so far."""
    items: UInt32s
    """Numbers that are about to be bit-packed."""

    @classmethod
    def of(cls, entries: Entries, treelet_bytes: int, max_entries: int) -> "EncodingBuffers":
        """Allocate for runs of up to `max_entries`."""
        column_count, row_count = entries.words.shape
        half_buckets = treelet_bytes  # Four for each half that a treelet could hold.
        return cls(
            np.empty(row_count, np.int32),
            np.empty((column_count, row_count), np.uint32),
            np.empty(len(entries.halves), np.uint32),
            np.zeros(column_count * _COLUMN_BUCKETS + half_buckets + 1, np.int64),
            np.empty(column_count, np.int64),
            np.empty(column_count, np.int64),
            np.empty(min(max_entries, row_count) + BLOCK, np.uint32),
        )


@compiled
def split_columns(values: Bytes, value_bytes: int, columns: Array, words: UInt32s) -> None:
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
def measure(entries: Entries, buffers: EncodingBuffers, level: int, start: int, count: int, room: int) -> int:
    """Return how many of the `count` entries from row `start` fit in `room` bytes. Fill in their sizes."""
    column_count, sizes, buckets = len(entries.columns), buffers.sizes, buffers.buckets
    block_words, table_lengths = buffers.block_words, buffers.table_lengths
    epoch = _next_epoch(buckets)
    half_count = offset_width = as_int(0)
    for column in range(column_count):
        block_words[column] = table_lengths[column] = 0
    for done in range(0, count, BLOCK):
        row, length = start + done, min(BLOCK, count - done)

        # Size the values up to the block's end: a list for each column, and the smaller of its two forms.
        value_words, entry_bits, rows = column_count, 0, slice(row, row + length)
        for column in range(column_count):
            words = entries.words[column]
            width = _block_range(words, row, length, entries.columns[column].lane_bits)[2]
            block_words[column] += 2 + _word_count(length, width)
            size, known, limit = block_words[column], table_lengths[column], as_int(_MAX_TABLE)
            if known <= limit:
                own = buckets[column * _COLUMN_BUCKETS :][:_COLUMN_BUCKETS]
                known = _find_indices(words[rows], buffers.indices[column][rows], own, epoch, known, limit)
                table_lengths[column], index_width = known, bit_length(known - 1)
                table_size = known + _word_count(done + length, index_width)
                if known <= limit and table_size <= size:
                    size, width = table_size, index_width
            value_words, entry_bits = value_words + size, entry_bits + width

        # Ending earlier in the block saves the later entries' bits, less a word a column for rounding.
        for item in range(length):
            saved_words = max(((length - 1 - item) * entry_bits >> 5) - column_count, 0)
            raw_words = (done + item + 1) * entries.value_bytes + 3 >> 2
            sizes[as_index(row + item)] = QUAD_BYTES + 4 * min(value_words - saved_words, raw_words)

        # Leaves add their masks, and unless all are solid their offsets and a pointer a block.
        if level:
            own, rows = buckets[column_count * _COLUMN_BUCKETS : -1], slice(2 * row, 2 * (row + length))
            indices = buffers.half_indices[rows]
            _find_indices(entries.halves[rows], indices, own, epoch, half_count, len(own))
            for item in range(length):
                larger_index = max(indices[as_index(2 * item)], indices[as_index(2 * item + 1)])
                half_count, leaf_count = max(half_count, as_int(larger_index) + 1), done + item + 1
                offset_width = max(
                    offset_width, bit_length(_child_offset(entries.first_child, row + item, row))
                )
                size = half_count + _word_count(2 * leaf_count, bit_length(half_count - 1))
                if offset_width:
                    size += _word_count(leaf_count, offset_width) + done // BLOCK + 1
                sizes[as_index(row + item)] += 4 * size

        if sizes[row + length - 1] > room:
            while sizes[start + done] <= room:
                done += 1
            return done
    return count


@helper
def write_packed(
    entries: Entries,
    buffers: EncodingBuffers,
    level: int,
    start: int,
    count: int,
    treelet: Bytes,
    out: UInt32s,
    quad: int,
    link: int,
    begin: int,
) -> int:
    """Write a measured run: its `PACKED` quad, and its words from position `begin` on. Return their end.

    `out` views `treelet` as words. The run's links are there already, from quad `link` on.
    """
    byte_count, masks, children = count * entries.value_bytes, as_int(0), as_int(0)
    raw_end = begin + (byte_count + 3 >> 2)
    values, position = begin, _put_columns(entries, buffers, start, count, out, begin, raw_end)
    if position == raw_end:
        values = begin | RAW
        if byte_count:
            out[raw_end - 1] = 0  # The columns may have left bits where the padding now is.
        copy_items(entries.values, start * entries.value_bytes, treelet, 4 * begin, byte_count)
    if level:
        halves = slice(2 * start, 2 * (start + count))
        indices = buffers.half_indices[halves]
        known = _table_length(indices, len(out))
        masks, position = _put_table(entries.halves[halves], indices, known, as_int(0), out, position)
        if entries.first_child[start + count] > entries.first_child[start]:
            children, position = _put_children(
                entries.first_child, start, count, link, buffers.items, out, position
            )
    at = 4 * quad
    out[at], out[at + 1], out[at + 2], out[at + 3] = masks, children, position - begin, values
    return position


@helper
def advanced(treelet_words: UInt32s, pointer: int, count: int) -> int:
    """Return the pointer to the child `count` ranks further on.

    A pointer is ``link << 16 | first``, as in a `NODE`: the quad of a link, and a rank behind that link.
    """
    link, rank = pointer >> 16, (pointer & 0xFFFF) + count
    while rank >= treelet_words[4 * link + 1]:  # The link's entry count.
        link, rank = link + 1, rank - treelet_words[4 * link + 1]
    return link << 16 | rank


@helper
def lanes(widths: int, lane_bits: int) -> tuple[_Lane, _Lane, _Lane, _Lane]:
    """Return a mask and a shift for each lane of a block with these stored `widths`.

    An entry's offsets are packed side by side as the OR of ``(word & mask) >> shift`` over its lanes.
    """
    field, field_bits = (1 << (lane_bits >> 1)) - 1, lane_bits >> 1
    a, b = widths & field, widths >> field_bits & field
    c, d = widths >> 2 * field_bits & field, widths >> 3 * field_bits & field
    # Only lanes of 8 bits have a third and a fourth. Otherwise c and d are 0.
    return (
        ((1 << a) - 1, as_int(0)),
        ((1 << b) - 1 << lane_bits, lane_bits - a),
        ((1 << c) - 1 << 16, (16 - a - b) & 31),
        ((1 << d) - 1 << 24, (24 - a - b - c) & 31),
    )


@helper
def _word_count(count: int, width: int) -> int:
    """Return the words that `count` items of `width` bits take."""
    return count * width + 31 >> 5


@helper
def _next_epoch(buckets: Int64s) -> int:
    """Empty all hash tables, by starting a new epoch. They are cleared only when the epochs run out."""
    if buckets[-1] == _LAST_EPOCH:
        for bucket in range(len(buckets)):
            buckets[bucket] = 0
    buckets[-1] += 1
    return as_int(buckets[-1])


@helper
def _find_indices(
    words: UInt32s, indices: UInt32s, buckets: Int64s, epoch: int, known: int, limit: int
) -> int:
    """Give each word its index in a table that has `known` words so far, and return the table's new length.

    It stops once that exceeds `limit`. The hash table has linear probing. With ``key = epoch << 32 | word``,
    a bucket holds ``key << 15 | _MAX_INDEX - index``, and is free if its epoch is an earlier one.
    """
    last, previous, index = len(buckets) - 1, -1, 0
    for item in range(len(words)):
        word = as_int(words[item])
        if word == previous:
            indices[item] = index
            continue
        previous, key, bucket = word, epoch << 32 | word, word * 0x61C8864680B583EB >> 44 & last
        # Two keys' XOR is from 1 to 2**32 - 1 just if they have the same epoch and different words.
        while as_index((buckets[as_index(bucket)] >> _INDEX_BITS ^ key) - 1) < as_index(0xFFFFFFFF):
            bucket = bucket + 1 & last
        # Insert with `max`, since a branch on whether the word is new would often be mispredicted. A free
        # bucket loses by its epoch, and one that has the word wins by its smaller index.
        content = max(buckets[as_index(bucket)], key << _INDEX_BITS | _MAX_INDEX - known)
        buckets[as_index(bucket)] = content
        indices[item] = index = ~content & _MAX_INDEX
        known = max(known, index + 1)
        if known > limit:
            break
    return known


@helper
def _table_length(indices: UInt32s, limit: int) -> int:
    """Return the largest index plus 1, or some number above `limit` if that is."""
    largest = np.uint32(0)
    for start in range(0, len(indices), 8 * BLOCK):
        for index in indices[start : start + 8 * BLOCK]:
            largest = max(largest, index)
        if largest >= limit:
            break
    return as_int(largest) + 1


@helper
def _block_range(words: UInt32s, start: int, count: int, lane_bits: int) -> tuple[int, int, int]:
    """Return a block's `base` and `widths` as stored, and the widths' sum, which is the bits of an entry."""
    base = widths = total = 0
    for shift in range(0, 32, lane_bits):
        lane = np.uint32((1 << lane_bits) - 1 << shift)
        low, high = lane, np.uint32(0)
        for row in range(BLOCK):
            number, is_past = np.uint32(words[as_index(start + row)] & lane), np.int32(row) >= np.int32(count)
            low = min(low, lane if is_past else number)
            high = max(high, np.uint32(0 if is_past else number))
        width = bit_length(as_int(high) - as_int(low) >> shift)
        base, widths, total = base | as_int(low), widths | width << (shift >> 1), total + width
    return base, widths, total


@helper
def _child_offset(first_child: Int64s, leaf: int, block_start: int) -> int:
    """Return 0 for a solid leaf, and otherwise 1 plus the children of the leaves before it in its block."""
    own = as_int(first_child[as_index(leaf)])
    has_children = as_int(first_child[as_index(leaf + 1)]) > own
    return (own - as_int(first_child[as_index(block_start)]) + 1) * has_children


@helper
def _list_word(items: int, table: int, width: int) -> int:
    return items | table << POSITION_BITS | width << WIDTH_SHIFT


@helper
def _put_bits(items: UInt32s, count: int, width: int, out: UInt32s, position: int) -> int:
    """Write items of `width` bits from a position on, lowest bit first, and return the next position."""
    pending = bit_count = 0
    for item in range(count if width else 0):
        pending |= as_int(items[as_index(item)]) << bit_count
        out[as_index(position)] = pending
        bit_count += width
        # Move on, without a branch, if the word is full.
        position, pending, bit_count = (
            position + (bit_count >> 5),
            pending >> (bit_count & 32),
            bit_count & 31,
        )
    if bit_count:
        out[position] = pending
    return position + (bit_count > 0)


@helper
def _put_table(
    words: UInt32s, indices: UInt32s, table_length: int, signs: int, out: UInt32s, position: int
) -> tuple[int, int]:
    """Write the words' indices and then their table. Return the list and the next position."""
    width = bit_length(table_length - 1)
    table = _put_bits(indices, len(indices), width, out, position)
    for item in range(len(words)):
        out[as_index(table + as_int(indices[item]))] = words[item] ^ signs
    return _list_word(position, table, width), table + table_length


@helper
def _put_columns(
    entries: Entries, buffers: EncodingBuffers, start: int, count: int, out: UInt32s, lists: int, end: int
) -> int:
    """Write a list for each column from position `lists` on, then the columns, and return the next position.

    If they would reach `end`, where the raw values would stop, give up and return that.
    """
    position, offsets, max_table = lists + len(entries.columns), buffers.items, as_int(_MAX_TABLE)
    for index in range(len(entries.columns)):
        words, lane_bits = entries.words[index], entries.columns[index].lane_bits
        signs, block_count = entries.columns[index].signs, (count + BLOCK - 1) // BLOCK
        indices = buffers.indices[index][start : start + count]
        known = _table_length(indices, max_table)
        table_size = known + _word_count(count, bit_length(known - 1)) if known <= max_table else end
        # Write blocks, first all headers and then all offsets, until they prove no smaller than a table.
        limit, cursor = min(position + table_size, end), position + 2 * block_count
        for block in range(block_count):
            row, length = start + block * BLOCK, min(BLOCK, count - block * BLOCK)
            base, widths, width = _block_range(words, row, length, lane_bits)
            if cursor + _word_count(length, width) >= limit:
                cursor = limit
                break
            out[position + 2 * block], out[position + 2 * block + 1] = base ^ signs, cursor | widths << 16
            a, b, c, d = lanes(widths, lane_bits)
            for item in range(BLOCK):
                word = as_int(words[as_index(row + item)]) - base
                offsets[item] = (
                    word & a[0] | (word & b[0]) >> b[1] | (word & c[0]) >> c[1] | (word & d[0]) >> d[1]
                )
            cursor = _put_bits(offsets, length, width, out, cursor)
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
def _put_children(
    first_child: Int64s, start: int, count: int, link: int, offsets: UInt32s, out: UInt32s, position: int
) -> tuple[int, int]:
    """Write each leaf's offset and then each block's pointer. Return the list and the next position."""
    all_bits = 0
    for item in range(count):
        offsets[as_index(item)] = offset = _child_offset(first_child, start + item, start + (item & -BLOCK))
        all_bits |= offset
    table = end = _put_bits(offsets, count, bit_length(all_bits), out, position)
    pointer, rank = link << 16, first_child[start]
    for row in range(start, start + count, BLOCK):
        out[end] = 0  # Stays so if all leaves from here on are solid.
        if first_child[row] < first_child[start + count]:
            pointer, rank = advanced(out, pointer, first_child[row] - rank), first_child[row]
            out[end] = pointer
        end += 1
    return _list_word(position, table, bit_length(all_bits)), end
