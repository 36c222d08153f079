"""A device whose compiler gets the traversal wrong is not used."""

import functools
import os

import pytest

import treeletcl as tcl
from treeletcl.opencl import device
from treeletcl.scene import running, selection


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """No device has had its test trace, in this process or on disk."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(selection, "_problem", functools.cache(selection._problem.__wrapped__))


@pytest.fixture
def miscompiled(monkeypatch, untried):
    swap_axes = "#define tcl_make_ray(origin, direction) tcl_make_ray(origin, (direction).yyz)"
    wrong = f'#include "queries.h"\n{swap_axes}\n#include "ray_queries.cl"'
    monkeypatch.setattr(running, "kernel_source", lambda name: wrong)
    monkeypatch.setattr(running, "_layout", running._layout.__wrapped__)


@pytest.mark.usefixtures("miscompiled")
def test_a_device_that_traces_wrongly_is_refused_even_if_asked_for(world, queue, monkeypatch):
    with pytest.raises(tcl.DeviceError, match=r"is unusable: .*test trace"):
        tcl.open(world[0], queue=queue)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(device, "all_devices", lambda: [queue.device])
    with (
        tcl.open(world[0]) as scene,
        pytest.raises(tcl.DeviceError, match=r"No OpenCL device works.*test trace"),
    ):
        scene.cast((0, 0, 0), (1, 0, 0))


@pytest.mark.usefixtures("untried")
def test_the_next_device_is_chosen_instead(world, monkeypatch):
    if len(devices := device.all_devices()) < 2:
        pytest.skip("there is only one device")
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(selection, "_trace_problem", lambda each: "wrong" if each == devices[0] else None)
    assert [(each.chosen, each.problem) for each in tcl.list_devices()[:2]] == [
        (False, "wrong"),
        (True, None),
    ]
    with tcl.open(world[0]) as scene:
        assert scene.queue.device == devices[1]


@pytest.mark.usefixtures("untried")
def test_a_pass_is_remembered_until_the_compiler_is_given_something_else(queue, monkeypatch):
    assert selection._problem(queue.device) is None
    monkeypatch.setattr(selection, "_trace_problem", lambda each: "tried again")
    assert selection._problem.__wrapped__(queue.device) is None
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", os.environ.get("PYOPENCL_BUILD_OPTIONS", "") + " -DOTHER")
    assert selection._problem.__wrapped__(queue.device) == "tried again"
