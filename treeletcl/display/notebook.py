"""What IPython tells about the notebook that this process serves, if any."""

import sys
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CellRun:
    """One run of a cell. `cell` is the cell's id, or its text where the front end sends no id."""

    cell: str
    number: int

    def repeats(self, earlier: "CellRun") -> bool:
        """Whether this is a later run of the same cell."""
        return self.cell == earlier.cell and self.number != earlier.number


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    return hasattr(_shell(), "kernel")


def current_run() -> CellRun | None:
    """Return the run of the cell that is executing, or None outside IPython."""
    if (shell := _shell()) is None:
        return None
    cell_id = getattr(shell, "parent_header", {}).get("metadata", {}).get("cellId")
    return CellRun(cell_id or shell.history_manager.input_hist_raw[-1], shell.execution_count)


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
