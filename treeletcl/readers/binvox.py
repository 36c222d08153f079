"""``.binvox``: a run-length coded grid, with y fastest, then z, then x."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treeletcl.arrays.groups import ranges
from treeletcl.data.sources import Voxels
from treeletcl.readers.reading import Reading, Request

MAX_HEADER_LINES = 1000


def read(path: Path, request: Request) -> Reading:
    fields: dict[bytes, list[bytes]] = {}
    with path.open("rb") as file:
        if not file.readline(256).startswith(b"#binvox"):
            raise ValueError("it is not a binvox file, which starts with '#binvox'")
        for line in itertools.islice(iter(lambda: file.readline(4096), b""), MAX_HEADER_LINES):
            keyword, *values = line.split() or [b""]
            fields[keyword] = values
            if keyword == b"data":
                break
        else:
            raise ValueError("it is truncated or damaged: the header has no line 'data'")
        start = file.tell()

    def numbers(keyword: str, count: int, default: list[float]) -> list[float]:
        try:
            values = [float(value) for value in fields.get(keyword.encode(), default)]
        except ValueError:
            values = []
        if len(values) != count or not all(map(math.isfinite, values)):
            raise ValueError(f"the header needs a line '{keyword}' with {count} finite numbers")
        return values

    shape = [int(side) for side in numbers("dim", 3, [])]
    x, y, z = numbers("translate", 3, [0, 0, 0])
    (scale,) = numbers("scale", 1, [max(shape)])
    if min(shape) < 1 or math.prod(shape) >= 2**62 or not scale / max(shape) > 0:
        raise ValueError(f"the header gives dim {shape} and scale {scale}, which is no grid")
    request.check(["label"])

    def chunks(max_items: int) -> Iterator[Voxels]:
        done, total = 0, math.prod(shape)
        with path.open("rb") as file:
            file.seek(start)
            while done < total and len(data := file.read(2 * max(min(max_items, 1 << 20) // 255, 256))) > 1:
                values, lengths = np.frombuffer(data, np.uint8, len(data) & ~1).reshape(-1, 2).T
                ends = done + np.cumsum(lengths, dtype=np.int64)
                last = min(int(np.searchsorted(ends, total)), len(ends) - 1)
                done = int(ends[last])
                after = data[2 * last + 2 :] + (file.read(64) if done == total else b"")
                if done > total or after.strip(b"\0\x1a \t\r\n"):
                    raise ValueError(
                        f"it is damaged: it holds more than the {total:,} cells that it declares"
                    )
                filled = np.flatnonzero(values[: last + 1])
                counts = lengths[filled].astype(np.int64)
                i, k, j = np.unravel_index(ranges(ends[filled] - counts, counts), shape)
                label = np.repeat(values[filled], counts) if request.attributes else None
                yield Voxels(np.stack([i, j, k], axis=1), label=label)
        if done < total:
            raise ValueError(f"it is truncated: it declares {total:,} cells and holds {done:,}")

    return Reading("voxels", "y", chunks, origin=(x, y, z), voxel_size=scale / max(shape))
