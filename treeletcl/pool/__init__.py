"""Fixed-size slots of device memory: allocation, dirty slots, and the fastest way to upload them.

Rows reach the device by one of two paths::

    write, map --> host copy --> dirty set --> flush: strategy.upload ---------+
                   (storage)     (dirty)       (flushing, strategies)          +--> Bus --> device buffers
    fill, stage -> a block of pinned memory -> send: strategy.upload_packed ---+
                   (packed, pinned)

The second needs no host copy. Where host and device share memory, the host copy is the device's buffer, and
`fill` produces rows straight into it. Every command goes through a `Bus`, which tests can replace.
"""

from treeletcl.pool.aligned import aligned_zeros
from treeletcl.pool.allocator import Allocator, LowestFirst
from treeletcl.pool.bus import Bus
from treeletcl.pool.pool import SlotPool
from treeletcl.pool.ranges import merge_ranges
from treeletcl.pool.staged import Staged
from treeletcl.pool.strategies import UPLOAD_STRATEGIES
from treeletcl.pool.upload import FlushReport, Upload, UploadStrategy, UploadStream

__all__ = [
    "UPLOAD_STRATEGIES",
    "Allocator",
    "Bus",
    "FlushReport",
    "LowestFirst",
    "SlotPool",
    "Staged",
    "Upload",
    "UploadStrategy",
    "UploadStream",
    "aligned_zeros",
    "merge_ranges",
]
