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
    assert all(struct.unpack_from("<I", copy, 8) == (1,) for copy in intact)
    headers = [json.loads(copy[16 : 16 + struct.unpack_from("<I", copy, 12)[0]]) for copy in intact]
    return max(headers, key=lambda header: header["generation"])


def read(path):
    """Return the header, and each voxel's numbers by its index."""
    data = path.read_bytes()
    header, voxels, checked = read_header(data), {}, {}
    size = header["treelet_bytes"]
    value = struct.Struct(
        "<" + "".join(f"{math.prod(a['shape'])}{CODES[a['dtype']]}" for a in header["schema"])
    )

    def load(page, expected):
        treelet = data[8192 + page * size :][:size]
        if page not in checked:
            checked[page] = checksum(treelet)
        assert checked[page] == expected
        return treelet

    def visit(page, treelet, entry, level, corner):
        own = value.unpack_from(treelet, struct.unpack_from("<I", treelet)[0] + (entry - 1) * value.size)
        if level == 0:
            voxels[corner] = own
            return
        mask, first, first_link = struct.unpack_from("<QHH", treelet, 16 * entry)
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
                visit(page - distance, load(page - distance, expected), 1 + place, level - 1, low)
            else:
                visit(page, treelet, target + place, level - 1, low)

    page, expected = header["root"][:2]
    visit(page, load(page, expected), 1, header["depth"], tuple(header["corner"]))
    assert len(checked) == header["treelet_count"]
    return header, voxels
