import io
import sys
import time

import pytest

import treeletcl as tcl
from treeletcl.display import progress
from treeletcl.display.progress import progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("TREELETCL_PROGRESS", raising=False)


def test_a_long_call_draws_its_latest_stage_and_calls_inside_it_draw_nothing(hasty, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress_bar() as report, progress_bar() as inner:
        inner("hidden", 1, 2)
        for stage, done, shown in ("sorting", 1, "25%"), ("packing", 3, "75%"):
            report(stage, done, 4)
            while shown not in screen.getvalue():
                time.sleep(0.01)
            assert stage.capitalize() in screen.getvalue()
    assert "Hidden" not in screen.getvalue()
    assert sys.stderr is screen


@pytest.mark.parametrize("reason", ["short", "piped", "argument", "variable", "function"])
def test_silence(hasty, monkeypatch, reason):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO() if reason == "piped" else Terminal())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 60 if reason == "short" else 0)
    monkeypatch.setenv("TREELETCL_PROGRESS", "0" if reason == "variable" else "")
    reports = []
    with progress_bar({"argument": False, "function": lambda *r: reports.append(r)}.get(reason)) as report:
        report("packing", 1, 4)
        time.sleep(0.05)
    assert screen.getvalue() == ""
    assert reports == ([("packing", 1, 4)] if reason == "function" else [])


def test_calls_have_a_bar_by_default(hasty, monkeypatch, tmp_path):
    stages = []
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress._Bar, "report", lambda bar, stage, done, total: stages.append(stage.lower()))
    tcl.build(tcl.Voxels([[0, 0, 0]]), path := tmp_path / "one.tlt")
    with tcl.open(path, writable=True) as scene:
        scene.compact()
        tcl.export(scene, tmp_path / "one.ply")
    assert {"compacting", "exporting"} <= set(stages)
    with pytest.raises(TypeError, match="progress is 'yes'"):
        tcl.export(path, tmp_path / "one.ply", progress="yes")
