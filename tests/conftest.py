import json
import os
import signal
import sys
from pathlib import Path

import pyopencl as cl
import pytest
from hypothesis import HealthCheck, settings

from treeletcl import system
from treeletcl.opencl.device import build_program, resolve_queue

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), derandomize=False, max_examples=1000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits an ignored one.
    config.addinivalue_line("markers", "posix(what): needs something that Windows lacks, such as fork")


def pytest_runtest_setup(item):
    if sys.platform == "win32" and (mark := item.get_closest_marker("posix")):
        pytest.skip(f"needs {mark.args[0]}")


@pytest.fixture(scope="session")
def queue():
    """A queue on the device under test, which PYOPENCL_CTX selects."""
    return resolve_queue()


@pytest.fixture(scope="session")
def replaces_open_files(tmp_path_factory):
    """Whether the tests' file system can. Of those on Windows, NTFS can, and Wine's cannot."""
    folder = tmp_path_factory.mktemp("replacing")
    with system.open_file(folder / "old", "x+b"), system.open_file(folder / "new", "x+b") as new:
        try:
            system.replace(new, folder / "old", None)
        except PermissionError:
            assert sys.platform == "win32"
            return False
    return True


@pytest.fixture(scope="session")
def samples():
    """A folder of public sample files with a manifest. The project ships none, so it may be absent."""
    folder = Path(os.environ.get("TREELETCL_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))
    if not (folder / "manifest.jsonl").is_file():
        pytest.skip("no sample files; TREELETCL_SAMPLES names their folder")
    return folder


@pytest.fixture(scope="session")
def manifest(samples):
    """Each sample's figures from an independent reader, by file name."""
    rows = map(json.loads, (samples / "manifest.jsonl").read_text(encoding="utf-8").splitlines())
    return {row["file"]: row["truth"] for row in rows}


@pytest.fixture(scope="session")
def keep_busy(queue):
    """A call that leaves a kernel of some milliseconds running on `queue`. Drivers treat a gate otherwise."""
    source = """kernel void spin(global uint *word) {
        uint x = *word;
        for (uint i = 0; i < 1 << 21; i++) x = x * x + i;
        *word = x;
    }"""
    kernel, word = cl.Kernel(build_program(queue.context, source), "spin"), cl.Buffer(queue.context, 0, 4)

    def keep_busy():
        kernel(queue, (1,), None, word)
        queue.flush()

    return keep_busy
