"""A reader written from docs/format.md alone. It shares no code with the library."""

import json
import math
import struct
import zlib
from itertools import product

WRAP = 2**64
CODES = {"bool": "?", "float16": "e", "float32": "f", "float64": "d"} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
    for sign in ("", "u")
}


def key(i):
    z = (i + 1) * 0x9E3779B97F4A7C15 % WRAP
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % WRAP
    z = (z ^ z >> 27) * 0x94D049BB133111EB % WRAP
    return z ^ z >> 31


def checksum(treelet):
    words = struct.unpack(f"<{len(treelet) // 4}I", treelet)
    return (key(0) + sum(key(i) * word for i, word in enumerate(words, 1))) % WRAP >> 32


def read_header(data):
    copies = [data[:4096], data[4096:8192]]
    intact = [
        c
        for c in copies
        if c[:8] == b"\x89TLT\r\n\x1a\n" and c[4092:] == struct.pack("<I", zlib.crc32(c[:4092]))
    ]
    assert all(struct.unpack_from("<I", copy, 8) in ((1,), (2,)) for copy in intact)
    headers = [json.loads(copy[16 : 16 + struct.unpack_from("<I", copy, 12)[0]]) for copy in intact]
    header = max(headers, key=lambda header: header["generation"])
    if "annex" in header:
        page, length, crc = header["annex"]
        text = data[8192 + page * header["treelet_bytes"] :][:length]
        assert zlib.crc32(text) == crc
        header |= json.loads(text)
    return header


def word(treelet, position):
    return struct.unpack_from("<I", treelet, 4 * position)[0]


def bits(treelet, position, first, width):
    start = 4 * position + first // 8
    return int.from_bytes(treelet[start : start + 5], "little") >> first % 8 & (1 << width) - 1


def item(treelet, a_list, index):
    return bits(treelet, a_list & 0x3FFF, index * (a_list >> 28), a_list >> 28)


def from_table(treelet, a_list, index):
    return word(treelet, (a_list >> 14 & 0x3FFF) + index)


def columns_of(schema):
    """Each column's bytes, the bits of a lane, and whether it is a colour."""
    for attribute in schema:
        number = struct.calcsize(CODES[attribute["dtype"]])
        size = number * math.prod(attribute["shape"])
        is_color = (attribute["name"], attribute["dtype"]) == ("color", "uint8") and size == 3
        yield from ((min(size - at, 4), min(8 * number, 32), is_color) for at in range(0, size, 4))


def column_bytes(treelet, a_list, index, size, lane_bits, is_color):
    if a_list >> 14:
        number = from_table(treelet, a_list, item(treelet, a_list, index))
    else:
        base, start, packed = struct.unpack_from("<IHH", treelet, 4 * a_list + 8 * (index // 32))
        shifts = range(0, 32, lane_bits)
        widths = [packed >> shift // 2 & (1 << lane_bits // 2) - 1 for shift in shifts]
        number, first = 0, index % 32 * sum(widths)
        for shift, width in zip(shifts, widths, strict=True):
            number |= ((base >> shift) + bits(treelet, start, first, width)) % 2**lane_bits << shift
            first += width
    a, b, c, d = number.to_bytes(4, "little")
    return bytes([(a + b) % 256, b, (c + b) % 256, d] if is_color else [a, b, c, d])[:size]


def read(path):
    """Return the header, and each voxel's numbers by its index."""
    data = path.read_bytes()
    header, voxels, checked = read_header(data), {}, {}
    size, columns = header["treelet_bytes"], list(columns_of(header["schema"]))
    value = struct.Struct(
        "<" + "".join(f"{math.prod(a['shape'])}{CODES[a['dtype']]}" for a in header["schema"])
    )

    def load(page, expected):
        treelet = data[8192 + page * size :][:size]
        if page not in checked:
            checked[page] = checksum(treelet)
        assert checked[page] == expected
        return treelet

    def plain_entry(treelet, quad, level):
        own = value.unpack_from(treelet, word(treelet, 0) + (quad - 1) * value.size)
        return own, *(struct.unpack_from("<QHH", treelet, 16 * quad) if level else (0, 0, 0))

    def packed_entry(treelet, quad, index):
        masks, children, _, values = struct.unpack_from("<4I", treelet, 16 * quad)
        if values >> 14:
            own = value.unpack_from(treelet, 4 * (values & 0x3FFF) + index * value.size)
        else:
            parts = [
                column_bytes(treelet, word(treelet, values + n), index, *c) for n, c in enumerate(columns)
            ]
            own = value.unpack(b"".join(parts))
        low, high = (from_table(treelet, masks, item(treelet, masks, 2 * index + half)) for half in (0, 1))
        offset, shared = (
            item(treelet, children, index),
            from_table(treelet, children, index // 32 * bool(children)),
        )
        return own, high << 32 | low, (shared & 0xFFFF) + offset - 1, shared >> 16 if offset else 0

    def visit(page, treelet, quad, index, level, corner):
        is_packed = level < 2 and quad <= word(treelet, 2) & 0xFFFF and word(treelet, 4 * quad + 3)
        own, mask, first, first_link = (
            packed_entry(treelet, quad, index) if is_packed else plain_entry(treelet, quad + index, level)
        )
        if level == 0:
            voxels[corner] = own
            return
        side = 4 ** (level - 1)
        for rank, bit in enumerate(bit for bit in range(64) if mask >> bit & 1):
            low = tuple(c + side * (bit >> 2 * axis & 3) for axis, c in enumerate(corner))
            if first_link == 0:
                voxels.update(dict.fromkeys(product(*(range(c, c + side) for c in low)), own))
                continue
            place, link = first + rank, first_link
            while place >= (fields := struct.unpack_from("<IHHII", treelet, 16 * link))[1]:
                place, link = place - fields[1], link + 1
            target, _, _, distance, expected = fields
            if target >> 31:
                visit(page - distance, load(page - distance, expected), 1, place, level - 1, low)
            else:
                visit(page, treelet, target, place, level - 1, low)

    page, expected = header["root"][:2]
    visit(page, load(page, expected), 1, 0, header["depth"], tuple(header["corner"]))
    assert len(checked) == header["treelet_count"]
    return header, voxels
