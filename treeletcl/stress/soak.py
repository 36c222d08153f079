"""Using upload strategies at random for a long time, with several flushes in flight."""

import time
from collections.abc import Mapping

import numpy as np
import pyopencl as cl

from treeletcl.display.sizes import Size
from treeletcl.opencl.device import device_errors, resolve_queue
from treeletcl.pool import UPLOAD_STRATEGIES
from treeletcl.pool.slots import Slots
from treeletcl.pool.streams import StreamSpec
from treeletcl.stress.cases import Soak
from treeletcl.stress.checked import Rows, SeededPool
from treeletcl.stress.patterns import PATTERNS
from treeletcl.stress.results import StressReport
from treeletcl.stress.runs import Progress, Strategies, describe, layouts, named_strategies
from treeletcl.stress.trace import Trace


def run_soak(
    seconds: float,
    strategies: Strategies = UPLOAD_STRATEGIES,
    *,
    slot_bytes: Size = 4096,
    slot_count: int = 4096,
    streams: Mapping[str, StreamSpec] | None = None,
    kernels_store: bool = True,
    queue: cl.CommandQueue | None = None,
    progress: Progress = lambda stage, done, total: None,
) -> StressReport:
    """Share `seconds` among the strategies, in a pool of `streams` or of two streams of `slot_bytes`."""
    chosen, queue = named_strategies(strategies), resolve_queue(queue)
    like = Trace(slot_count, layouts([slot_bytes], streams)[0], (), kernels_store)
    if not seconds > 0:
        raise ValueError(f"a soak of {seconds} seconds tests nothing; give a positive time")
    soaks, share = [], seconds / len(chosen)
    with device_errors("running the soak"):
        for name, strategy in chosen.items():
            random, checked = np.random.default_rng(0), SeededPool(queue, strategy, like, Rows())
            flush_count = bytes_sent = wrong_bytes = 0
            start = time.perf_counter()
            with checked.pool as pool:
                while not flush_count or time.perf_counter() - start < share:
                    sent = _round(checked, random)
                    flush_count, bytes_sent = flush_count + len(sent), bytes_sent + sum(sent)
                    wrong_bytes += checked.wrong_bytes(checked.everything)
                    progress(name, round(1000 * (time.perf_counter() - start) / share), 1000)
                soaks.append(Soak(name, flush_count, bytes_sent, pool.device_bytes, wrong_bytes))
    return StressReport(describe(queue), soaks=tuple(soaks))


def _round(checked: SeededPool, random: np.random.Generator) -> list[int]:
    """Store from a kernel, then write and flush, never waiting. Return the bytes of each flush."""
    pool, streams, patterns = checked.pool, checked.streams, list(PATTERNS.values())

    def some_slots() -> Slots:
        count = int(max(1, pool.slot_count // 4) ** random.random())
        return patterns[random.integers(len(patterns))](random, pool.slot_count, count)

    if pool.kernels_store:
        checked.kernel_store(some_slots())
    sent = []
    for _ in range(8):
        slots = some_slots()
        checked.write(slots, random.permutation(streams)[: 1 + random.integers(len(streams))].tolist())
        budget = len(slots) * sum(pool.slot_bytes.values()) // 4
        sent += [pool.flush(budget=budget).bytes_sent for _ in range(random.integers(3))]
    return [*sent, checked.flush(checked.everything, wait=False)[0].bytes_sent]
