"""Finding the `cpu` extra, and reporting a runtime that does not load, each in a new process."""

import os
import shutil
import subprocess
import sys

import pytest

from treeletcl.opencl import runtimes

INTEL = runtimes._installed("intel-opencl-rt", *runtimes._INTEL_NAMES)
needs_intel = pytest.mark.skipif(not INTEL, reason="needs the cpu extra")
CHOOSE = """
from treeletcl.opencl.device import build_problem, default_context
(device,) = default_context().devices
print(device.platform.name, build_problem(device))
"""


def python(code, **environment):
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("OCL_ICD", "PYOPENCL"))
    }
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, env=inherited | environment, check=False)


@needs_intel
def test_the_extra_is_found_after_the_loader_has_started():
    start = "import contextlib, pyopencl\nwith contextlib.suppress(pyopencl.Error): pyopencl.get_platforms()"
    assert python(start + CHOOSE, PYOPENCL_CTX="intel").stdout == "Intel(R) OpenCL None\n"


@needs_intel
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="builds a library for Linux")
def test_an_older_tbb_is_worked_around_or_named(tmp_path):
    source = "int TBB_runtime_version(void) { return 2021; }"
    command = ["cc", "-shared", "-Wl,-soname,libtbb.so.12", "-o", tmp_path / "old.so", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    load = f"import ctypes; ctypes.CDLL({str(tmp_path / 'old.so')!r}, ctypes.RTLD_%s)"
    assert python(load % "LOCAL" + CHOOSE, PYOPENCL_CTX="intel").stdout == "Intel(R) OpenCL None\n"
    error = python(load % "GLOBAL" + CHOOSE, OCL_ICD_VENDORS=str(tmp_path)).stderr
    assert f"{INTEL} does not load: undefined symbol" in error
    assert "older libtbb.so.12" in error
    assert "treeletcl[cpu]" not in error


def test_a_broken_driver_is_named(tmp_path):
    (driver := tmp_path / "driver.dll").write_bytes(b"no library")
    (tmp_path / "driver.icd").write_text(f"{driver}\n")
    error = python(CHOOSE, OCL_ICD_VENDORS=str(tmp_path), PYOPENCL_CTX="maker").stderr
    assert f"The OpenCL runtime {driver} does not load: " in error
    assert "reinstall that driver" in error


@needs_intel
def test_devices_names_a_broken_driver_beside_one_that_works(tmp_path):
    (tmp_path / "driver.icd").write_text("missing.dll")
    result = python("from treeletcl.cli import app; app(['devices'])", OCL_ICD_VENDORS=str(tmp_path))
    assert (result.returncode, "(chosen)" in result.stdout) == (0, True)
    assert "missing.dll does not load" in result.stderr
