"""Fixed-size slots of device memory: allocation, dirty slots, and the fastest way to upload them."""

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
