"""Opening a scene again from a notebook, whose variables still hold the one that an earlier run opened."""

import gc
import weakref
from pathlib import Path
from typing import Protocol

from treeletcl.display.notebook import CellRun, current_run
from treeletcl.errors import SceneFileError
from treeletcl.files.writing import StrPath


class Writer(Protocol):
    """A writable `Scene`."""

    closed: bool

    @property
    def path(self) -> object: ...

    @property
    def modified(self) -> bool: ...

    def close(self) -> None: ...


_writers: weakref.WeakKeyDictionary[Writer, tuple[Path, CellRun]] = weakref.WeakKeyDictionary()
_last_runs: dict[str, CellRun] = {}
"""By cell, its latest run that opened a scene."""


def remember_writer(scene: Writer) -> None:
    """Note the cell that has opened a writable scene."""
    if run := current_run():
        _writers[scene] = Path(str(scene.path)).resolve(), run


def before_opening(path: StrPath, writable: bool) -> None:
    """Save and close the file's writer, if a new one follows it or the cell that opened it runs again."""
    if (run := current_run()) is None:
        return
    for scene, opened in _writers_of(path):
        if run.repeats(opened) or (writable and run.number != opened.number):
            scene.close()
    if run.repeats(_last_runs.get(run.cell, run)):
        gc.collect()  # A scene that earlier runs left behind keeps its pool until it is collected.
    _last_runs[run.cell] = run


def before_replacing(path: StrPath) -> None:
    """Close the file's writer if the cell that opened it runs again, or raise if it has unsaved edits."""
    run = current_run()
    for scene, opened in _writers_of(path):
        if run and run.repeats(opened):
            if scene.modified:
                raise SceneFileError(
                    f"{path} has unsaved edits, which replacing it would lose. Call the scene's save_copy "
                    "to keep them elsewhere, then its revert(), and run the cell again"
                )
            scene.close()


def _writers_of(path: StrPath) -> list[tuple[Writer, CellRun]]:
    return [
        (scene, opened)
        for scene, (target, opened) in list(_writers.items())
        if not scene.closed and target == Path(path).resolve()
    ]
