"""The counts that a cache keeps."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

Totals = defaultdict[str, Any]
"""Running counts, by their names in `CacheStats`."""


@dataclass(frozen=True)
class CacheStats:
    """What a cache or a scene has done since it was opened, and what it holds now."""

    loads: int = 0
    evictions: int = 0
    bytes_uploaded: int = 0
    passes: int = 0
    kernel_seconds: float = 0.0
    """The device's time in the kernels that use pages, counted only on a queue with profiling enabled."""
    device_bytes: int = 0
    slot_count: int = 0
    resident_count: int = 0


SceneStats = CacheStats


@dataclass(frozen=True)
class UpdateReport:
    """What one `PageCache.update` found and did, in pages."""

    requested_count: int
    """Missing pages that kernels asked for since the update before."""
    loaded_count: int
    pending_count: int
    """Pages that are being read, or that wait for their turn or for a slot."""
