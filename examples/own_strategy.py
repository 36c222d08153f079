"""An upload strategy and an allocator of your own: fuzzed, and then timed beside the built-in ones.

From the command line: treeletcl stress --strategy auto --strategy examples/own_strategy.py:OneMap
"""

from treeletcl.stress import run_stress


class OneMap:
    """Maps the span from the lowest dirty slot to the highest, and stores the dirty ones."""

    def upload(self, upload):
        start, stop = upload.slots[0], upload.slots[-1] + 1
        for stream in upload.streams:
            size = stream.slot_bytes
            # With invalidate=True the clean slots in the span would be lost, as the fuzzer would show.
            array, event = upload.bus.map(stream.buffer, start * size, (stop - start) * size)
            upload.bus.wait(event)
            array.reshape(-1, size)[upload.slots - start] = stream.host[upload.slots]
            upload.bus.unmap(array)


class LastFreedFirst:
    """Hands out the slots that were freed last."""

    def __init__(self, slot_count):
        self.stack = list(range(slot_count))

    def allocate(self, count):
        self.stack, slots = self.stack[:-count], self.stack[-count:]
        return slots

    def free(self, slots):
        self.stack += slots.tolist()


if __name__ == "__main__":
    from treeletcl.testing import fuzz_pool

    fuzz_pool(upload=OneMap, allocator=LastFreedFirst, examples=20)
    print(run_stress(["auto", "ranges", OneMap], slot_bytes=[1024], dirty_counts=[64]).table())
