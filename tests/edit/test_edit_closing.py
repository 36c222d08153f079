"""What becomes of unsaved edits, for each way in which a scene's use can end."""

import gc
import subprocess
import sys
import warnings

import click
import pytest
from edit_models import build_empty, saved_contents

import treeletcl as tcl


@pytest.fixture
def path(tmp_path):
    return build_empty(tmp_path / "scene.tlt")


def leave(path, error):
    with tcl.open(path, writable=True) as scene:
        for x in range(4):
            scene.set([[x, 0, 0]])
        scene.undo()
        scene.erase([[9, 9, 9]])  # Changes nothing, so it isn't counted.
        raise error


@pytest.mark.parametrize("error", [SystemExit(), SystemExit(0), click.exceptions.Exit(0)], ids=repr)
def test_a_normal_exit_saves(path, error):
    with pytest.raises(type(error)):
        leave(path, error)
    assert len(saved_contents(path)) == 3


@pytest.mark.parametrize(
    "error", [KeyError(), KeyboardInterrupt(), SystemExit(1), SystemExit("no")], ids=repr
)
def test_an_error_drops_the_edits_and_says_how_many(path, error):
    saved = path.read_bytes()
    with pytest.raises(type(error)), pytest.warns(UserWarning, match="3 edits were not saved") as caught:
        leave(path, error)
    assert caught[0].filename == __file__
    assert path.read_bytes() == saved
    assert list(path.parent.iterdir()) == [path]


def test_the_warning_never_hides_the_error(path):
    with warnings.catch_warnings(action="error"), pytest.raises(KeyError, match="3 edits were not saved"):
        leave(path, KeyError())


def test_leaving_a_generator_saves(path):
    def steps():
        with tcl.open(path, writable=True) as scene:
            for x in range(9):
                scene.set([[x, 0, 0]])
                yield x

    for x in steps():
        if x == 1:
            break
    assert len(saved_contents(path)) == 2


def test_a_closed_scene_is_saved_and_takes_no_edits(path):
    scene = tcl.open(path, writable=True)
    scene.set([[1, 2, 3]])
    scene.close()
    assert list(saved_contents(path)) == [(1, 2, 3)]
    with pytest.raises(tcl.SceneError, match="closed"):
        scene.set([[1, 2, 4]])


def test_a_forgotten_scene_is_saved_and_unlocked(path):
    for x in range(2):
        tcl.open(path, writable=True).set([[x, 0, 0]])
    assert len(saved_contents(path)) == 2


@pytest.mark.posix("an open file to lose its name at once, unlike under Wine")
def test_a_forgotten_scene_that_cannot_be_saved_says_so(path):
    scenes = [tcl.open(path, writable=True)]
    scenes[0].set([[0, 0, 0]])
    path.unlink()
    with pytest.warns(UserWarning, match="1 edit was not saved.*deleted"):
        scenes.clear(), gc.collect()


@pytest.mark.parametrize(
    ("ending", "count", "said"),
    [
        ("pass", 40**3 - 1, ""),
        ("scene.revert()", 0, ""),
        pytest.param(
            "import os; os.fork() or sys.exit(); os.wait(); scene.revert()",
            0,
            "",
            marks=pytest.mark.posix("fork"),
        ),
        ("raise KeyError", 0, "2 edits were not saved"),
    ],
)
def test_a_program_that_ends_with_the_scene_open(path, ending, count, said):
    program = (
        "import sys, treeletcl as tcl; scene = tcl.open(sys.argv[1], writable=True); "
        f"scene.fill(tcl.Box((0, 0, 0), (40, 40, 40))); scene.erase([[5, 5, 5]]); {ending}"
    )
    errors = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True).stderr
    assert said in errors if said else not errors
    assert tcl.verify(path).voxel_count == count
