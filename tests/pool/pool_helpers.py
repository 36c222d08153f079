import numpy as np

from treeletcl import SlotPool

random = np.random.default_rng(1)


def rows(count, size=64):
    return random.integers(1, 256, (count, size), np.uint8)


def full_pool(queue, upload="auto", slot_count=32, streams=None, **options):
    pool = SlotPool(slot_count, streams or {"a": 64}, queue, upload, **options)
    pool.allocate(slot_count)
    return pool
