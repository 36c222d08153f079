"""Uses the viewer in Chromium, against a JupyterLab on loopback, and checks the pixels on the page.

`.ci/notebook` installs what this needs. The one argument is a folder for screenshots.
"""

import io
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIRST, SECOND, SCRATCH = range(3)
SETUP = """
import gc, time
import numpy as np
import treeletcl as tcl

def slowly(count):
    x, y = np.mgrid[:64, :64].reshape(2, -1)
    for z in range(count):
        time.sleep(0.5)
        yield tcl.Voxels(np.c_[x, y, np.full_like(x, z)], color=np.tile(np.uint8([40, 170, 40]), (4096, 1)))

def paint_green():
    scene.paint(tcl.Box((-99, -99, -99), (99, 99, 99)), color=(40, 170, 40))

def pool_count():
    return sum(type(each) is tcl.SlotPool for each in gc.get_objects())
"""
OPEN = """scene = tcl.open("lawn.tlt", writable={})
viewer = tcl.Viewer(scene, samples=1, background=(225, 230, 240))
viewer"""
RUN_CELL = """async ([index, source]) => {
    const notebook = jupyterapp.shell.currentWidget.content, cell = notebook.widgets[index];
    document.activeElement.blur();
    cell.model.sharedModel.setSource(source);
    notebook.activeCellIndex = index;
    await jupyterapp.commands.execute("notebook:run-cell");
    return cell.model.outputs.toJSON();
}"""


def until(condition, what, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return result


@contextmanager
def jupyterlab(folder):
    """Yield the address of a notebook with three cells, on a server that contacts nothing."""
    cell = {"cell_type": "code", "source": "", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = {
        "cells": [cell | {"id": name} for name in ("first", "second", "scratch")],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    }
    (folder / "test.ipynb").write_text(json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 5}))
    settings = folder / ".settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text(json.dumps({"fetchNews": "false", "checkForUpdates": False}))
    (folder / ".home/labconfig").mkdir(parents=True)
    (folder / ".home/labconfig/page_config.json").write_text(json.dumps({"buildCheck": False}))
    homes = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_WORKSPACES_DIR IPYTHONDIR"
    environment = os.environ | dict.fromkeys(homes.split(), str(folder / ".home"))
    environment["JUPYTERLAB_SETTINGS_DIR"] = str(folder / ".settings")
    environment["JUPYTER_TOKEN"] = token = secrets.token_hex()
    options = (
        "--no-browser --ip=127.0.0.1 --port=0 --log-level=ERROR --expose-app-in-browser "
        "--LabApp.news_url=None --LabApp.extension_manager=readonly "
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"
    )
    command = [sys.executable, "-m", "jupyterlab", *options.split(), *["--allow-root"] * IS_ROOT]
    with subprocess.Popen(command, cwd=folder, env=environment) as server:
        try:
            record = folder / f".home/jpserver-{server.pid}.json"
            port = json.loads(until(lambda: record.exists() and record.read_text(), "the server", 60))["port"]
            yield f"http://127.0.0.1:{port}/lab/tree/test.ipynb?token={token}"
        finally:
            server.terminate()


class Lab:
    """The notebook on a page."""

    def __init__(self, page, screenshots):
        self.page, self._screenshots = page, screenshots
        is_ready = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        page.wait_for_function(is_ready, timeout=60_000)

    def run(self, source, cell=SCRATCH):
        """Run code in a cell, and return what it printed."""
        outputs = self.page.evaluate(RUN_CELL, [cell, source])
        assert not any(each["output_type"] == "error" or each.get("name") == "stderr" for each in outputs), (
            outputs
        )
        return "".join(each.get("text", "") for each in outputs).strip()

    def holds(self, expression):
        """Wait until something is true in the kernel."""
        until(lambda: self.run(f"print({expression})") == "True", expression)

    def view(self, cell=FIRST):
        return self.page.locator(".jp-CodeCell").nth(cell).locator("img.renderview-view")

    def pixels(self, cell=FIRST):
        return np.asarray(Image.open(io.BytesIO(self.view(cell).screenshot())).convert("RGB"), np.int16)

    def shows(self, test, what, cell=FIRST):
        """Wait until the pixels of a cell's view pass a test."""
        until(lambda: test(self.pixels(cell)), what)

    def click(self, x=0.5, y=0.5, cell=FIRST):
        box = self.view(cell).bounding_box()
        self.view(cell).click(position={"x": x * box["width"], "y": y * box["height"]})
        self.page.locator(".renderview-wrapper.has-focus").wait_for()
        time.sleep(0.3)  # The canvas takes the focus once more after 250 ms.

    def record(self, name):
        self.page.screenshot(path=self._screenshots / f"{name}.png")
        print(f"{time.strftime('%X')} {name}", flush=True)


def share(pixels, channel):
    """The share of the pixels that are clearly red (0) or green (1)."""
    return (pixels[..., channel] - np.delete(pixels, channel, axis=2).max(axis=2) > 40).mean()


def has_lawn(pixels):
    return share(pixels, 1) > 0.1


def has_ball(pixels):
    return share(pixels[50:], 0) > 0.005


def has_message(pixels):
    middle = pixels[len(pixels) // 2 - 25 : len(pixels) // 2 + 25]
    return pixels.mean() < 100 and (middle.min(axis=2) > 200).sum() > 100


def label_width(pixels):
    """The width of the dark label in the top left corner."""
    return (pixels[10, :300].max(axis=1) < 130).sum()


def check_progress(lab):
    lab.run(SETUP)
    bar = lab.page.locator(".jp-OutputArea-output", has_text="━")
    lab.page.evaluate(
        f"cell => {{ window.running = ({RUN_CELL})(cell) }}", [SCRATCH, 'tcl.build(slowly(6), "lawn.tlt");']
    )
    bar.wait_for()
    lab.record("progress")
    lab.page.evaluate("running")
    assert not bar.count(), "the bar goes when the call ends"
    short = 'tcl.open("lawn.tlt").save_copy("copy.tlt")'
    lab.run(short)  # The first call may have to compile.
    assert lab.page.evaluate(RUN_CELL, [SCRATCH, short]) == [], "a short call is silent"


def check_first_picture(lab):
    lab.run(OPEN.format(True), FIRST)
    lab.shows(has_lawn, "a picture")
    view, cell = lab.view().bounding_box(), lab.page.locator(".jp-CodeCell").first.bounding_box()
    assert view["x"] + view["width"] <= cell["x"] + cell["width"], "the view fits the page"
    lab.shows(lambda pixels: abs(np.divide(*pixels.shape[:2]) - 9 / 16) < 0.01, "the view's shape")
    lab.holds("viewer.frame.complete and viewer.frame.size == viewer.canvas.get_physical_size()")
    assert (lab.pixels().max(axis=2) < 110).mean() < 0.03, "the panels are small"
    lab.record("first-picture")


def check_following(lab):
    lab.run("home = viewer.controls.camera; viewer.controls.camera = tcl.Camera((0, 0, 50), (0, -9, 60))")
    lab.shows(lambda pixels: share(pixels, 1) == 0, "the sky")
    lab.run("viewer.controls.camera = home")
    lab.shows(has_lawn, "the lawn again")
    saved = label_width(lab.pixels())
    lab.run("scene.fill(tcl.Sphere((32, 32, 8), 8), color=(220, 30, 30))")
    lab.shows(lambda pixels: has_ball(pixels) and label_width(pixels) > saved + 20, "a cell's edit")
    lab.record("edited")
    lab.run("scene.save()")
    lab.shows(lambda pixels: abs(label_width(pixels) - saved) < 5, "a cell's save")
    lab.run("paint_green(); scene.save()")
    lab.shows(lambda pixels: not has_ball(pixels), "the ball to go")


def check_input(lab):
    keys = lab.page.keyboard
    lab.run("viewer.brush.tool, viewer.brush.radius = 'build', 8")
    lab.click()
    assert lab.run("print(scene.modified)") == "False", "the click that gives the focus doesn't edit"
    lab.click()
    lab.click()
    lab.shows(has_ball, "a ball from the second click")
    for chord, is_there in ("Control+z", False), ("Control+Shift+Z", True):
        keys.press(chord)
        lab.shows(lambda pixels, is_there=is_there: has_ball(pixels) == is_there, chord)
    keys.press("h")
    lab.shows(lambda pixels: (pixels.max(axis=2) < 110).mean() > 0.1, "the help")
    lab.record("help")
    keys.press("h")
    keys.press("Control+s")
    lab.holds("not scene.modified")

    lab.click()
    keys.down("s")
    until(lambda: share(lab.pixels(), 1) < 0.1, "a flight")
    lab.page.evaluate("document.activeElement.blur()")  # The pointer stays, and the release goes elsewhere.
    keys.up("s")
    lab.holds("not viewer.controls.is_flying")
    lab.run("viewer.controls.camera = home")
    lab.click()
    keys.press("Escape")
    lab.shows(has_ball, "the view to outlast Escape")


def check_second_viewer(lab):
    lab.run("paint_green()")
    lab.run("other = tcl.Viewer(scene, (400, 225), samples=1); other.brush.radius = 8; other", SECOND)
    lab.shows(has_lawn, "a second view", SECOND)
    lab.shows(lambda pixels: has_lawn(pixels) and not has_ball(pixels), "a bare lawn")
    lab.click(cell=SECOND)
    lab.page.keyboard.press("3")
    lab.click(cell=SECOND)
    lab.shows(has_ball, "the second viewer's edit in the first")
    lab.record("two-viewers")


def check_messages(lab):
    lab.run(
        "def fail(camera): raise tcl.DeviceError('The device is out of memory')\nother.renderer.step = fail"
    )
    lab.run("other.controls.camera = home")
    lab.shows(has_message, "an error", SECOND)
    lab.record("error")
    lab.run("del other.renderer.step; other.controls.camera = home.orbit(20, 0)")
    lab.shows(has_lawn, "the view to recover", SECOND)
    assert lab.run("print(scene.modified)") == "True"
    lab.run(OPEN.format(True), FIRST)
    lab.shows(has_ball, "the unsaved edit after the cell ran again")
    lab.shows(has_message, "word of the closed scene", SECOND)
    lab.record("closed")


def check_running_again(lab):
    lab.run("tcl.Viewer(scene, (400, 225), samples=1)", SECOND)
    lab.run("", SECOND)
    counts = []
    for writable in True, True, False, False, False:
        lab.run(OPEN.format(writable), FIRST)
        lab.shows(has_ball, "a picture after each run")
        counts.append(lab.run("print(pool_count())"))
    assert len(set(counts)) == 1, f"pools pile up: {counts}"
    lab.record("run-again")


def check_running_all(lab):
    lab.run("viewer = tcl.Viewer(scene, samples=1)", FIRST)
    lab.run("viewer", SECOND)
    lab.shows(has_ball, "a view in another cell than its own", SECOND)
    lab.run("viewer = tcl.Viewer(scene, samples=1)", FIRST)
    lab.shows(has_message, "word that the view was replaced", SECOND)
    lab.run(OPEN.format(True), FIRST)
    lab.run("", SECOND)
    lab.run("paint_green()")
    lab.shows(lambda pixels: has_lawn(pixels) and not has_ball(pixels), "a bare lawn")
    for _ in range(2):
        lab.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
    lab.run("scene.fill(tcl.Sphere((32, 32, 8), 8), color=(220, 30, 30))")
    lab.shows(has_ball, "a live view after running all cells")


def check_log(lab):
    """What a kernel prints outside any cell, such as an error in a callback, goes to the log console."""
    lab.page.evaluate("jupyterapp.commands.execute('logconsole:open').then(() => {})")
    lab.page.locator(".jp-LogConsolePanel").wait_for()
    time.sleep(0.5)
    entries = lab.page.locator(".jp-LogConsolePanel .jp-OutputArea-output").all_inner_texts()
    assert not entries, "\n".join(entries)


def main(screenshots):
    screenshots.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyterlab(Path(folder)) as address,
        sync_playwright() as driver,
    ):
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS, chromium_sandbox=not IS_ROOT
        )
        page = browser.new_page(viewport={"width": 1200, "height": 1200})
        page.goto(address)
        lab = Lab(page, screenshots)
        try:
            check_progress(lab)
            check_first_picture(lab)
            check_following(lab)
            check_input(lab)
            check_second_viewer(lab)
            check_messages(lab)
            check_running_again(lab)
            check_running_all(lab)
            check_log(lab)
        finally:
            lab.record("last")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
