"""Every strategy passes the state machine, and the machine catches planted faults."""

import numpy as np
import pytest

from treeletcl import UPLOAD_STRATEGIES, PoolError
from treeletcl.pool import LowestFirst, merge_ranges
from treeletcl.testing import RuleBroken, fuzz_pool, pool_machine

TestAuto = pool_machine().TestCase


@pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
def test_on_the_stand_in(upload):
    fuzz_pool(upload, examples=20)


@pytest.mark.parametrize("upload", UPLOAD_STRATEGIES)
def test_on_the_device(upload, queue):
    fuzz_pool(upload, device=queue, examples=6)


class RangeOneShort:
    def upload(self, upload):
        for stream in upload.streams:
            for start, stop in merge_ranges(upload.slots):
                upload.bus.write(
                    stream.buffer, start * stream.slot_bytes, stream.host[start:][: max(1, stop - start - 1)]
                )


class UnwrittenGap:
    def upload(self, upload):
        start, stop = upload.slots[0], upload.slots[-1] + 1
        for stream in upload.streams:
            size = stream.slot_bytes
            array, event = upload.bus.map(stream.buffer, start * size, (stop - start) * size, invalidate=True)
            upload.bus.wait(event)
            array.reshape(-1, size)[upload.slots - start] = stream.host[upload.slots]
            upload.bus.unmap(array)


class BridgesOverKernelStores:
    def upload(self, upload):
        start, stop = upload.slots[0], upload.slots[-1] + 1
        for stream in upload.streams:
            upload.bus.write(stream.buffer, start * stream.slot_bytes, stream.host[start:stop])


class StagingReusedEarly:
    """Right within one flush; the next one overwrites rows that may still be on their way."""

    def __init__(self):
        self.staging = {}

    def upload(self, upload):
        for stream in upload.streams:
            staging = self.staging.setdefault(stream.name, np.empty_like(stream.host))
            for row, slot in enumerate(upload.slots):
                staging[row] = stream.host[slot]
                upload.bus.write(stream.buffer, slot * stream.slot_bytes, staging[row])


class SlotHandedOutTwice(LowestFirst):
    """Takes back one slot too many when it is given neighbours."""

    def free(self, slots):
        neighbours = len(slots) > 1 and slots[1] == slots[0] + 1
        super().free(np.union1d(slots, [max(slots[0] - 1, 0)]) if neighbours else slots)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ({"upload": RangeOneShort}, AssertionError, "in slot"),
        ({"upload": UnwrittenGap}, AssertionError, "dbdbdb"),
        ({"upload": BridgesOverKernelStores}, AssertionError, "in slot"),
        ({"upload": StagingReusedEarly}, RuleBroken, "changed before"),
        ({"allocator": SlotHandedOutTwice}, PoolError, "twice"),
    ],
    ids=lambda value: next(iter(value.values())).__name__ if isinstance(value, dict) else "",
)
def test_a_planted_fault_is_caught_and_shrunk(fault, error, message):
    with pytest.raises(error, match=message) as caught:
        fuzz_pool(**fault, examples=1000)
    lines = "\n".join(caught.value.__notes__).splitlines()
    plumbing = ("state.create", "state.teardown", "state.accounts_agree")
    steps = [line for line in lines if line.startswith("state.") and not line.startswith(plumbing)]
    # An example is generated with up to 50 steps.
    assert 1 <= len(steps) <= 7, steps


def test_an_allocator_that_breaks_past_a_word_of_slots_is_caught():
    class Wrapping(LowestFirst):
        def allocate(self, count):
            return super().allocate(count) % 256

    with pytest.raises(PoolError, match="allocator"):
        fuzz_pool(allocator=Wrapping, examples=1000)
