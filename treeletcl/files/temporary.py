"""Hidden temporary files and folders that don't outlast a killed process for long.

Each is locked while in use. Making one first removes those in the same folder that nobody has locked.
"""

import os
import platform
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from treeletcl import system

_HOST = f"{zlib.crc32(os.fsencode(platform.node())):08x}"
_NAME = re.compile(r"\.treeletcl-([0-9a-f]{8})[0-9a-f]{16}\.(tmp|old)")
_OTHER_HOST_SECONDS = 24 * 3600
"""A network share may hide another machine's locks, so its files are removed only at this age."""
_LOCK_NAME = "lock"


def temporary_name() -> str:
    """Return a new name, which includes a hash of this machine's name."""
    return f".treeletcl-{_HOST}{os.urandom(8).hex()}.tmp"


@contextmanager
def temporary_file(folder: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file, open and locked, which is removed unless the block renames it."""
    _remove_abandoned(folder)
    while True:
        path = folder / temporary_name()
        try:
            with system.open_file(path, "x+b", buffering=-1, permissions=mode) as file:
                if _hold(file, path):
                    yield file
                    return
        finally:
            with suppress(OSError):
                path.unlink()


@contextmanager
def temporary_folder(path: Path) -> Iterator[None]:
    """Make a private folder, named by `temporary_name`, and remove it when the block ends."""
    _remove_abandoned(path.parent)
    try:
        while True:
            path.mkdir(0o700, exist_ok=True)
            try:
                file = system.open_file(path / _LOCK_NAME, "a+b")
            except FileNotFoundError:
                continue
            with file:
                if _hold(file, path / _LOCK_NAME):
                    yield
                    return
    finally:
        _remove_folder(path)


def _hold(file: BinaryIO, path: Path) -> bool:
    """Lock a new file. Return False if another process has just removed it as abandoned."""
    try:
        return system.lock(file) and system.is_at(file, path)
    except OSError:
        return True  # Without locks, nothing is ever removed as abandoned.


def _remove_folder(path: Path) -> None:
    # Rename it first, so that a task that is still running cannot add files.
    with suppress(OSError):
        path = path.rename(path.with_suffix(".old"))
    shutil.rmtree(path, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208
            path = folder / match[0]
            with suppress(OSError):
                is_recent = time.time() - path.lstat().st_mtime < _OTHER_HOST_SECONDS
                if path.is_symlink() or (match[1] != _HOST and is_recent):
                    continue
                is_folder = path.is_dir()
                lock, mode = (path / _LOCK_NAME, "a+b") if is_folder else (path, "r+b")
                with system.open_file(lock, mode) as file:
                    if not system.lock(file):
                        continue
                    (_remove_folder if is_folder else Path.unlink)(path)
                if is_folder:
                    path.rmdir()  # Windows may keep a deleted file, and so its folder, while it is open.
