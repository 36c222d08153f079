"""Progress bars for long calls, in a terminal or a notebook."""

import contextvars
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from treeletcl.display.notebook import in_notebook

if TYPE_CHECKING:
    import rich.progress

Report = Callable[[str, int, int | None], None]
"""Takes a stage's name, the work done, and its total or None. Any thread may call it."""
ProgressOption = Report | Literal[False] | None
"""A call's `progress` argument: a function of the caller's, False for silence, or None for a bar."""

_DELAY_SECONDS, _REFRESH_SECONDS = 1.0, 0.2
_one_bar = threading.Lock()
"""Held by the call that has the bar. Nested and concurrent calls show none."""


@contextmanager
def progress_bar(progress: ProgressOption = None, stage: str = "Working") -> Iterator[Report]:
    """Yield the function that a long call reports to, given the call's `progress` argument.

    The bar appears after a second, named `stage` until the first report, and goes when the block ends.
    """
    if progress is not None and progress is not False and not callable(progress):
        raise TypeError(f"progress is {progress!r}; give a function, False for no bar, or None for a bar")
    if progress is not None or not _is_watched() or not _one_bar.acquire(blocking=False):
        yield progress or (lambda stage, done, total: None)
        return
    bar = _Bar(stage)
    try:
        bar.start()
        yield bar.report
    finally:
        _one_bar.release()
        bar.finish()


def _is_watched() -> bool:
    is_wanted = os.environ.get("TREELETCL_PROGRESS") != "0"
    return is_wanted and (in_notebook() or (sys.stderr is not None and sys.stderr.isatty()))


class _Bar(threading.Thread):
    """Draws the latest report, so that a report costs one assignment, and a short call imports nothing."""

    def __init__(self, stage: str) -> None:
        super().__init__(name="treeletcl-progress", daemon=True)
        self._latest: tuple[str, int, int | None] = stage, 0, None
        self._finished = threading.Event()
        self._caller = contextvars.copy_context()  # Tells Jupyter which cell owns the output.

    def report(self, stage: str, done: int, total: int | None) -> None:
        self._latest = stage, done, total

    def finish(self) -> None:
        self._finished.set()
        if self.is_alive():
            self.join()

    def run(self) -> None:
        if not self._finished.wait(_DELAY_SECONDS):
            self._caller.run(self._draw)

    def _draw(self) -> None:
        import rich.progress
        from rich.console import Console

        bar = rich.progress.Progress(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
        )
        stage = self._latest[0]
        task = bar.add_task(stage.capitalize(), total=None)
        with (_in_cell if in_notebook() else _on_terminal)(bar) as refresh:
            while True:
                latest, done, total = self._latest
                if latest != stage:
                    bar.remove_task(task)
                    stage, task = latest, bar.add_task(latest.capitalize(), total=None)
                bar.update(task, completed=done, total=total)
                refresh()
                if self._finished.wait(_REFRESH_SECONDS):
                    return


@contextmanager
def _on_terminal(bar: "rich.progress.Progress") -> Iterator[Callable[[], None]]:
    with bar:
        yield bar.refresh


@contextmanager
def _in_cell(bar: "rich.progress.Progress") -> Iterator[Callable[[], None]]:
    """Rich's own live display would need ipywidgets. Updating a plain output does not."""
    blank = {"text/plain": ""}
    output = importlib.import_module("IPython.display").display(blank, raw=True, display_id=True)
    try:
        yield lambda: output.update(bar.make_tasks_table(bar.tasks))
    finally:
        output.update(blank, raw=True)
