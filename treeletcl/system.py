"""The calls that differ between operating systems and file systems. No other module makes them."""

import errno
import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from treeletcl.sources import Array

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_ACCESS_LIST = "system.posix_acl_access"


def lock(file: BinaryIO) -> bool:
    """Take the exclusive lock of a file that is open for writing. Return False if another holds it.

    Raises `OSError` where the file system has no locks. The lock ends with the process.
    """
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: BinaryIO) -> None:
    """Give up the lock. Closing is not enough, since a forked child would go on holding it."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


def is_at(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names this open file."""
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def read_at(file: BinaryIO, offset: int, out: "Array") -> int:
    """Fill a contiguous array, from any thread. Return the bytes read, which are fewer only at the end."""
    count = done = os.preadv(file.fileno(), [out.data], offset)
    while count and done < out.nbytes:
        count = os.preadv(file.fileno(), [out.reshape(-1).view("u1")[done:].data], offset + done)
        done += count
    return done


def write_at(file: BinaryIO, offset: int, data: "bytes | Array") -> None:
    """Write all of `data`. A disk that fills up takes a part, and names its fault only at the next call."""
    rest = memoryview(data).cast("B")  # type: ignore[arg-type]
    while rest:
        count = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[count:], offset + count


def sync(file: BinaryIO) -> None:
    """Wait until what was written is on the disk, where the file system can tell."""
    file.flush()
    _sync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Wait until a rename is on the disk, where the folder can be read and the file system can tell."""
    with suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def memory_bytes() -> int:
    """Return the machine's memory, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_bytes()))
    return min(limits)


def is_read_only(path: Path) -> bool:
    """Whether this user may not write a file, or it is marked so that nobody should, root included."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


def copy_access(original: Path, file: BinaryIO) -> bool:
    """Give a private file the owner, group, extended attributes and mode of another, as far as is allowed.

    It never becomes more readable than the original. Return whether it has the same owner and group.
    """
    descriptor, old = file.fileno(), original.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    new, mode = os.fstat(descriptor), stat.S_IMODE(old.st_mode)
    if new.st_gid != old.st_gid:
        # The two groups' members swap classes, so each class gets only what both had.
        common = mode & (mode >> 3) & 0o7
        mode = (mode & 0o700) | (common << 3) | common
    with suppress(OSError):
        os.removexattr(descriptor, _ACCESS_LIST)  # One inherited from the folder.
    with suppress(OSError):
        for name in os.listxattr(original):
            if name != _ACCESS_LIST or new.st_gid == old.st_gid:
                with suppress(OSError):
                    os.setxattr(descriptor, name, os.getxattr(original, name))
    with suppress(OSError):
        os.fchmod(descriptor, mode)
    return (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid)
