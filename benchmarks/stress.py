"""Whether the stress test decides rightly, and how near `auto` comes to the best fixed strategy."""

import itertools
import multiprocessing
import time
from dataclasses import replace

import numpy as np

import treeletcl as tcl
from benchmarks.report import Table, publish
from treeletcl.opencl.device import resolve_queue
from treeletcl.pool.strategies import Auto, ZeroCopy
from treeletcl.stress import run_stress
from treeletcl.stress.cases import by_workload
from treeletcl.stress.verdicts import changes, recommend

RUNS = 20
WORKLOADS = {"slot_bytes": [4096], "dirty_counts": [16, 128], "patterns": ["random"]}
REPEATS = 30


def one_run(_=None):
    """Return the cases of the default strategy, of a twin, and of one made 25% slower."""
    queue = resolve_queue()
    default = ZeroCopy if queue.device.host_unified_memory else Auto
    usual = run_stress([default], **WORKLOADS, repeats=REPEATS // 2, queue=queue)
    delays = {case.dirty_count: 0.25 * np.mean(case.upload_seconds) for case in usual.cases}

    class Twin(default):
        name = "twin"

    class Slowed(default):
        name = "slowed"

        def upload(self, upload):
            end = time.perf_counter() + delays[len(upload.slots)]
            while time.perf_counter() < end:
                pass
            return super().upload(upload)

    return by_workload(run_stress([default, Twin, Slowed], **WORKLOADS, repeats=REPEATS, queue=queue).cases)


def fresh_runs():
    """Each in a new process, as in a user's CI. This must come before the first use of OpenCL."""
    multiprocessing.set_forkserver_preload(["benchmarks.stress"])
    with multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as workers:
        return workers.map(one_run, range(RUNS + 1), chunksize=1)


def decisions_table(runs):
    table = Table(
        "The stress test's verdicts",
        "Each run is a new process that times the strategy that `auto` picks, an identical twin, and a "
        "copy slowed by 25%, with 30 repeats of 16 and 128 random slots of 2 x 4 KiB. The baseline is the "
        "run before.",
        ["verdict", "runs", "lowest ratio", "median", "highest"],
        omit=["median"],
    )
    found = []
    for earlier, later in itertools.pairwise(runs):
        baseline = [next(iter(group.values())) for group in earlier]
        same, twin, slowed = zip(*(group.values() for group in later), strict=True)
        name, row = same[0].strategy, []
        for other in (twin, slowed):
            verdict = recommend(same + other)
            ratio = verdict.ratios[other[0].strategy].value / verdict.ratios[name].value
            (change,) = changes([replace(case, strategy=name) for case in other], baseline)
            row += [(len(verdict.leaders) == 1, ratio), (change.is_slower, change.ratio.value)]
        found.append(row)
    verdicts = [
        "Twin: called different",
        "Twin: fails the baseline",
        "25% slower: called different",
        "25% slower: fails the baseline",
    ]
    for verdict, (said, ratios) in zip(verdicts, np.transpose(found, (1, 2, 0)), strict=True):
        table.rows.append([verdict, f"{said.sum():.0f} of {len(said)}", *np.quantile(ratios, [0, 0.5, 1])])
    return table


def grid_report(queue):
    # These never come near the best, and would take most of the run.
    slow = ["per_slot"] if queue.device.host_unified_memory else ["per_slot", "zero_copy", "mapped"]
    return run_stress([name for name in tcl.UPLOAD_STRATEGIES if name not in slow], queue=queue)


def auto_table(report):
    names = dict.fromkeys(case.strategy for case in report.cases if case.strategy != "auto")
    table = Table(
        "`auto` beside the best fixed strategy",
        "The default grid of `treeletcl stress`. At each of its 48 points, auto's time from `write` until "
        "the device has the data, over that of the fastest fixed strategy: the median of the repeats' "
        f"ratios. The fixed strategies are {', '.join(names)}; the others are too slow to matter.",
        ["pattern", "geometric mean", "worst", "where"],
        summary={"worst": "`auto` at its worst in `treeletcl stress`: times the best fixed strategy's time"},
    )
    points = {}
    for point in by_workload(report.cases):
        auto = point["auto"]
        ratio = max(np.median(np.divide(auto.repeat_seconds, point[name].repeat_seconds)) for name in names)
        points.setdefault(auto.pattern, {})[f"{auto.dirty_count:,} slots of {auto.layout}"] = ratio
    for pattern, ratios in points.items():
        where = max(ratios, key=ratios.get)
        table.rows.append([pattern, np.exp(np.log(list(ratios.values())).mean()), ratios[where], where])
    return table


def main():
    tables, queue = [decisions_table(fresh_runs())], resolve_queue()
    if not queue.device.host_unified_memory:  # There `auto` has nothing to choose.
        tables.append(auto_table(grid_report(queue)))
    publish("stress", tables, queue.device)


if __name__ == "__main__":
    main()
