"""Whether the machines catch every planted fault, and no built-in class: ``python -m benchmarks.fuzzing``.

Each run has default settings, a new process and a new seed. It fails if a fault is missed, takes over 20 s
of CPU time to report, or if a built-in class is accused. All of it takes about an hour of CPU time.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from hypothesis.configuration import set_hypothesis_home_dir

import treeletcl as tcl
from benchmarks.report import Table, publish
from tests.fuzz.planted import FAULTS
from treeletcl.pool import LowestFirst
from treeletcl.testing import fuzz_cache, fuzz_fill, fuzz_pool

MOST_SECONDS = 20


class Lowest(LowestFirst):
    """The default allocator, under a name that the machines take for a user's."""


def fuzz_page_file() -> None:
    pages = np.random.default_rng().integers(0, 256, (20_000, 24), np.uint8)
    Path("pages").write_bytes(pages.tobytes())
    with tcl.PageFile("pages") as file:
        fuzz_cache(file, len(pages), {"a": 16, "b": 8}, expected={"a": pages[:, :16], "b": pages[:, 16:]})


BUILT_IN = {f"`{name}`": partial(fuzz_pool, name) for name in tcl.UPLOAD_STRATEGIES} | {
    "`LowestFirst`": partial(fuzz_pool, allocator=Lowest),
    "`fill` and `send`": fuzz_fill,
    "`PageFile` and `LeastRecentlyUsed`": fuzz_page_file,
}


def run(name: str) -> tuple[str, bool, float, int]:
    """Return whether the outcome is the right one, the CPU time, and the calls in the script."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        set_hypothesis_home_dir(folder)  # With no examples of earlier runs.
        started, is_right, script = time.process_time(), name in BUILT_IN, ""
        try:
            (BUILT_IN.get(name) or FAULTS[name].run)()
        except Exception as error:
            is_right = name in FAULTS and bool(re.search(FAULTS[name].message, str(error)))
            script = getattr(error, "script", "")
            if not is_right:
                print(name, repr(error), script, sep="\n", flush=True)
        return (
            name,
            is_right,
            time.process_time() - started,
            len(re.findall(r"^ +[^ #]", script, re.MULTILINE)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault-runs", type=int, default=20, help="for each fault")
    parser.add_argument("--built-in-runs", type=int, default=200, help="for each built-in class")
    parser.add_argument(
        "--minutes", type=float, default=np.inf, help="stop early, and report the runs so far"
    )
    arguments = parser.parse_args()
    counts = dict.fromkeys(FAULTS, arguments.fault_runs) | dict.fromkeys(BUILT_IN, arguments.built_in_runs)
    names = [name for turn in range(max(counts.values())) for name, count in counts.items() if turn < count]
    outcomes, end = defaultdict(list), time.monotonic() + 60 * arguments.minutes
    with multiprocessing.get_context("fork").Pool(os.cpu_count(), maxtasksperchild=1) as workers:
        for name, *outcome in workers.imap(run, names):
            outcomes[name].append(outcome)
            if time.monotonic() > end:
                break

    def row(label: str, chosen: list[str]) -> list[str | float]:
        is_right, seconds, lines = np.array([each for name in chosen for each in outcomes[name]]).T
        return [
            label,
            f"{is_right.sum():.0f} of {len(is_right)}",
            np.median(seconds),
            seconds.max(),
            lines.max(),
        ]

    faults = Table(
        "Planted faults",
        "The faults are in `tests/fuzz/planted.py`. Each run has default settings, a new seed and a new "
        "process. Times are CPU time up to the error, shrinking included.",
        ["faults in", "runs that caught it", "median s", "most s", "most lines in a script's body"],
    )
    for role in dict.fromkeys(fault.role for fault in FAULTS.values()):
        chosen = [name for name, fault in FAULTS.items() if fault.role == role]
        rare_count = sum(FAULTS[name].is_rare for name in chosen)
        faults.rows.append(
            row(f"{role}: {len(chosen)}, of which {rare_count} need a large or rare state", chosen)
        )
    correct = Table(
        "Built-in classes",
        "Runs as above, of classes with no known fault.",
        ["class", "runs that passed", "median s", "most s"],
        [row(name, [name])[:-1] for name in BUILT_IN if outcomes[name]],
        summary={"median s": "Fuzzing a built-in class, which has no known fault: s"},
    )
    publish("fuzzing", [faults, correct])
    wrong = [
        name
        for name, runs in outcomes.items()
        if not all(is_right and seconds <= MOST_SECONDS for is_right, seconds, _ in runs)
    ]
    sys.exit(f"wrong or slow: {', '.join(wrong)}" if wrong else None)


if __name__ == "__main__":
    main()
