"""The counts that streaming keeps."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

Totals = defaultdict[str, Any]
"""Running counts, by their names in `SceneStats`."""


@dataclass(frozen=True)
class SceneStats:
    """What streaming has done since the scene was opened, and what it holds now. All 0 before any ray."""

    loads: int = 0
    evictions: int = 0
    bytes_uploaded: int = 0
    passes: int = 0
    kernel_seconds: float = 0.0
    """The device's time in tracing kernels, counted only on a queue with profiling enabled."""
    device_bytes: int = 0
    slot_count: int = 0
    resident_count: int = 0
