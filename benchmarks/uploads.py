"""Scattered uploads through the slot pool, beside the per-slot loop, PyTorch and the bus itself."""

import importlib.util
import os
import statistics
import time

import numpy as np
import pyopencl as cl

import treeletcl as tcl
from benchmarks.report import Table, publish
from treeletcl.device import is_cpu, resolve_queue
from treeletcl.pool.opencl import OpenCLBus
from treeletcl.stress import run_stress

STREAMS = ("nodes", "attributes")
rng = np.random.default_rng(0)


def microseconds(upload, slot_count, count):
    """The median time of `upload`, each time on other slots, in random order."""
    times, end = [], time.perf_counter() + 0.06
    while len(times) < 5 or time.perf_counter() < end:
        slots = rng.choice(slot_count, count, replace=False)
        start = time.perf_counter()
        upload(slots)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e6


def per_slot_loop(queue, host):
    buffers = [cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, array.nbytes) for array in host]

    def upload(slots):
        events = [
            cl.enqueue_copy(queue, buffer, array[slot], dst_offset=slot * array.shape[1], is_blocking=False)
            for slot in slots.tolist()
            for buffer, array in zip(buffers, host, strict=True)
        ]
        events[-1].wait()

    return upload


def pinned_copy(bus, byte_count):
    buffer, array = bus.device_buffer(byte_count), bus.pinned_array(byte_count)
    return lambda slots: cl.enqueue_copy(bus.queue, buffer, array)


def pytorch_microseconds(host, rows):
    """PyTorch's best times over thread counts and chunkings: from a host copy, and from packed rows."""
    import torch

    slot_count, count = len(host[0]), len(rows[0])
    # Its copies run fastest on the widest elements.
    host, rows = ([torch.from_numpy(array).view(torch.complex128) for array in side] for side in (host, rows))
    device = [torch.empty_like(array, device="cuda") for array in host]
    pinned = [torch.empty_like(array).pin_memory() for array in rows]

    def upload(slots, packed, chunks):
        index = torch.from_numpy(slots)
        on_device = index.to("cuda", non_blocking=True)
        for whole, given, staging, target in zip(host, rows, pinned, device, strict=True):
            for part in chunks:
                where, into, to = (t if part is None else t[part] for t in (index, staging, on_device))
                if packed:
                    into.copy_(given if part is None else given[part])
                else:
                    torch.index_select(whole, 0, where, out=into)
                target.index_copy_(0, to, into.to("cuda", non_blocking=True))
        torch.cuda.synchronize()

    def best(packed):
        times = []
        quarters = [slice(count * i // 4, count * (i + 1) // 4) for i in range(4)]
        for threads in (1, 8, os.cpu_count()):
            torch.set_num_threads(threads)
            for chunks in ([None], quarters):
                times.append(microseconds(lambda s, c=chunks: upload(s, packed, c), slot_count, count))
        return min(times)

    return best(packed=False), best(packed=True)


def upload_tables(queue, slot_count, slot_bytes, counts):
    host = [rng.integers(0, 2**63, (slot_count, slot_bytes // 8)).view(np.uint8) for _ in STREAMS]
    with_torch = not is_cpu(queue.device) and importlib.util.find_spec("torch")
    torch_column = ["PyTorch"] if with_torch else []
    what = (
        f"{slot_count:,} slots, two streams of {slot_bytes // 1024} KiB, slots scattered at random, "
        "upload='auto'. Time until the device has the data: the best of three medians."
    )
    peers = ["per-slot loop", "one pinned copy"]
    marked = Table(
        "Uploads: mark_dirty and flush",
        f"{what} The data is already in the host copy. PyTorch runs index_select into pinned memory, a copy "
        "and index_copy_, at its best thread count and chunking. The per-slot loop is two non-blocking "
        "writes a slot. One contiguous pinned copy of as many bytes is the limit of the bus.",
        ["slots", "treeletcl", *torch_column, *peers, "% of the bus"],
        plot=["treeletcl", *torch_column, *peers],
        unit="microseconds",
    )
    written = Table(
        "Uploads: write and flush",
        f"{what} The data starts in ordinary arrays, one row a slot."
        + " PyTorch is as above; with packed rows it copies them to pinned memory and keeps no host copy."
        * len(torch_column),
        ["slots", "treeletcl", *torch_column, *["PyTorch, packed rows"] * len(torch_column), "per-slot loop"],
        plot=["treeletcl", *torch_column, "per-slot loop"],
        unit="microseconds",
    )
    bus, loop = OpenCLBus(queue), per_slot_loop(queue, host)
    with tcl.SlotPool(slot_count, dict.fromkeys(STREAMS, slot_bytes), queue) as pool:
        pool.write(pool.allocate(slot_count), **dict(zip(STREAMS, host, strict=True)))
        pool.flush()

        def mark(slots):
            pool.mark_dirty(slots)
            pool.flush().event.wait()

        for count in counts:
            rows = {name: array[:count].copy() for name, array in zip(STREAMS, host, strict=True)}

            def write(slots, rows=rows):
                pool.write(slots, **rows)
                pool.flush().event.wait()

            limit = pinned_copy(bus, count * slot_bytes * len(STREAMS))
            uploads = mark, write, loop, limit
            rounds = [[microseconds(upload, slot_count, count) for upload in uploads] for _ in range(3)]
            ours, ours_written, looped, copied = np.min(rounds, axis=0).tolist()
            torch = pytorch_microseconds(host, list(rows.values())) if with_torch else ()
            marked.rows.append([f"{count:,}", ours, *torch[:1], looped, copied, 100 * copied / ours])
            written.rows.append([f"{count:,}", ours_written, *torch, looped])
            write(slots := rng.choice(slot_count, count, replace=False))
            assert all(np.array_equal(pool.read(slots, name), rows[name]) for name in STREAMS)
    bus.close()
    # Where memory is shared, a flush alone moves nothing, and there is no bus to compare it with.
    return [written] if pool.shares_memory else [marked, written]


def auto_table(queue):
    table = Table(
        "Uploads: auto beside the best fixed strategy",
        "The default grid of `treeletcl stress`, the better of two passes. "
        "At each point, auto's time for write and flush, and for the "
        "flush alone, is divided by that of the fastest fixed strategy. Geometric means and worst cases.",
        ["pattern", "write and flush", "worst", "flush alone", "worst"],
    )
    # These never come near the best, and would take most of the run.
    slow = ["per_slot"] if queue.device.host_unified_memory else ["per_slot", "zero_copy", "mapped"]
    table.method += f" Left out as too slow: {', '.join(slow)}."
    names = [name for name in tcl.UPLOAD_STRATEGIES if name not in slow]
    grids = [run_stress(order, repeats=7, queue=queue).grid() for order in (names, names[::-1])]
    ratios = {}
    for point in grids[0]:
        runs = [[grid[point][name] for grid in grids] for name in names]
        assert not any(case.wrong_bytes for cases in runs for case in cases)
        times = [[(c.write_seconds + c.flush_seconds, c.flush_seconds) for c in cases] for cases in runs]
        auto, *fixed = np.min(times, axis=1)
        ratios.setdefault(point[0], []).append(auto / np.min(fixed, axis=0))
    for pattern, values in ratios.items():
        means, worst = np.exp(np.log(values).mean(axis=0)), np.max(values, axis=0)
        table.rows.append([pattern, means[0], worst[0], means[1], worst[1]])
    return table


def allocator_table(queue):
    table = Table(
        "Allocating and freeing slots",
        "10,000 slots at a time in a pool of 1,000,000 whose free slots are scattered at random. "
        "The best of three medians.",
        ["free slots", "allocate", "free"],
        unit="microseconds",
    )
    for free_count in (10_000, 500_000):
        with tcl.SlotPool(1_000_000, {"word": 4}, queue) as pool:
            order = rng.permutation(pool.allocate(1_000_000))
            pool.free(order[:free_count])
            held, times = order[free_count:].copy(), []
            for _ in range(3 * 21):
                chosen = rng.choice(len(held), 10_000, replace=False)
                slots = held[chosen]
                start = time.perf_counter()
                pool.free(slots)
                freed = time.perf_counter()
                slots = pool.allocate(10_000)
                times.append([time.perf_counter() - freed, freed - start])
                held[chosen] = slots
        table.rows.append(
            [f"{free_count:,}", *np.median(np.reshape(times, (3, -1, 2)), axis=1).min(axis=0) * 1e6]
        )
    return table


def main():
    queue = resolve_queue()
    slot_bytes = 1024 if is_cpu(queue.device) else 4096
    tables = upload_tables(queue, 65_536, slot_bytes, (16, 1024, 16_384))
    publish("uploads", [*tables, auto_table(queue), allocator_table(queue)], queue.device)


if __name__ == "__main__":
    main()
