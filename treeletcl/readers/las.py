"""LAS and LAZ, through laspy. The header's box is never used, because it is often wrong."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import laspy
import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.errors import SourceError
from treeletcl.readers.clouds import Cloud, RawPoints, exactly
from treeletcl.readers.columns import plain
from treeletcl.readers.las_system import read_system
from treeletcl.readers.reading import Reading, Request, read_span

_BATCH_BYTES = 32 << 20
_CACHED_POINTS = 1 << 14
"""Each field takes a pass over the records, so they go in stretches that stay in the cache."""
_VLR_HEADER_BYTES = 54
_UNCHUNKED = b"\1\0"


@contextmanager
def _decoding() -> Iterator[None]:
    """Turn whatever laspy or its backends raise into a ValueError."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit, ImportError, MemoryError, SourceError):
        raise
    except BaseException as error:  # A panic in lazrs is no Exception.
        raise ValueError(f"it is truncated or damaged: {error}") from error


def read(path: Path, request: Request) -> Reading:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(104)
        if head[:4] != b"LASF":
            raise ValueError("it is not a LAS or LAZ file, which starts with 'LASF'")
        start, record_count = struct.unpack_from("<II", head.ljust(104, b"\xff"), 96)
        if not record_count * _VLR_HEADER_BYTES <= start <= size:
            raise ValueError(f"it is truncated or damaged: its header does not fit in {size:,} bytes")
        file.seek(0)
        with _decoding():
            header = laspy.LasHeader.read_from(file)
            system, no_data = read_system(file, header), _no_data(header)
    count, record_bytes = header.point_count, header.point_format.size
    backend = _choose_backend(path, header) if header.are_points_compressed and count else None
    room = ((header.start_of_first_evlr if header.number_of_evlrs else size) - start) // record_bytes
    if not header.are_points_compressed and (count > room or (room and not count)):
        raise ValueError(f"it is truncated or unfinished: it declares {count:,} points and holds {room:,}")
    if not (np.isfinite([header.scales, header.offsets]).all() and header.scales.all()):
        raise ValueError(
            f"its header is damaged: the scales are {header.scales}, the offsets {header.offsets}"
        )

    dimensions = [name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z")]
    by_key = {plain(name): name for name in dimensions}
    wanted = {name: by_key[plain(name)] for name in request.attributes if plain(name) in by_key}
    request.check(dict.fromkeys([*dimensions, *wanted]))

    flags, withheld_bit = (
        ("classification_flags", 4) if header.point_format.id >= 6 else ("raw_classification", 128)
    )

    def decompressed(step: int) -> Iterator[Any]:
        with _decoding(), laspy.open(path, laz_backend=backend, read_evlrs=False) as reader:
            for done in range(0, count, step):
                points = reader.read_points(step)
                if len(points) < min(step, count - done):
                    raise ValueError(f"it declares {count:,} points and holds {done + len(points):,}")
                yield points

    def stored(first: int, step: int) -> Any:
        data = read_span(path, start + first * record_bytes, min(step, count - first) * record_bytes)
        records = np.frombuffer(data, header.point_format.dtype(), min(step, count - first))
        return laspy.ScaleAwarePointRecord(records, header.point_format, header.scales, header.offsets)

    def converted(points: Any) -> RawPoints:
        records, positions = points.array, np.empty((3, len(points)))
        colors = np.empty((3, len(points)), np.uint16) if "red" in dimensions else None
        for first in range(0, len(points), _CACHED_POINTS):
            rows = slice(first, first + _CACHED_POINTS)
            for axis, name in enumerate("XYZ"):
                np.multiply(records[name][rows], header.scales[axis], out=positions[axis, rows])
                positions[axis, rows] += header.offsets[axis]
            if (withheld := records[flags][rows] & withheld_bit).any():
                positions[:, rows][:, withheld > 0] = np.nan
            if colors is not None:
                np.stack([records[name][rows] for name in ("red", "green", "blue")], out=colors[:, rows])
        attributes = {name: _values(points, own, no_data.get(own)) for name, own in wanted.items()}
        return RawPoints(positions.T, None if colors is None else colors.T, attributes)

    def batches(max_items: int) -> Iterator[RawPoints]:
        step = max(min(max_items, _BATCH_BYTES // record_bytes), 1024)
        if header.are_points_compressed:
            return map(converted, decompressed(step))
        return (converted(stored(first, step)) for first in range(0, count, step))

    varying = tuple(name for name, dimension in wanted.items() if dimension in no_data)
    return Cloud(batches, request, header.are_points_compressed, varying).reading(count, system)


def _no_data(header: Any) -> dict[str, Array]:
    """Return the stored value that means "none", for each extra dimension that declares one."""
    return {
        described.format_name(): described.no_data
        for record in header.vlrs.get("ExtraBytesVlr")
        for described in record.extra_bytes_structs
        if described.data_type and described.no_data is not None
    }


def _values(points: Any, dimension: str, no_data: Array | None) -> Array:
    """Return a dimension's scaled values, with NaN for `no_data`."""
    values = np.array(points[dimension])
    if no_data is None or not (missing := points.array[dimension] == no_data).any():
        return values
    values = exactly(np.where(missing, 0, values), np.result_type(values.dtype, np.float32), dimension)
    return np.where(missing, np.nan, values)


def _choose_backend(path: Path, header: Any) -> Any:
    """Return the LAZ backend. lazrs decodes on every core, but only LASzip reads files without chunks."""
    records = header.vlrs.get("LasZipVlr")
    if not records:
        raise ValueError("it is damaged: its points are compressed, and it does not say how")
    if records[0].record_data[:2] == _UNCHUNKED:
        import laszip  # noqa: F401  (laspy's own error would not name the extra)

        return laspy.LazBackend.Laszip
    import lazrs

    # lazrs aborts the process if it cannot allocate what a damaged file declares, so sizes are checked first.
    start, size = header.offset_to_point_data, path.stat().st_size
    with path.open("rb") as file:

        def integer(offset: int, width: int) -> int:
            file.seek(offset)
            return int.from_bytes(file.read(width), "little", signed=width == 8)

        table = integer(start, 8)
        table = integer(size - 8, 8) if table == -1 else table
        if not start < table <= size - 8 or integer(table + 4, 4) > (table - start) // 8 + 1:
            raise ValueError("it is truncated or damaged: the table of compressed chunks is missing")
        file.seek(start)
        with _decoding():
            coding = lazrs.LazVlr(records[0].record_data)
            chunks = lazrs.read_chunk_table(file, coding)
    counts, lengths = [count for count, _ in chunks], [length for _, length in chunks]
    if (
        coding.item_size() != header.point_format.size
        or sum(lengths) > size
        or sum(counts) < header.point_count
    ):
        raise ValueError("it is damaged: its compressed chunks do not agree with its header")
    is_small = max(counts) * coding.item_size() <= _BATCH_BYTES
    return laspy.LazBackend.LazrsParallel if is_small else laspy.LazBackend.Lazrs
