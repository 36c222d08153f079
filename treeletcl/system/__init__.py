"""The calls that differ between operating systems and file systems. No other package makes them.

`native` is `posix` or `windows`. Both have the same functions, which `posix` documents.
"""

import errno
import mmap
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if sys.platform == "win32":
    from treeletcl.system import windows as native
else:
    from treeletcl.system import posix as native

if TYPE_CHECKING:
    from treeletcl.arrays.types import Array

_MOST_BYTES = 1 << 30
"""For one read or write. macOS refuses 2 GiB, and Windows 4 GiB."""
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)

PRIVATE_MEMORY = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
"""For an anonymous `mmap` that no forked child shares. Windows has no fork, and commits a copy twice."""

open_file = native.open_file
can_create_in = native.can_create_in
lock = native.lock
unlock = native.unlock
copy_access = native.copy_access
memory_bytes = native.memory_bytes


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names this open file."""
    if not path.exists():
        return False
    opened, named = os.fstat(file.fileno()), path.stat()
    # Wine gives no device for a file that was renamed while open.
    return opened.st_ino == named.st_ino and opened.st_dev in (named.st_dev, 0)


def is_read_only(path: Path) -> bool:
    """Whether this user may not write a file, or it is marked so that nobody should, root included."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def read_at(file: BinaryIO, offset: int, out: "Array") -> int:
    """Fill a contiguous array, from any thread. Return the bytes read, which are fewer only at the end."""
    rest = whole = _bytes_of(out)
    while rest and (count := native.read(file, rest[:_MOST_BYTES], offset)):
        rest, offset = rest[count:], offset + count
    return len(whole) - len(rest)


def write_at(file: BinaryIO, offset: int, data: "bytes | Array") -> None:
    """Write all of `data`. A full disk gives a short write first, and its error at the next one."""
    rest = _bytes_of(data)
    while rest:
        count = native.write(file, rest[:_MOST_BYTES], offset)
        rest, offset = rest[count:], offset + count


def sync(file: BinaryIO) -> None:
    """Wait until what was written is on the disk, where the file system can tell."""
    file.flush()
    _sync(file.fileno())


def replace(file: BinaryIO, target: Path, locked: BinaryIO | None) -> None:
    """Give a file from `open_file` the name `target`, in one step, and wait until that is on the disk.

    `locked` is this writer's own open `target`, if it has one. After a success it can only be closed.
    """
    native.replace(file, target, locked)
    try:
        folder = os.open(target.parent, os.O_RDONLY)
    except PermissionError:  # As always on Windows, where syncing the file also syncs its name.
        _sync(file.fileno())
        return
    try:
        _sync(folder)
    finally:
        os.close(folder)


def _sync(descriptor: int) -> None:
    try:
        native.sync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _bytes_of(data: "bytes | Array") -> memoryview:
    view = memoryview(data)  # type: ignore[arg-type]
    return view.cast("B") if view.nbytes else memoryview(b"")
