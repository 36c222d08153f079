"""Esri ASCII grids: a header of keys and values, then a height for each cell, from the northern row on."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from treeletcl.arrays.types import Float64s
from treeletcl.data.crs import System
from treeletcl.data.no_data import without_no_data
from treeletcl.process.threads import in_parallel
from treeletcl.readers.clouds import Cloud, RawPoints
from treeletcl.readers.reading import Reading, Request
from treeletcl.readers.words import Words, blocks


def read_grid(path: Path, request: Request, entries: dict[str, bytes], start: int, system: System) -> Reading:
    """Return a point at the centre of each cell."""
    request.check()
    header = {key: float(value.replace(b",", b".")) for key, value in entries.items()}

    def value(*keys: str, least: float = -math.inf) -> float:
        found = next((header[key] for key in keys if key in header), math.nan)
        if not least < found < math.inf:
            raise ValueError(f"it is an Esri grid without a valid {' or '.join(keys)}")
        return found

    width, height = int(value("ncols", least=0.9)), int(value("nrows", least=0.9))
    steps = [value("cellsize", f"d{axis}", least=0) for axis in "xy"]
    west, south = (
        value(f"{axis}llcorner", f"{axis}llcenter") + step / 2 * (f"{axis}llcorner" in header)
        for axis, step in zip("xy", steps, strict=True)
    )
    no_data, count = header.get("nodata_value", -9999), width * height
    if count > path.stat().st_size:
        raise ValueError(f"it is truncated: it declares {count:,} cells")

    def parse(block: bytes) -> Float64s:
        words = Words(block.replace(b",", b"."))
        heights = words.numbers(np.arange(len(words)))
        # Compare as float32, since writers print the header's value with other digits than the cells'.
        is_absent = heights.astype(np.float32) == np.float32(no_data)
        return np.where(is_absent, np.nan, without_no_data(heights))

    def batches(_: int) -> Iterator[RawPoints]:
        done = 0
        with path.open("rb") as file:
            file.seek(start)
            for heights in in_parallel(parse, blocks(file)):
                rows, columns = np.divmod(np.arange(done, done := done + len(heights)), width)
                yield RawPoints(
                    np.stack([west + columns * steps[0], south + (height - 1 - rows) * steps[1], heights]).T
                )
        if done != count:
            raise ValueError(f"it is truncated or damaged: it declares {count:,} cells and holds {done:,}")

    return Cloud(batches, request).reading(count, system)
