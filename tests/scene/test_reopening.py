"""Cells that run again, in a real IPython shell. `.ci/notebook` tests the same in a browser."""

import subprocess
import sys

import pytest

CELLS = """
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
names = shell.user_ns

def run(cell):
    shell.run_cell(cell, store_history=True).raise_error()

run("import treeletcl as tcl")
BUILD = "tcl.build(tcl.Voxels([[0, 0, 0]]), 'a.tlt'); scene = tcl.open('a.tlt', writable=True)"
OPEN = "scene = tcl.open('a.tlt', writable=True)"
run(BUILD)
run(BUILD)
run("scene.set([[1, 0, 0]]); first = scene")
with pytest.raises(Exception, match="unsaved edits"):
    run(BUILD)
for count in 2, 3:
    run(OPEN)
    assert names["first"].closed and names["scene"].count() == count
    run("scene.set([[scene.count(), 0, 0]])")
with pytest.raises(Exception, match="already open for writing"):
    run(OPEN + "; other = tcl.open('a.tlt', writable=True)")

READ = "reader = tcl.open('a.tlt')"
run(READ)
run("kept = reader")
run(READ)
assert names["kept"].count() == 4 and not names["scene"].closed
"""


def test_a_cell_takes_over_from_an_earlier_writer_and_loses_no_edit(tmp_path):
    pytest.importorskip("IPython")
    script = (
        f"import os; os.environ['IPYTHONDIR'] = os.getcwd()\nimport sys; sys.path = {sys.path!r}\n{CELLS}"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
