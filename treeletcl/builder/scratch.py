"""Where arrays are kept between the steps of a build: in memory while there is room, and then in files."""

import math
import os
import threading
import weakref
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.files.temporary import temporary_folder, temporary_name
from treeletcl.system import read_at


@dataclass(frozen=True)
class OnDisk:
    """An array in a file of its own. A slice of it reads those rows."""

    path: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        read_into(self, start, out)
        return out


Stored = Array | OnDisk


def read_into(stored: Stored, start: int, out: Array) -> None:
    """Fill a contiguous array with the rows from `start` on."""
    if not isinstance(stored, OnDisk):
        out[...] = stored[start : start + len(out)]
        return
    offset = start * stored.dtype.itemsize * math.prod(stored.shape[1:])
    with Path(stored.path).open("rb", buffering=0) as file:
        if read_at(file, offset, out.reshape(-1).view(np.uint8)) < out.nbytes:
            raise OSError(f"the temporary file {stored.path} was cut short")


def mapped(stored: Stored) -> Array:
    """Return the array for look-ups. Only the pages that they touch take memory, until it is dropped."""
    if isinstance(stored, OnDisk):
        return np.asarray(np.memmap(stored.path, stored.dtype, "r", shape=stored.shape))
    return stored


def discard(*arrays: Stored) -> None:
    """Free the files of arrays that no task needs any more."""
    for stored in arrays:
        if isinstance(stored, OnDisk):
            # Windows can't delete a file that is still mapped. That goes later, with the folder.
            with suppress(PermissionError):
                Path(stored.path).unlink()


class Scratch:
    """A hidden folder in `parent`, and `room` bytes of memory. A copy in another process has no room."""

    def __init__(self, parent: Path, room: int, name: str | None = None) -> None:
        self.folder = parent / (name or temporary_name())
        self.room = room
        self._closed = False
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self.folder.parent, 0, self.folder.name)

    def __enter__(self) -> Self:
        if not self.folder.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {self.folder.parent} for temporary files")
        self._made = temporary_folder(self.folder)
        self._made.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._made.__exit__(None, None, None)

    def keep(self, array: Array, copy: bool = False) -> Stored:
        """Keep an array that nobody will change, or with `copy` a copy of it."""
        if self._closed:
            raise CancelledError
        with self._lock:
            if fits := array.nbytes <= self.room:
                self.room -= array.nbytes
        if fits:
            kept = array if array.flags.owndata and not copy else array.copy("K")
            weakref.finalize(kept, self._give_back, array.nbytes)
            return kept
        path = self.new_path()
        with path.open("xb") as file:
            file.write(np.ascontiguousarray(array).data)
        return OnDisk(str(path), array.dtype, array.shape)

    def new_path(self) -> Path:
        """Return a name that no task has used, not even an earlier try of this one."""
        return self.folder / os.urandom(12).hex()

    def _give_back(self, byte_count: int) -> None:
        with self._lock:
            self.room += byte_count
