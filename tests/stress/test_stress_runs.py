"""The stress test finds wrong bytes, reports what it ran, and says so through its exit status."""

import json
import time

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import treeletcl as tcl
from treeletcl.cli import app
from treeletcl.pool.strategies import MergedRanges
from treeletcl.stress import PATTERNS, Trace, run_soak, run_stress, runs
from treeletcl.stress.trace import PoolCall

SMALL = {"slot_bytes": [64], "dirty_counts": [130], "repeats": 2}


class OneByteWrong:
    def upload(self, upload):
        for stream in upload.streams:
            for slot in upload.slots:
                row = stream.host[slot].copy()
                row[-1] ^= 0x10
                upload.bus.write(stream.buffer, slot * stream.slot_bytes, row)


class SendsCleanSlots(MergedRanges):
    def upload(self, upload):
        return super().upload(upload._replace(slots=np.arange(upload.slots[0], upload.slots[-1] + 1)))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("slot_count", "count"), [(4, 1), (40, 10), (9, 9), (4096, 1001)])
def test_a_pattern_picks_so_many_different_slots(pattern, slot_count, count):
    slots = PATTERNS[pattern](np.random.default_rng(0), slot_count, count)
    assert len(set(slots) & set(range(slot_count))) == len(slots) == count


def test_every_strategy_passes_and_is_reported(queue, tmp_path):
    report = run_stress(**SMALL, trace=[[700, 3, 4], [], [5]], queue=queue)
    assert report.wrong_bytes == 0
    cases = {(case.pattern, case.slot_bytes, case.dirty_count, case.strategy): case for case in report.cases}
    workloads = [*((pattern, 64, 130) for pattern in PATTERNS), ("trace", 64, 3)]
    assert list(cases) == [(*workload, name) for workload in workloads for name in tcl.UPLOAD_STRATEGIES]
    strided = cases["strided", 64, 130, "ranges"]
    assert (strided.range_count, strided.command_count) == (130, 260)
    report.save_plot(tmp_path / "plot.png")
    assert len(Image.open(tmp_path / "plot.png").getcolors(1 << 20)) > 50


def test_each_wrong_byte_is_counted_once(queue):
    report = run_stress([OneByteWrong], **SMALL, patterns=["random"], queue=queue)
    assert report.wrong_bytes == 3 * 130 * 2  # Flushes with the warm-up, slots, streams.
    assert "780 WRONG BYTES" in report.table()


def test_sending_clean_slots_is_wrong(queue):
    report = run_stress([SendsCleanSlots], **SMALL, patterns=["contiguous", "strided"], queue=queue)
    assert [bool(case.wrong_bytes) for case in report.cases] == [False, True]


@pytest.mark.parametrize("kernels_store", [True, False])
@pytest.mark.parametrize("lost", [0, 93, 149, 150 + 17])
def test_one_lost_flush_of_many_shows(queue, lost, kernels_store):
    class LosesOne(MergedRanges):
        calls = 0 if kernels_store else -1  # Without kernels, one flush gives the pool its first contents.

        def upload(self, upload):
            self.calls += 1
            return None if self.calls == lost + 1 else super().upload(upload)

    options = {"slot_bytes": [8], "patterns": [], "kernels_store": kernels_store, "repeats": 1}
    report = run_stress([LosesOne], **options, trace=[[1, 2]] * 150, queue=queue)
    assert report.cases[0].wrong_uploads == (lost % 150,)
    assert (report.passed, report.recommendation.leaders) == (False, ())
    assert f"upload {lost % 150}," in report.table()


def test_damage_to_a_slot_that_is_written_later_shows(queue):
    options = {"slot_bytes": [8], "patterns": [], "repeats": 1}
    report = run_stress([SendsCleanSlots], **options, trace=[[0, 1, 2], [0, 2], [1]], queue=queue)
    assert report.cases[0].wrong_uploads == (2,)


@pytest.mark.parametrize("kernels_store", [True, False])
def test_any_streams_and_bridged_gaps(queue, kernels_store):
    options = {"streams": {"a": 3, "b": np.dtype("u1,f4"), "c": 16}, "kernels_store": kernels_store}
    report = run_stress(["ranges", SendsCleanSlots], **SMALL, **options, patterns=["strided"], queue=queue)
    right, careless = report.cases
    assert (right.layout, right.wrong_bytes) == ("3 B + 5 B + 16 B", 0)
    assert bool(careless.wrong_bytes) == kernels_store
    assert bool(careless.gap_bytes) or kernels_store
    assert not run_soak(0.01, ["ranges"], slot_count=64, **options, queue=queue).wrong_bytes


def test_the_time_starts_at_the_first_write(queue, monkeypatch):
    write = tcl.SlotPool.write
    monkeypatch.setattr(tcl.SlotPool, "write", lambda *a, **k: (time.sleep(0.002), write(*a, **k)))
    slots = np.arange(2)
    calls = *[PoolCall("write", slots, ("a",))] * 3, PoolCall("flush", slots)
    (case,) = run_stress(["auto"], trace=Trace(2, {"a": 4}, calls), repeats=1, queue=queue).cases
    assert case.total.value > case.write_seconds >= 0.006


def test_uploads_beside_a_kernel(queue):
    report = run_stress(["auto"], **SMALL, patterns=["random"], beside_kernel=0.0005, queue=queue)
    assert report.passed
    assert report.cases[0].kernel_slowdown.value > 0
    assert "0.5 ms kernel" in report.table()


def test_pools_that_dont_fit_together_take_turns(queue, monkeypatch):
    monkeypatch.setattr(runs, "_MEMORY_SHARE", 0)
    report = run_stress(["auto", OneByteWrong], **SMALL, patterns=["random"], queue=queue)
    assert [case.wrong_bytes for case in report.cases] == [0, 4 * 130 * 2]  # Each turn warms up.


def test_a_soak_tells_right_from_wrong(queue):
    report = run_soak(
        0.4, [*tcl.UPLOAD_STRATEGIES, SendsCleanSlots], slot_bytes=64, slot_count=256, queue=queue
    )
    assert [soak.strategy for soak in report.soaks if soak.wrong_bytes] == ["ranges'"]
    assert all(soak.bytes_sent for soak in report.soaks)


def run(*arguments):
    return CliRunner().invoke(app, ["stress", "--slot-bytes", "64", "--repeats", "6", *map(str, arguments)])


def test_the_command_records_a_scene_and_writes_its_files(tmp_path):
    coords = np.random.default_rng(0).integers(0, 128, (60_000, 3))
    tcl.build(
        tcl.Voxels(coords, color=coords.astype(np.uint8)), scene := tmp_path / "scene.tlt", treelet_bytes=1024
    )
    files = "-o", tmp_path / "report.json", "--plot", tmp_path / "plot.png"
    result = run("--scene", scene, "--pattern", "trace", "--strategy", "auto", "--json", *files)
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert [(case["pattern"], case["wrong_bytes"]) for case in report["cases"]] == [("trace", 0)]
    assert Image.open(tmp_path / "plot.png").format == "PNG"
    assert 0 < report["policies"][0]["optimal_load_count"] <= report["policies"][0]["load_count"]


class Sleeps(MergedRanges):
    def upload(self, upload):
        time.sleep(0.1)
        return super().upload(upload)


def test_the_command_replays_a_file_and_gates_on_a_baseline(tmp_path):
    slots = np.arange(2)
    Trace(2, {"a": 4}, (PoolCall("allocate", slots), PoolCall("fill", slots, ("a",)))).save(
        tmp_path / "a.trace"
    )
    command = ["stress", "--trace", str(tmp_path / "a.trace"), "--repeats", "6", "--strategy"]
    baseline = str(tmp_path / "before.json")
    assert CliRunner().invoke(app, [*command, "ranges", "-o", baseline]).exit_code == 0
    result = CliRunner().invoke(app, [*command, f"{__file__}:Sleeps", "--baseline", baseline])
    assert (result.exit_code, "SLOWER than the baseline: ranges." in result.stdout) == (1, True)


@pytest.mark.parametrize("mode", [("--pattern", "random", "--dirty", 4), ("--soak", 0.01)])
def test_the_command_fails_on_a_wrong_byte_of_a_users_strategy(mode):
    result = run("--strategy", f"{__file__}:OneByteWrong", *mode)
    assert (result.exit_code, "WRONG BYTES" in result.stdout) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--strategy", "fast", "--pattern", "random"), "choose from auto"),
        (("--strategy", f"{__file__}:Nothing"), "has no class Nothing"),
        (("--strategy", "no_such_module:Thing"), "cannot load"),
        (("--pattern", "zigzag"), "no pattern 'zigzag'"),
        (("--pattern", "random", "--slot-bytes", "0"), "no bytes"),
        (("--stream", "8"), "not both"),
        (("--trace", __file__), "its own slots and streams"),
        (("--trace", __file__, "--pattern", "random"), "not a treeletcl trace"),
        (("--baseline", __file__), "no baseline"),
        (("--baseline", "a.json", "-o", "a.json"), "would replace the baseline"),
        (("--eviction", f"{__file__}:Sleeps"), "with the method rank"),
        (("--pattern", "random", "--beside-kernel", "16"), "up to 0.5 s"),
        (("--plot", "plot.doc"), "ends in .png"),
        (("--soak", 1, "--plot", "plot.png"), "--soak takes"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message):
    error = run(*arguments).exception
    assert isinstance(error, ValueError)
    assert message in str(error)


def test_a_dirty_count_that_no_pool_could_hold_is_refused():
    with pytest.raises(ValueError, match="a dirty count may be up to"):
        run_stress(["auto"], dirty_counts=[10**12])
