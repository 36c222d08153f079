"""Scattered uploads through the slot pool, beside the per-slot loop, PyTorch and the bus itself."""

import importlib.util
import os
import statistics
import time

import numpy as np
import pyopencl as cl

import treeletcl as tcl
from benchmarks.report import Table, publish
from treeletcl.opencl.device import is_cpu, resolve_queue
from treeletcl.pool.opencl import OpenCLBus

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
    from_arrays = ["write and flush", "fill", *torch_column, *["PyTorch, packed rows"] * len(torch_column)]
    peers = ["per-slot loop", "one pinned copy"]
    marked = Table(
        "`mark_dirty` and `flush`",
        "Microseconds until the device has the data, as the best of three medians. The slots are "
        "scattered at random in a pool of 65,536, with two streams of 4 KiB (1 KiB on the CPU). PyTorch "
        "runs `index_select` into pinned memory, a copy and `index_copy_`, at its best thread count and "
        "chunk size. The per-slot loop makes two non-blocking writes a slot. One pinned copy of as many "
        "bytes is the limit of the bus.",
        ["slots", "treeletcl", *torch_column, *peers, "% of the bus"],
    )
    written = Table(
        "`write` and `flush`, and `fill`",
        "The same, but the data starts in ordinary arrays, one row a slot. With packed rows, PyTorch "
        "copies them straight to pinned memory and keeps no host copy.",
        ["slots", *from_arrays, "per-slot loop"],
    )
    bus, loop = OpenCLBus(queue), per_slot_loop(queue, host)
    streams = dict.fromkeys(STREAMS, slot_bytes)
    with (
        tcl.SlotPool(slot_count, streams, queue) as pool,
        tcl.SlotPool(slot_count, streams, queue) as filling,
    ):
        filling.fill(filling.allocate(slot_count), lambda part, rows: [a.fill(0) for a in rows.values()])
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

            def fill(slots, given=rows):
                def produce(part, into):
                    for name in STREAMS:
                        into[name][:] = given[name][part]

                filling.fill(slots, produce).event.wait()

            limit = pinned_copy(bus, count * slot_bytes * len(STREAMS))
            uploads = mark, write, fill, loop, limit
            rounds = [[microseconds(upload, slot_count, count) for upload in uploads] for _ in range(3)]
            ours, ours_written, filled, looped, copied = np.min(rounds, axis=0).tolist()
            torch = pytorch_microseconds(host, list(rows.values())) if with_torch else ()
            marked.rows.append([f"{count:,}", ours, *torch[:1], looped, copied, 100 * copied / ours])
            written.rows.append([f"{count:,}", ours_written, filled, *torch, looped])
            for upload, target in ((write, pool), (fill, filling)):
                upload(slots := rng.choice(slot_count, count, replace=False))
                assert all(np.array_equal(target.read(slots, name), rows[name]) for name in STREAMS)
    bus.close()
    # Where memory is shared, a flush alone moves nothing, and there is no bus to compare it with.
    return [written] if pool.shares_memory else [marked, written]


def sending_table(queue):
    table = Table(
        "`stage` and `send`",
        "Loans of 8 KiB rows go to scattered slots of a pool of 512 MiB, with up to 64 MiB on loan or in "
        "flight. The rows are not filled, so the rate is that of the pool alone. Medians, with the time that "
        "each call takes on the host in microseconds.",
        ["rows a call", "stage", "send", "GB/s"],
        summary={"GB/s": "`stage` and `send` of 8 KiB rows: GB/s"},
    )
    with tcl.SlotPool(65_536, {"pages": 8192}, queue, staging_bytes=0) as pool:
        order = rng.permutation(pool.allocate(65_536))
        for count in (16, 128, 512):
            times, rates = [], []
            for parts in order.reshape(8, -1, count)[:, :64]:
                marks = [time.perf_counter()]
                loans = [pool.stage(count) for _ in parts]
                marks.append(time.perf_counter())
                reports = [pool.send(slots, staged) for slots, staged in zip(parts, loans, strict=True)]
                marks.append(time.perf_counter())
                reports[-1].event.wait()
                rates.append(parts.size * 8192 / (time.perf_counter() - marks[0]) / 1e9)
                times.append(np.diff(marks) / len(parts) * 1e6)
            table.rows.append([f"{count:,}", *np.median(times, axis=0), np.median(rates)])
    return table


def allocator_table(queue):
    table = Table(
        "Allocating and freeing slots",
        "Median microseconds for 4,096 slots at a time, in a pool whose free slots are scattered at "
        "random. Runs are single calls for 1 to 16 contiguous slots, in a pool full of such runs of which "
        "half are free.",
        ["slots", "free slots", "allocate", "free", "allocate a run", "free a run"],
        summary={"allocate": "`allocate` of 4,096 scattered slots, in pools 50 to 99.8% full: microseconds"},
    )
    for slot_count, free_count in ((20_000, 4096), (2_000_000, 4096), (2_000_000, 1_000_000)):
        with tcl.SlotPool(slot_count, {"word": 4}, queue) as pool:
            order = rng.permutation(pool.allocate(slot_count))
            pool.free(order[:free_count])
            held, times = order[free_count:].copy(), []
            for _ in range(61):
                chosen = rng.choice(len(held), 4096, replace=False)
                held[chosen], seconds = exchange(pool, held[chosen], 4096)
                times.append(seconds)
        with tcl.SlotPool(slot_count, {"word": 4}, queue) as pool:
            edges = rng.integers(1, 17, slot_count // 9).cumsum()
            runs = np.split(pool.allocate(slot_count), edges[edges < slot_count])
            pool.free(np.concatenate(runs[::2]))
            run_times = [exchange(pool, run, len(run), contiguous=True)[1] for run in runs[1:400:2]]
        medians = np.r_[np.median(times, axis=0), np.median(run_times, axis=0)] * 1e6
        table.rows.append([f"{slot_count:,}", f"{free_count:,}", *medians])
    return table


def exchange(pool, slots, count, **options):
    """Free slots and allocate others. Return those, and the seconds to allocate and to free."""
    start = time.perf_counter()
    pool.free(slots)
    freed = time.perf_counter()
    slots = pool.allocate(count, **options)
    return slots, [time.perf_counter() - freed, freed - start]


def main():
    queue = resolve_queue()
    slot_bytes = 1024 if is_cpu(queue.device) else 4096
    tables = upload_tables(queue, 65_536, slot_bytes, (16, 1024, 16_384))
    publish("uploads", [*tables, sending_table(queue), allocator_table(queue)], queue.device)


if __name__ == "__main__":
    main()
