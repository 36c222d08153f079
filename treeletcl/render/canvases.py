"""Choosing and making a viewer's canvas: a notebook's widget or a desktop's window."""

import ctypes
import importlib
import os
import sys
from typing import Any

from treeletcl.display.notebook import in_notebook
from treeletcl.errors import TreeletError

_QT_PACKAGES = (
    "libdbus-1-3 libegl1 libfontconfig1 libgl1 libglib2.0-0 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 "
    "libxcb-shape0 libxkbcommon-x11-0"
)


def uses_widget() -> bool:
    """Whether a new canvas is a notebook's widget. rendercanvas would draw in the terminal under SSH."""
    chosen = os.environ.get("RENDERCANVAS_BACKEND")
    return chosen == "anywidget" if chosen else in_notebook()


def default_size(is_widget: bool) -> tuple[int, int]:
    """Return the size of a view that was given none."""
    return (960, 540) if is_widget else (1280, 720)


def new_canvas(size: tuple[int, int], title: str) -> tuple[Any, Any]:
    """Return a canvas, and the loop that drives it."""
    backend = canvas_backend()
    return backend.RenderCanvas(size=size, title=title, max_fps=120, present_method="bitmap"), backend.loop


def canvas_backend() -> Any:
    """Return the module that has the `RenderCanvas` and the `loop` to use, or say what is missing."""
    try:
        if uses_widget():
            return importlib.import_module("treeletcl.render.widget")
        if "marimo" in sys.modules or os.environ.get("RENDERCANVAS_BACKEND"):
            return importlib.import_module("rendercanvas.auto")
        if sys.platform == "linux" and not any(map(os.environ.get, ("WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
            if not os.environ.get("DISPLAY"):
                raise TreeletError("There is no display for a window; `treeletcl render` needs none")
            # Qt aborts the process where its X11 plug-in lacks a library, and blames another.
            qt = importlib.import_module("PySide6.QtCore").QLibraryInfo
            ctypes.CDLL(f"{qt.path(qt.LibraryPath.PluginsPath)}/platforms/libqxcb.so")
        # Left to itself, rendercanvas prefers glfw, which needs a graphics driver.
        return importlib.import_module("rendercanvas.pyside6")
    except ModuleNotFoundError as error:
        raise TreeletError(f"The viewer needs: pip install 'treeletcl[view]' ({error})") from error
    except (ImportError, OSError) as error:
        raise TreeletError(
            f"The viewer can't load ({error}). On Debian: apt install {_QT_PACKAGES}"
        ) from error
