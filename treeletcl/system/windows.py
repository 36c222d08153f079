"""Files and memory on Windows. `posix` documents the functions."""

import ctypes
import errno
import msvcrt
import os
import struct
import sys
import threading
import weakref
from contextlib import nullcontext, suppress
from ctypes import byref
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

assert sys.platform == "win32"

_GENERIC_READ, _GENERIC_WRITE, _DELETE, _ADD_FILE = 0x8000_0000, 0x4000_0000, 0x1_0000, 2
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FLAG_OVERLAPPED, _FLAG_FOLDER = 0x4000_0000, 0x200_0000
_LOCK_EXCLUSIVE_NOW = 3
_RENAME_INFO_EX, _RENAME_REPLACE, _RENAME_POSIX = 22, 1, 2
_OWNER, _GROUP, _ACCESS_LIST = 1, 2, 4
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _END_OF_FILE, _IO_PENDING = 5, 32, 33, 38, 997

_LOCKED_BYTE = 1 << 62
"""A locked range cannot be read by others, so the writer's lock lies beyond any data."""

_writer_lock = threading.RLock()
"""Keeps reads off a writer's file while `_replace_closed` has closed it."""
_lost_lock: weakref.WeakSet[BinaryIO] = weakref.WeakSet()
"""Files whose writer lost its lock during `_replace_closed`."""


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", LPVOID), ("count", LPVOID), ("offset", ctypes.c_uint64), ("event", HANDLE))


def _function(library: str, name: str, *parameters: Any, result: Any = BOOL) -> Any:
    return ctypes.WINFUNCTYPE(result, *parameters, use_last_error=True)((name, ctypes.WinDLL(library)))


_create = _function(
    "kernel32", "CreateFileW", LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, result=HANDLE
)
_create_event = _function("kernel32", "CreateEventW", LPVOID, BOOL, BOOL, LPCWSTR, result=HANDLE)
_close = _function("kernel32", "CloseHandle", HANDLE)
_read = _function("kernel32", "ReadFile", HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_write = _function("kernel32", "WriteFile", HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_wait = _function("kernel32", "GetOverlappedResult", HANDLE, LPVOID, LPVOID, BOOL)
_lock = _function("kernel32", "LockFileEx", HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_unlock = _function("kernel32", "UnlockFileEx", HANDLE, DWORD, DWORD, DWORD, LPVOID)
_set_information = _function("kernel32", "SetFileInformationByHandle", HANDLE, ctypes.c_int, LPVOID, DWORD)
_memory_status = _function("kernel32", "GlobalMemoryStatusEx", LPVOID)
_get_security = _function("advapi32", "GetFileSecurityW", LPCWSTR, DWORD, LPVOID, DWORD, LPVOID)
_set_security = _function("advapi32", "SetFileSecurityW", LPCWSTR, DWORD, LPVOID)


class _Event:
    def __init__(self) -> None:
        self.handle, self._close = _create_event(None, True, False, None), _close

    def __del__(self) -> None:
        self._close(self.handle)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.event = _Event()


_thread = _PerThread()


def open_file(path: Path, mode: str, *, buffering: int = 0, permissions: int = 0o666) -> BinaryIO:
    """Python's own ``open`` forbids renames and deletes. A new file has its folder's permissions."""

    def opener(name: str, flags: int) -> int:
        is_reader = not flags & (os.O_WRONLY | os.O_RDWR)
        access = _GENERIC_READ if is_reader else _GENERIC_READ | _GENERIC_WRITE
        creation = (
            _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
        )
        # Windows runs one call at a time on a handle that is not overlapped.
        handle = _handle(name, access, creation, _FLAG_OVERLAPPED if is_reader else 0)
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    return cast(BinaryIO, open(path, mode, buffering, opener=opener))


def can_create_in(folder: Path) -> bool:
    """``os.access`` is true for any folder, and ``tempfile`` would then retry new names for hours."""
    try:
        _close(_handle(folder, _ADD_FILE, _OPEN_EXISTING, _FLAG_FOLDER))
    except OSError:
        return False
    return True


def lock(file: BinaryIO) -> bool:
    if _lock(_handle_of(file), _LOCK_EXCLUSIVE_NOW, 0, 1, 0, byref(_Overlapped(offset=_LOCKED_BYTE))):
        return True
    if ctypes.get_last_error() != _LOCK_VIOLATION:
        raise _last_error()
    return False


def unlock(file: BinaryIO) -> None:
    _unlock(_handle_of(file), 0, 1, 0, byref(_Overlapped(offset=_LOCKED_BYTE)))


def read(file: BinaryIO, out: memoryview, offset: int) -> int:
    with _writer_lock if file.writable() else nullcontext():
        return _transfer(_read, file, ctypes.addressof(ctypes.c_char.from_buffer(out)), len(out), offset)


def write(file: BinaryIO, data: memoryview, offset: int) -> int:
    return _transfer(_write, file, np.asarray(data).ctypes.data, len(data), offset)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def replace(file: BinaryIO, target: Path, locked: BinaryIO | None) -> None:
    """NTFS since Windows 10 replaces a file that is open, as POSIX does. FAT, shares and Wine do not."""
    if locked is not None and locked in _lost_lock:
        raise PermissionError(errno.EACCES, "another writer has had it meanwhile")
    if not _rename(file.name, target, _RENAME_INFO_EX, _RENAME_REPLACE | _RENAME_POSIX):
        try:
            _replace_closed(Path(file.name), target, locked)
        except OSError as error:
            if error.winerror not in (_ACCESS_DENIED, _SHARING_VIOLATION):
                raise
            cause = (
                "Windows refuses to replace it, as it does while the file is open elsewhere; close it there"
            )
            raise PermissionError(errno.EACCES, cause) from error


def memory_bytes() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX starts with its own size.
    _memory_status(status)
    return int(status[1])


def copy_access(original: Path, file: BinaryIO) -> bool:
    """Return whether the file has the same access list, which alone says who may read and write it."""
    for part in (_GROUP, _OWNER):
        if described := _security(original, part):
            _set_security(os.fspath(file.name), part, described)
    wanted = _security(original, _ACCESS_LIST)
    is_same = not wanted or wanted == _security(file.name, _ACCESS_LIST)
    return is_same or bool(_set_security(os.fspath(file.name), _ACCESS_LIST, wanted))


def _replace_closed(source: Path, target: Path, locked: BinaryIO | None) -> None:
    """Close the writer's own file for the rename. If that fails, reopen it under the same descriptor."""
    if locked is None:
        source.replace(target)
        return
    with _writer_lock, Path(os.devnull).open("rb") as nothing:
        before = _version(target)
        unlock(locked)
        os.dup2(nothing.fileno(), locked.fileno(), inheritable=False)
        try:
            source.replace(target)
        except OSError:
            # If another writer came in between, this one may only read, and its saves fail.
            _lost_lock.add(locked)
            with suppress(OSError), open_file(target, "rb") as again:
                os.dup2(again.fileno(), locked.fileno(), inheritable=False)
            with suppress(OSError), open_file(target, "r+b") as again:
                if lock(again) and _version(target) == before:
                    os.dup2(again.fileno(), locked.fileno(), inheritable=False)
                    _lost_lock.remove(locked)
            raise


def _version(path: Path) -> tuple[int, bytes]:
    """Every save changes the size of a scene file or its first bytes. Times lag on a share."""
    with open_file(path, "rb") as file:
        start = memoryview(bytearray(4096))
        return os.fstat(file.fileno()).st_size, bytes(start[: read(file, start, 0)])


def _rename(source: str | Path, target: Path, kind: int, flags: int) -> bool:
    name = os.fspath(target).encode("utf-16-le", "surrogatepass")
    information = struct.pack("IPI", flags, 0, len(name)) + name + bytes(4)  # FILE_RENAME_INFO
    handle = _handle(source, _DELETE, _OPEN_EXISTING, 0)
    try:
        return bool(_set_information(handle, kind, information, len(information)))
    finally:
        _close(handle)


def _transfer(call: Any, file: BinaryIO, address: int, size: int, offset: int) -> int:
    handle, count = _handle_of(file), DWORD()
    overlapped = byref(_Overlapped(offset=offset, event=_thread.event.handle))
    if call(handle, address, size, byref(count), overlapped):
        return count.value
    if ctypes.get_last_error() == _IO_PENDING and _wait(handle, overlapped, byref(count), True):
        return count.value
    if ctypes.get_last_error() != _END_OF_FILE:
        raise _last_error()
    return 0


def _security(path: str | Path, part: int) -> bytes:
    """Return a part of a file's security descriptor, or nothing where the file system keeps none."""
    size = DWORD()
    _get_security(os.fspath(path), part, None, 0, byref(size))
    described = ctypes.create_string_buffer(size.value)
    return described.raw if _get_security(os.fspath(path), part, described, size, byref(size)) else b""


def _handle(path: str | Path, access: int, creation: int, flags: int) -> int:
    handle: int = _create(os.fspath(path), access, _SHARE_ALL, None, creation, flags, None)
    if handle == HANDLE(-1).value:
        error = _last_error(os.fspath(path))
        if error.errno == errno.ENOENT:
            error.strerror = os.strerror(errno.ENOENT)  # As from Python's own open.
        raise error
    return handle


def _handle_of(file: BinaryIO) -> int:
    return msvcrt.get_osfhandle(file.fileno())


def _last_error(name: str | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code).rstrip(". \r\n"), name, code)
