"""The stress test finds wrong bytes, reports what it ran, and says so through its exit status."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import treeletcl as tcl
from treeletcl.cli import app
from treeletcl.pool.strategies import MergedRanges
from treeletcl.stress import PATTERNS, run_soak, run_stress

SMALL = {"slot_bytes": [64], "dirty_counts": [12], "repeats": 2}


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
    report = run_stress(**SMALL, trace=[[70, 3, 4], [], [5]], queue=queue)
    assert report.wrong_bytes == 0
    assert list(report.grid()) == [*((pattern, 64, 12) for pattern in PATTERNS), ("trace", 64, 3)]
    assert all(tuple(cases) == tcl.UPLOAD_STRATEGIES for cases in report.grid().values())
    strided = report.grid()["strided", 64, 12]
    assert (strided["ranges"].range_count, strided["ranges"].command_count) == (12, 24)
    report.save_plot(tmp_path / "plot.png")
    assert len(Image.open(tmp_path / "plot.png").getcolors(1 << 20)) > 50


def test_each_wrong_byte_is_counted_once(queue):
    report = run_stress([OneByteWrong], **SMALL, patterns=["random"], queue=queue)
    assert report.wrong_bytes == 3 * 12 * 2  # Flushes with the warm-up, slots, streams.
    assert "72 WRONG BYTES" in report.table()


def test_sending_clean_slots_is_wrong(queue):
    report = run_stress([SendsCleanSlots], **SMALL, patterns=["contiguous", "strided"], queue=queue)
    assert [bool(case.wrong_bytes) for case in report.cases] == [False, True]


def test_a_soak_tells_right_from_wrong(queue):
    report = run_soak(
        0.4, [*tcl.UPLOAD_STRATEGIES, SendsCleanSlots], slot_bytes=64, slot_count=256, queue=queue
    )
    assert [soak.strategy for soak in report.soaks if soak.wrong_bytes] == ["ranges'"]
    assert all(soak.bytes_sent for soak in report.soaks)


def run(*arguments):
    return CliRunner().invoke(app, ["stress", "--slot-bytes", "64", *map(str, arguments)])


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
        (("--pattern", "random", "--slot-bytes", "6"), "multiples of 4"),
        (("--plot", "plot.doc"), "ends in .png"),
        (("--soak", 1, "--plot", "plot.png"), "--soak takes"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message):
    error = run(*arguments).exception
    assert isinstance(error, ValueError)
    assert message in str(error)
