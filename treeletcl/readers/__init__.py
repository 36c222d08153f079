"""Source files as chunks of voxels, points or meshes. One module a format, imported when it is needed.

A format's module has ``read(path, request) -> Reading``. It raises ValueError with the cause of a fault,
and `open_source` turns that into a SourceError that names the file.
"""

import importlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.data.sources import Chunk, Points, Voxels
from treeletcl.errors import SourceError
from treeletcl.readers.reading import NoSuchAttribute, Reading, Request

__all__ = ["FORMATS", "Reading", "find_sources", "open_source"]

FORMATS = {
    ".vox": "vox",
    ".binvox": "binvox",
    ".npy": "arrays",
    ".npz": "arrays",
    ".ply": "ply",
    ".obj": "obj",
    ".stl": "stl",
    ".gltf": "gltf",
    ".glb": "gltf",
    ".las": "las",
    ".laz": "las",
    **dict.fromkeys([".xyz", ".xyzn", ".xyzrgb", ".pts", ".csv", ".tsv", ".asc", ".txt"], "text"),
}
"""The module that reads each suffix."""

_NOTES = re.compile(r"read.?me|licen[cs]e|copying|credits|changelog|notes?\b", re.IGNORECASE)


def find_sources(path: str | os.PathLike[str]) -> list[Path]:
    """Return a file itself, or the tiles in a folder and its subfolders, sorted.

    Hidden files and notes are no tiles. Nor are the ``.txt`` files, or the ``.csv`` files, if none of
    them holds points: they are then indexes and reports.
    """
    path = Path(path)
    if not path.is_dir():
        _check_file(path)
        return [path]
    found = [
        file
        for file in sorted(_files_in(path, set()))
        if file.suffix.lower() in FORMATS and not (file.suffix.lower() == ".txt" and _NOTES.match(file.stem))
    ]
    reports = [
        suffix
        for suffix in (".txt", ".csv")
        if not any(_holds_points(file) for file in found if file.suffix.lower() == suffix)
    ]
    tiles = [file for file in found if file.suffix.lower() not in reports] or found
    if not tiles:
        raise SourceError(f"{path}: the folder has no file of a known format ({', '.join(FORMATS)})")
    return tiles


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield each file that is not hidden once, however many symbolic links lead to it."""
    seen.add(Path(os.path.realpath(folder)))
    with _naming(folder):
        entries = sorted(folder.iterdir())
    for entry in entries:
        if entry.name.startswith(".") or (target := Path(os.path.realpath(entry))) in seen:
            continue
        if entry.is_dir():
            yield from _files_in(entry, seen)
        else:
            seen.update([target] if entry.suffix.lower() in FORMATS else [])
            yield entry


def open_source(
    path: str | os.PathLike[str],
    *,
    attributes: Sequence[str] = (),
    optional: bool = False,
    columns: str | None = None,
    voxel_size: float | None = None,
    resolution: int | None = None,
    threshold: float | None = None,
    color_depth: int | None = None,
) -> Reading:
    """Read a file's header. No file stays open, and the content is read by each call of ``chunks``.

    `attributes` names what to read besides colour; if they are `optional`, as far as the file has them.
    `columns` names the columns of a text file or a table in order,
    such as ``"x,y,z,intensity,red,green,blue"``, with ``_`` for one to skip.
    `voxel_size` and `resolution` are the build's: where they ask for another grid than the one that an
    exported PLY file records, the file is read as the points that it is.
    `threshold` is the least value of a dense grid's element that makes a voxel. `color_depth` is the value of
    white in a cloud, in place of the one that its own colours suggest.
    """
    path = Path(path)
    _check_file(path)
    if path.suffix.lower() not in FORMATS:
        raise SourceError(f"{path}: the suffix is none of the known formats ({', '.join(FORMATS)})")
    names = [attributes] if isinstance(attributes, str) else attributes
    others = tuple(name for name in dict.fromkeys(names) if name != "color")
    request = Request(others, columns, voxel_size, resolution, threshold, color_depth)
    with _naming(path):
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        module = importlib.import_module(f"{__name__}.{FORMATS[path.suffix.lower()]}")
        try:
            reading: Reading = module.read(path, request)
        except NoSuchAttribute as error:
            if not optional:
                raise
            present = tuple(name for name in others if name not in error.names)
            reading = module.read(path, replace(request, attributes=present))

    def chunks(max_items: int) -> Iterator[Chunk]:
        source = reading.read(max_items)
        stream = source if reading.kind == "mesh" else _regrouped(source, max_items)
        while True:
            with _naming(path):  # The yield is outside, or the caller would get its np.errstate.
                chunk = next(filter(len, stream), None)
            if chunk is None:
                return
            yield chunk

    return replace(reading, read=chunks)


def _regrouped(chunks: Iterator[Any], max_items: int) -> Iterator[Chunk]:
    """Cut or join chunks into the size asked for, since readers yield the sizes that suit them.

    Chunks with different attributes, such as points with and without colour, are kept apart.
    """
    pending: dict[tuple[str, ...], list[dict[Any, Array]]] = {}
    counts: Counter[tuple[str, ...]] = Counter()

    def joined(names: tuple[str, ...]) -> Chunk:
        parts = {name: [part[name] for part in pending[names]] for name in (None, *names)}
        del pending[names], counts[names]
        arrays: dict[Any, Array] = {k: np.concatenate(v) if len(v) > 1 else v[0] for k, v in parts.items()}
        return kind(arrays.pop(None), **arrays)

    for chunk in chunks:
        kind: type[Voxels | Points] = type(chunk)
        arrays = {None: chunk.coords if kind is Voxels else chunk.positions, **chunk.attributes}
        names = tuple(chunk.attributes)
        for start in range(0, len(chunk), max_items):
            size = min(max_items, len(chunk) - start)
            if counts[names] + size > max_items:
                yield joined(names)
            pending.setdefault(names, []).append({k: v[start : start + size] for k, v in arrays.items()})
            counts[names] += size
    yield from map(joined, list(pending))


def _holds_points(path: Path) -> bool:
    """Whether a ``.txt`` or ``.csv`` file is a cloud or a grid, and not an index or a report."""
    from treeletcl.readers.text_layout import SAMPLE_BYTES, grid_header, may_hold_points

    _check_file(path)
    with _naming(path), path.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
        return bool(grid_header(head)) or may_hold_points(head)


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise SourceError(f"{path}: {'it is not a regular file' if path.exists() else 'no such file'}")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Turn a reader's errors into a `SourceError` that names the file."""
    try:
        # Values that are not finite are dropped or refused where they matter.
        with np.errstate(all="ignore"):
            yield
    except (ValueError, OSError) as error:
        raise SourceError(f"{path}: {error}") from error
    except ModuleNotFoundError as error:
        raise SourceError(
            f"{path}: reading it needs {error.name}; install it with: pip install 'treeletcl[formats]'"
        ) from error
