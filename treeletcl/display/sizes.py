"""Byte counts, read from and written as text."""

import operator
import re

Size = int | str
"""A number of bytes, or a text such as ``"256 MiB"``."""

DEFAULT_UPLOAD_BUDGET = "32 MiB"
"""What a frame may upload: under a millisecond of a PCIe 5 bus."""

_PREFIXES = "kmgt"
_SIZE = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(i?))?(b?)\s*", re.IGNORECASE)


def parse_size(size: Size, name: str = "size") -> int:
    """Return `size` in bytes. KB, MB and GB count in 1000s; KiB, MiB, GiB and bare K, M, G in 1024s.

    >>> parse_size("1.5 KiB"), parse_size("2MB"), parse_size(64)
    (1536, 2000000, 64)
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if not match:
            raise ValueError(f"{name} is {size!r}; give a number of bytes or a text such as '256 MiB'")
        number, prefix, binary, unit = match.groups()
        power = _PREFIXES.index(prefix.lower()) + 1 if prefix else 0
        return int(float(number) * (1000 if unit and not binary else 1024) ** power)
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{name} must be an int or a text such as '256 MiB', not {type(size).__name__}")
    if size < 0:
        raise ValueError(f"{name} is {size}; it cannot be negative")
    return operator.index(size)


def format_size(byte_count: float) -> str:
    """Return a short text for people, such as ``"1.5 MiB"``."""
    power = min(max(int(byte_count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    unit = f"{_PREFIXES[power - 1].upper()}iB" if power else "B"
    return f"{byte_count / 1024**power:.4g} {unit}"


def parse_upload_budget(budget: Size, page_bytes: int) -> int:
    """Return the bytes that a frame may upload: none, or at least a page."""
    byte_count = parse_size(budget, "upload_budget")
    if 0 < byte_count < page_bytes:
        raise ValueError(
            f"upload_budget is {byte_count} bytes; the least that loads anything is {page_bytes}"
        )
    return byte_count
