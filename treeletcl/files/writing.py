"""The one way to write a file: it appears whole or not at all, and replaces only a file of its own kind."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from treeletcl import system
from treeletcl.errors import SceneFileError
from treeletcl.files.temporary import temporary_file

StrPath = str | os.PathLike[str]

_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Kind:
    """The existing files that a write may replace. An empty file always counts as one.

    `name` completes "it is not ...". `matches` is given the file, open at its start.
    """

    name: str
    matches: Callable[[BinaryIO], bool]
    remedy: str = "delete it first, or name another file"
    has_writers: bool = False
    """True for scenes: one that a writer has locked is not replaced, and refusals are `SceneFileError`s."""


def marked(name: str, *marks: bytes, remedy: str = Kind.remedy) -> Kind:
    """Return the kind of file that has any of `marks` in its first 4 KiB."""
    return Kind(name, lambda file: any(map(file.read(_HEAD_BYTES).__contains__, marks)), remedy)


ANY_FILE = Kind("a file", lambda file: True)
"""For when the user has asked to overwrite."""


def check_replaceable(path: StrPath, may_replace: Kind) -> None:
    """Raise if `atomic_write` would refuse `path`. Call it before long work.

    A file of another kind is a `ValueError`. Links are followed.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    try:
        target.lstat()  # On Windows, this is what refuses a name such as "why?".
    except FileNotFoundError:
        return
    if not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    if target.stat().st_size and may_replace is not ANY_FILE:
        with target.open("rb") as file:
            if not may_replace.matches(file):
                raise ValueError(f"{path} exists and is not {may_replace.name}; {may_replace.remedy}")
    if system.is_read_only(target):
        refusal = SceneFileError if may_replace.has_writers else PermissionError
        raise refusal(f"{path} exists and is read-only; make it writable, or name another file")


@contextmanager
def atomic_write(path: StrPath, may_replace: Kind) -> Iterator[BinaryIO]:
    """Yield a new file, open to read and write, that durably takes the name `path` if the block succeeds.

    It keeps the owner, group, mode and extended attributes of a file that it replaces, as far as this user
    may. On any failure that file stays as it was, and nothing is left behind.
    """
    target = Path(os.path.realpath(path))
    with ExitStack() as locks:

        def guard() -> BinaryIO | None:
            check_replaceable(path, may_replace)
            locks.close()
            if may_replace.has_writers and target.exists():
                # A file system without locks has no writers either.
                with suppress(OSError):
                    locked = locks.enter_context(open_locked(target))
                    locks.callback(system.unlock, locked)
                    return locked
            return None

        guard()
        with _replacement(path, target, keep_owner=False) as (file, rename):
            yield file
            system.sync(file)
            locked = guard()  # Check again: another file may have appeared.
            try:
                rename(locked)
            finally:
                system.unlock(file)


@contextmanager
def rewrite(target: Path, locked: BinaryIO) -> Iterator[BinaryIO]:
    """As `atomic_write`, for the writer that has `target` locked. The owner and group must be kept.

    The new file is locked before it has the name, and stays so through a duplicate of its descriptor.
    """
    with _replacement(target, target, keep_owner=True) as (file, rename):
        yield file
        system.sync(file)
        rename(locked)


def open_locked(path: Path) -> BinaryIO:
    """Open a scene file, unbuffered, as its one writer."""
    while True:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(system.open_file(path, "r+b"))
            try:
                is_locked = system.lock(file)
            except OSError as error:
                cause = f"its file system refuses the lock that keeps a second writer out ({error.strerror})"
                raise OSError(error.errno, f"{cause}; edit a copy on a local disk") from error
            if not is_locked:
                raise SceneFileError(f"{path} is already open for writing; close it there first")
            # The writer before may have replaced the file between our opening and locking it.
            if system.is_at(file, path):
                on_failure.pop_all()
                return file


@contextmanager
def _replacement(
    path: StrPath, target: Path, keep_owner: bool
) -> Iterator[tuple[BinaryIO, Callable[[BinaryIO | None], None]]]:
    """Yield a temporary file beside `target`, and a function that renames it to `target`."""
    with ExitStack() as stack:
        with _errors_naming(path):
            file = stack.enter_context(temporary_file(target.parent, 0o600 if target.exists() else 0o666))

        def copy_access() -> None:
            if target.exists() and not system.copy_access(target, file) and keep_owner:
                raise PermissionError(errno.EPERM, "it would lose its owner or group; ask its owner to do it")

        def rename(locked: BinaryIO | None) -> None:
            with _errors_naming(path):
                copy_access()
                system.replace(file, target, locked)

        copy_access()
        yield file, rename


@contextmanager
def _errors_naming(path: StrPath) -> Iterator[None]:
    """Make an `OSError` name the user's file, not the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
