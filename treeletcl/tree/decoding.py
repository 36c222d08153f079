"""Treelet bytes to entries: the host's one decoder, for plain and packed runs alike.

It checks all that kernels follow. Positions wrap around within the treelet, as they do on the device, so no
content can lead outside it.
"""

from treeletcl.arrays.compiled import as_index, as_int, compiled, copy_items, count_bits, helper
from treeletcl.arrays.types import Array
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
_SOUND, _MISNAMED, _OVERRUN, _STRAY, _UNMATCHED, _ASTRAY, _MISPOINTED, _TOO_WIDE = range(len(FAULTS))
_POSITION = RAW - 1


@compiled
def decode(
    treelets: Array,
    words: Array,
    spans: Array,
    level: int,
    value_bytes: int,
    columns: Array,
    out: tuple[Array, Array, Array],
    below: Array,
    items: Array,
) -> tuple[int, int, int, int]:
    """Decode one run of each treelet into `out`, and its links into `below`, with its index as their `row`.

    `words` views the treelets. Values are skipped where `out` has no room for any. Return the index of a
    fault and of its span, the number of links, and the bytes that these runs use.
    """
    values, masks, solid = out
    row = link_total = used = 0
    for index in range(len(spans)):
        span, own = spans[index], words[index]
        count, quad, size = span.entry_count, span.quad, treelets.shape[1]
        quad_count, link_count = as_int(own[2]) & 0xFFFF, as_int(own[2]) >> 16
        value_offset = (1 + quad_count + link_count) * QUAD_BYTES
        if quad == 1 and own[1] != level | count << 16:
            return _MISNAMED, index, 0, 0
        if own[0] != value_offset or value_offset > size or quad > quad_count + 1:
            return _OVERRUN, index, 0, 0
        form = as_int(own[4 * quad + 3]) if level < PACKED_LEVELS and quad <= quad_count else 0
        next_quad = quad + (1 if form else count if level else 0)
        if form:
            start, byte_count = 4 * (form & _POSITION), 4 * as_int(own[4 * quad + 2])
        else:
            start, byte_count = value_offset + (quad - 1) * value_bytes, count * value_bytes
        is_raw = form == 0 or form & RAW != 0
        is_short = is_raw and byte_count < count * value_bytes
        if next_quad > quad_count + 1 or start + byte_count > size or is_short:
            return _OVERRUN, index, 0, 0
        if len(values) and is_raw:
            copy_items(treelets[index], start, values, row * value_bytes, count * value_bytes)
        elif len(values) and not _values(
            own, form, count, columns, values[row * value_bytes :], value_bytes, items
        ):
            return _TOO_WIDE, index, 0, 0

        needed = 0
        if level:
            if form:
                _leaves(own, quad, count, masks[row:], items)
            for node in range(count):
                if form:
                    solid[row + node] = items[node] == 0
                else:
                    at = 4 * (quad + node)
                    masks[row + node] = as_int(own[at]) | as_int(own[at + 1]) << 32
                    solid[row + node] = own[at + 2] == 0
                needed += 0 if solid[row + node] else count_bits(masks[row + node])

        first_link = link = 1 + quad_count + span.links_before
        goes_on = False
        while needed > 0 and link <= quad_count + link_count:
            target, child_count = as_int(own[4 * link]), as_int(own[4 * link + 1])
            distance, checksum = as_int(own[4 * link + 2]), as_int(own[4 * link + 3])
            needed, link, child = needed - child_count, link + 1, below[link_total]
            goes_on = target == next_quad and needed == 0 and distance == 0 and checksum == 0
            is_remote = target & (MISSING | VOTES) == MISSING and 0 < distance <= span.page
            if not (goes_on or is_remote) or not 0 < child_count <= 0xFFFF:
                return _ASTRAY, index, 0, 0
            child.page, child.checksum = span.page - distance, span.checksum if goes_on else checksum
            child.entry_count, child.fill = child_count, target >> FILL_SHIFT & FILL_STEPS
            child.quad, child.links_before = (next_quad, link - 1 - quad_count) if goes_on else (1, 0)
            child.row, link_total = index, link_total + 1
        if needed:
            return _UNMATCHED, index, 0, 0
        if own[3] or (not goes_on and (link != 1 + quad_count + link_count or next_quad != 1 + quad_count)):
            return _STRAY, index, 0, 0
        if level and not _points_right(
            own, quad, form, count, masks[row:], solid[row:], first_link, link, items
        ):
            return _MISPOINTED, index, 0, 0
        used += ((quad == 1) + next_quad - quad + link - first_link) * QUAD_BYTES + byte_count
        row += count
    return _SOUND, 0, link_total, used


@helper
def _get(words: Array, position: int, count: int, width: int, items: Array) -> None:
    """Read `count` items of `width` bits, 32 at most."""
    last, mask = len(words) - 1, (1 << width) - 1
    for item in range(count):
        bit = item * width
        at = position + (bit >> 5)
        pair = as_int(words[as_index(at & last)]) | as_int(words[as_index(at + 1 & last)]) << 32
        items[as_index(item)] = pair >> (bit & 31) & mask


@helper
def _look_up(words: Array, form: int, count: int, items: Array) -> None:
    """Read a list of indices, and replace each with its word of the table."""
    _get(words, form & _POSITION, count, form >> WIDTH_SHIFT, items)
    table, last = form >> POSITION_BITS, len(words) - 1
    for item in range(count):
        items[as_index(item)] = words[as_index(table + as_int(items[as_index(item)]) & last)]


@helper
def _leaves(words: Array, quad: int, count: int, masks: Array, items: Array) -> None:
    """Read packed leaves' masks, and leave the offsets of their children in `items`."""
    _look_up(words, as_int(words[4 * quad]), 2 * count, items)
    for leaf in range(count):
        masks[as_index(leaf)] = (
            as_int(items[as_index(2 * leaf)]) | as_int(items[as_index(2 * leaf + 1)]) << 32
        )
    form = as_int(words[4 * quad + 1])
    _get(words, form & _POSITION, count, form >> WIDTH_SHIFT, items)


@helper
def _values(
    words: Array, lists: int, count: int, columns: Array, out: Array, stride: int, items: Array
) -> bool:
    """Read the columns of a packed run. Return whether their widths are possible."""
    last, offsets = len(words) - 1, items[count + BLOCK :]
    for index in range(len(columns)):
        column, form = columns[index], as_int(words[lists + index & last])
        lane_bits, offset, size, is_color = column.lane_bits, column.offset, column.size, column.is_color
        tops = 0xFFFFFFFF // ((1 << lane_bits) - 1) << lane_bits - 1
        has_table = form >> POSITION_BITS & _POSITION != 0
        if has_table:
            _look_up(words, form, count, items)
        for row in range(0, 0 if has_table else count, BLOCK):
            at, length = form + 2 * (row // BLOCK), min(BLOCK, count - row)
            base, header = as_int(words[at & last]), as_int(words[at + 1 & last])
            width, field = 0, (1 << (lane_bits >> 1)) - 1
            for shift in range(16, 32, lane_bits >> 1):
                if header >> shift & field > (lane_bits if 2 * (shift - 16) < 8 * size else 0):
                    return False
                width += header >> shift & field
            a, b, c, d = lanes(header >> 16, lane_bits)
            _get(words, header, length, width, offsets)
            for item in range(BLOCK):
                bits = as_int(offsets[item])
                word = bits & a[0] | bits << b[1] & b[0] | bits << c[1] & c[0] | bits << d[1] & d[0]
                # Add lane by lane: the top bits apart, so that no lane carries into the next.
                items[as_index(row + item)] = (word & ~tops) + (base & ~tops) ^ (word ^ base) & tops
        for row in range(count):
            word, at = as_int(items[as_index(row)]), row * stride + offset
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
def _points_right(
    words: Array,
    quad: int,
    form: int,
    count: int,
    masks: Array,
    solid: Array,
    link: int,
    end: int,
    offsets: Array,
) -> bool:
    """Tell whether each node leads to the children that its rank in the run gives it."""
    table = as_int(words[4 * quad + 1]) >> POSITION_BITS
    rank = offset = shared = 0
    for node in range(count):
        while link < end and rank >= words[4 * link + 1]:
            link, rank = link + 1, rank - as_int(words[4 * link + 1])
        if not form and words[4 * (quad + node) + 3]:
            return False
        if not node % BLOCK:
            offset, shared = 0, link << 16 | rank
        if solid[node]:
            continue
        if form:
            if offsets[node] != offset + 1 or words[table + node // BLOCK & len(words) - 1] != shared:
                return False
        elif words[4 * (quad + node) + 2] != link << 16 | rank:
            return False
        rank, offset = rank + count_bits(masks[node]), offset + count_bits(masks[node])
    return True
