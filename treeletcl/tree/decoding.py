"""Treelet bytes to entries: the host's one decoder, for plain and packed runs. See docs/format.md.

It checks every count, link and pointer that a kernel would follow. Positions in a packed run wrap around
within the treelet, as they do on the device, so no content can lead outside it.
"""

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_items, count_bits, helper
from treeletcl.arrays.types import Array, Bools, Bytes, Int64s, UInt32s
from treeletcl.tree.encoding import lanes
from treeletcl.tree.layout import (
    BLOCK,
    FILL_SHIFT,
    FILL_STEPS,
    MISSING,
    PACKED_LEVELS,
    POSITION_BITS,
    QUAD_BYTES,
    RAW,
    VOTES,
    WIDTH_SHIFT,
)
from treeletcl.tree.runs import FlatRun

FAULTS = (
    "",
    "it holds other entries than its parent names",
    "its entries overrun it",
    "its header has stray content",
    "its links don't match its nodes",
    "one of its links leads nowhere",
    "its nodes don't point at their children",
    "its values are wider than their type",
)
_OK, _WRONG_RUN, _OVERRUN, _STRAY, _WRONG_COUNT, _BAD_LINK, _BAD_POINTER, _TOO_WIDE = range(len(FAULTS))
_POSITION_MASK = (1 << POSITION_BITS) - 1


@compiled
def decode(
    treelets: Bytes,
    treelet_words: UInt32s,
    links: Array,
    level: int,
    value_bytes: int,
    columns: Array,
    out: FlatRun,
    child_links: Array,
    items: UInt32s,
) -> tuple[int, int, int, int]:
    """Decode the run behind each `RUN_LINK`, from its row of `treelets`, which `treelet_words` views.

    The entries go into `out`, without values if that has no room for any. The runs' own links go into
    `child_links`, each with the index of its parent link as its `row`. `items` is working memory.

    Return an index in FAULTS, the index of the faulty link, the number of child links, and the bytes used.
    """
    values, masks, solid = out
    row = child_link_count = used = 0
    for index in range(len(links)):
        source, words = links[index], treelet_words[index]
        count, quad, treelet_bytes = source.entry_count, source.quad, treelets.shape[1]

        # The header.
        run_quads, link_count = as_int(words[2]) & 0xFFFF, as_int(words[2]) >> 16
        links_start, links_end = 1 + run_quads, 1 + run_quads + link_count
        value_offset = links_end * QUAD_BYTES
        if quad == 1 and words[1] != level | count << 16:
            return _WRONG_RUN, index, 0, 0
        if words[0] != value_offset or value_offset > treelet_bytes or quad > links_start:
            return _OVERRUN, index, 0, 0

        # The values. `packed` is the `values` of a packed run's quad, and 0 for a plain run.
        packed = as_int(words[4 * quad + 3]) if level < PACKED_LEVELS and quad < links_start else 0
        next_quad = quad + (1 if packed else count if level else 0)
        if packed:
            start, byte_count = 4 * (packed & _POSITION_MASK), 4 * as_int(words[4 * quad + 2])
        else:
            start, byte_count = value_offset + (quad - 1) * value_bytes, count * value_bytes
        is_raw = packed == 0 or packed & RAW != 0
        is_short = is_raw and byte_count < count * value_bytes
        if next_quad > links_start or start + byte_count > treelet_bytes or is_short:
            return _OVERRUN, index, 0, 0
        if len(values) and is_raw:
            copy_items(treelets[index], start, values, row * value_bytes, count * value_bytes)
        elif len(values) and not _read_columns(
            words, packed, count, columns, values[row * value_bytes :], value_bytes, items
        ):
            return _TOO_WIDE, index, 0, 0

        # The nodes, and then links until they hold all the nodes' children.
        unlinked = (
            _read_nodes(words, quad, packed != 0, count, masks[row:], solid[row:], items) if level else 0
        )
        first_link = link = links_start + source.links_before
        is_inline = False
        while unlinked > 0 and link < links_end:
            target, child_count = as_int(words[4 * link]), as_int(words[4 * link + 1])
            distance, checksum = as_int(words[4 * link + 2]), as_int(words[4 * link + 3])
            unlinked, link, child = unlinked - child_count, link + 1, child_links[child_link_count]
            is_inline = target == next_quad and unlinked == 0 and distance == 0 and checksum == 0
            is_remote = target & (MISSING | VOTES) == MISSING and 0 < distance <= source.page
            if not (is_inline or is_remote) or not 0 < child_count <= 0xFFFF:
                return _BAD_LINK, index, 0, 0
            child.page, child.checksum = source.page - distance, source.checksum if is_inline else checksum
            child.entry_count, child.fill = child_count, target >> FILL_SHIFT & FILL_STEPS
            child.quad, child.links_before = (next_quad, link - links_start) if is_inline else (1, 0)
            child.row, child_link_count = index, child_link_count + 1
        if unlinked:
            return _WRONG_COUNT, index, 0, 0
        # The treelet's last run must account for all the quads that the header counts.
        if words[3] or (not is_inline and (link != links_end or next_quad != links_start)):
            return _STRAY, index, 0, 0
        if level and not _pointers_are_right(
            words, quad, packed != 0, count, masks[row:], solid[row:], first_link, link, items
        ):
            return _BAD_POINTER, index, 0, 0
        header_quads = quad == 1
        used += (header_quads + next_quad - quad + link - first_link) * QUAD_BYTES + byte_count
        row += count
    return _OK, 0, child_link_count, used


@helper
def _read_bits(words: UInt32s, position: int, count: int, width: int, items: UInt32s) -> None:
    """Read `count` items of `width` bits, 32 at most."""
    last, mask = len(words) - 1, (1 << width) - 1
    for item in range(count):
        bit = item * width
        at = position + (bit >> 5)
        pair = as_int(words[as_index(at & last)]) | as_int(words[as_index(at + 1 & last)]) << 32
        items[as_index(item)] = pair >> (bit & 31) & mask


@helper
def _read_through_table(words: UInt32s, list_word: int, count: int, items: UInt32s) -> None:
    """Read a list's indices, and replace each with its word of the list's table."""
    _read_bits(words, list_word & _POSITION_MASK, count, list_word >> WIDTH_SHIFT, items)
    table, last = list_word >> POSITION_BITS, len(words) - 1
    for item in range(count):
        items[as_index(item)] = words[as_index(table + as_int(items[as_index(item)]) & last)]


@helper
def _read_nodes(
    words: UInt32s, quad: int, is_packed: bool, count: int, masks: Int64s, solid: Bools, items: UInt32s
) -> int:
    """Read a run's nodes, and return how many children they have. Packed leaves' offsets stay in `items`."""
    if is_packed:
        _read_through_table(words, as_int(words[4 * quad]), 2 * count, items)
        for leaf in range(count):
            low, high = as_int(items[as_index(2 * leaf)]), as_int(items[as_index(2 * leaf + 1)])
            masks[as_index(leaf)] = low | high << 32
        children = as_int(words[4 * quad + 1])
        _read_bits(words, children & _POSITION_MASK, count, children >> WIDTH_SHIFT, items)
    child_count = 0
    for node in range(count):
        if is_packed:
            solid[node] = items[node] == 0
        else:
            at = 4 * (quad + node)
            masks[node], solid[node] = as_int(words[at]) | as_int(words[at + 1]) << 32, words[at + 2] == 0
        child_count += 0 if solid[node] else count_bits(masks[node])
    return child_count


@helper
def _read_columns(
    words: UInt32s, lists: int, count: int, columns: Array, out: Bytes, value_bytes: int, items: UInt32s
) -> bool:
    """Read a packed run's values. Return False if a block's offsets are wider than their lanes."""
    last, offsets = len(words) - 1, items[count + BLOCK :]
    for index in range(len(columns)):
        column, list_word = columns[index], as_int(words[lists + index & last])
        lane_bits, offset, size, is_color = column.lane_bits, column.offset, column.size, column.is_color
        top_bits = 0xFFFFFFFF // ((1 << lane_bits) - 1) << lane_bits - 1  # 0x80808080 for lanes of 8 bits.
        has_table = list_word >> POSITION_BITS & _POSITION_MASK != 0
        if has_table:
            _read_through_table(words, list_word, count, items)
        for row in range(0, 0 if has_table else count, BLOCK):
            at, length = list_word + 2 * (row // BLOCK), min(BLOCK, count - row)
            base, start_and_widths = as_int(words[at & last]), as_int(words[at + 1 & last])
            widths, entry_bits, field = start_and_widths >> 16, 0, (1 << (lane_bits >> 1)) - 1
            for lane_start in range(0, 32, lane_bits):
                width = widths >> (lane_start >> 1) & field
                if width > (lane_bits if lane_start < 8 * size else 0):
                    return False
                entry_bits += width
            a, b, c, d = lanes(widths, lane_bits)
            _read_bits(words, start_and_widths, length, entry_bits, offsets)
            for item in range(BLOCK):
                bits = as_int(offsets[item])
                word = bits & a[0] | bits << b[1] & b[0] | bits << c[1] & c[0] | bits << d[1] & d[0]
                # Add the base to all lanes at once. XOR adds the top bits, so no lane carries into the next.
                items[as_index(row + item)] = (word & ~top_bits) + (base & ~top_bits) ^ (
                    word ^ base
                ) & top_bits
        for row in range(count):
            word, at = as_int(items[as_index(row)]), row * value_bytes + offset
            green = word >> 8 if is_color else 0
            out[as_index(at)] = word + green
            if size > 1:
                out[as_index(at + 1)] = word >> 8
            if size > 2:
                out[as_index(at + 2)] = (word >> 16) + green
            if size > 3:
                out[as_index(at + 3)] = word >> 24
    return True


@helper
def _pointers_are_right(
    words: UInt32s,
    quad: int,
    is_packed: bool,
    count: int,
    masks: Int64s,
    solid: Bools,
    link: int,
    links_end: int,
    offsets: UInt32s,
) -> bool:
    """Whether each node points at the child after those of the nodes before it.

    The host finds children by counting, and kernels by these pointers, so the two must agree.
    """
    block_pointers = as_int(words[4 * quad + 1]) >> POSITION_BITS
    rank = offset = block_pointer = 0  # The next child's rank behind `link`, and its offset in its block.
    for node in range(count):
        while link < links_end and rank >= words[4 * link + 1]:
            link, rank = link + 1, rank - as_int(words[4 * link + 1])
        if not is_packed and words[4 * (quad + node) + 3]:
            return False
        if not node % BLOCK:
            offset, block_pointer = 0, link << 16 | rank
        if solid[node]:
            continue
        if is_packed:
            stored = words[block_pointers + node // BLOCK & len(words) - 1]
            if offsets[node] != offset + 1 or stored != block_pointer:
                return False
        elif words[4 * (quad + node) + 2] != link << 16 | rank:
            return False
        rank, offset = rank + count_bits(masks[node]), offset + count_bits(masks[node])
    return True
