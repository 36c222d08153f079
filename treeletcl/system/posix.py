"""Files and memory on Linux and macOS."""

import ctypes
import errno
import fcntl
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

assert sys.platform != "win32"

_ACCESS_LIST = "system.posix_acl_access"
_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4


def open_file(path: Path, mode: str, *, buffering: int = 0, permissions: int = 0o666) -> BinaryIO:
    """Open a binary file, which others may still write, rename and delete.

    A file opened as ``"rb"`` is for `read_at` only: on Windows it has no position.
    """
    opened = open(path, mode, buffering, opener=lambda name, flags: os.open(name, flags, permissions))  # noqa: SIM115
    return cast(BinaryIO, opened)


def can_create_in(folder: Path) -> bool:
    """Whether this user may make a file in a folder."""
    return os.access(folder, os.W_OK)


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


def read(file: BinaryIO, out: memoryview, offset: int) -> int:
    """Read once, and return the number of bytes."""
    return os.preadv(file.fileno(), [out], offset)


def write(file: BinaryIO, data: memoryview, offset: int) -> int:
    """Write once, and return the number of bytes."""
    return os.pwrite(file.fileno(), data, offset)


def sync(descriptor: int) -> None:
    """Flush a file or a folder through the drive's own cache, which ``fsync`` on macOS leaves out."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # As on a share.
                raise
    os.fsync(descriptor)


def replace(file: BinaryIO, target: Path, locked: BinaryIO | None) -> None:
    """Rename an open file in one step."""
    Path(file.name).replace(target)


def memory_bytes() -> int:
    """Return the machine's memory, or its container's if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_bytes()))
    return min(limits)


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
        # Users move between "group" and "other", so give both only the permissions that they shared.
        common = mode & (mode >> 3) & 0o7
        mode = (mode & 0o700) | (common << 3) | common
    with suppress(OSError):
        _copy_attributes(original, descriptor, has_group=new.st_gid == old.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, mode)
    return (new.st_uid, new.st_gid) == (old.st_uid, old.st_gid)


def _copy_attributes(original: Path, descriptor: int, has_group: bool) -> None:
    """Copy extended attributes and the access list. Linux's list has an entry for the file's own group."""
    if sys.platform == "darwin":
        with original.open("rb") as source:
            ctypes.CDLL(None).fcopyfile(source.fileno(), descriptor, None, _COPYFILE_ACL | _COPYFILE_XATTR)
    elif sys.platform == "linux":
        with suppress(OSError):
            os.removexattr(descriptor, _ACCESS_LIST)  # One inherited from the folder.
        for name in os.listxattr(original):
            if name != _ACCESS_LIST or has_group:
                with suppress(OSError):
                    os.setxattr(descriptor, name, os.getxattr(original, name))
