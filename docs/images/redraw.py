"""Redraw the manual's pictures: ``python docs/images/redraw.py``. All scenes are generated."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import treeletcl as tcl

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
SHADINGS = ["lit", "unlit", "normal", "depth", "treelet", "level", "residency", "steps"]
PANEL = (640, 400)
GRASS, SAND, STONE, WATER, RED_GLASS, YELLOW_GLASS, LAMP = range(7)
COLORS = np.uint8(
    [
        (96, 150, 66),
        (218, 198, 150),
        (150, 146, 140),
        (70, 150, 210),
        (230, 50, 50),
        (245, 210, 50),
        (255, 220, 140),
    ]
)


def save(picture, name):
    picture.convert("RGB").save(HERE / name, quality=88, subsampling=0, optimize=True)


def sheet(panels, column_count):
    """Lay out pictures of one size in a grid, each with its caption."""
    width, height = next(iter(panels.values())).size
    whole = Image.new("RGB", (width * column_count, height * len(panels) // column_count))
    for index, (caption, panel) in enumerate(panels.items()):
        left, top = index % column_count * width, index // column_count * height
        whole.paste(panel, (left, top))
        ImageDraw.Draw(whole).text(
            (left + 8, top + 5), caption, font_size=18, stroke_width=2, stroke_fill="black"
        )
    return whole


def shadings(path):
    camera, panels = tcl.Camera((1870, 60, 190), (1600, 1840, 160), fov=32), {}
    for shading in SHADINGS:
        with tcl.open(path) as scene:
            renderer = tcl.Renderer(scene, (360, 220), shading=shading, sun=(-76, 23), lod=0.8)
            if shading == "residency":  # Catch a view that is still loading.
                while scene.stats.loads < 500:
                    frame = renderer.step(camera, upload_budget="256 KiB")
            else:
                frame = renderer.render(camera)
            panels[shading] = frame.image()
    return sheet(panels, 4)


def pond(folder):
    x, y, z = np.indices((96, 96, 44))
    radius = np.hypot(x - 46, y - 44)
    ground = 16.5 - 13 * np.exp(-((radius / 27) ** 4)) + 9 * np.exp(-(np.hypot(x - 22, y - 80) ** 2) / 260)
    blocks = np.select([(z < ground) & (ground < 16), z < ground, z < 14], [SAND, GRASS, WATER], -1)
    blocks[62:82, 12, 16:36], blocks[62:82, 12, 26:36] = RED_GLASS, YELLOW_GLASS
    blocks[20:24, 78:82, 20:37], blocks[19:25, 77:83, 37:43] = STONE, LAMP
    kept = blocks[blocks >= 0]
    voxels = tcl.Voxels(np.argwhere(blocks >= 0), color=COLORS[kept], block=np.uint8(kept))
    opacity = {WATER: 0.05, RED_GLASS: 0.3, YELLOW_GLASS: 0.3}
    with tcl.open(tcl.build(voxels, folder / "pond.tlt").path) as scene:
        renderer = tcl.Renderer(scene, PANEL, opacity=opacity, glow={LAMP: 2}, floor=True, samples=32)
        return renderer.render(tcl.find_view(scene, 1.6, azimuth=25, elevation=32)).image()


def cut_planet(folder):
    x, y, z = np.indices((200, 200, 200)) / 100 - 0.995
    radius = np.sqrt(x**2 + y**2 + z**2)
    land = np.sin(5 * x + 2 * np.sin(4 * y)) + np.sin(6 * z + 2 * np.sin(5 * x)) + np.sin(4 * y + 3 * z)
    layers = np.digitize(radius, [0.25, 0.55, 0.88, 0.96]) + ((radius >= 0.96) & (land > 0.5))
    colors = np.uint8(
        [(255, 240, 170), (250, 170, 50), (205, 80, 45), (110, 80, 65), (50, 110, 190), (96, 150, 66)]
    )
    voxels = tcl.Voxels(np.argwhere(radius < 1), color=colors[layers[radius < 1]])
    with tcl.open(tcl.build(voxels, folder / "planet.tlt").path) as scene:
        cut = tcl.HalfSpace((100, 85, 100), (-0.25, -1, 0.35))
        renderer = tcl.Renderer(scene, PANEL, section=cut, floor=True, smooth=4, samples=32)
        return renderer.render(tcl.find_view(scene, 1.6, azimuth=35, elevation=20)).image()


def example(name, folder):
    subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], cwd=folder, check=True)
    return Image.open(folder / f"{name}.png")


def main(folder):
    command = [sys.executable, "-m", "treeletcl", "demo", "-o", "demo.png", "--scene", "demo.tlt"]
    subprocess.run(command, cwd=folder, check=True)
    save(Image.open(folder / "demo.png"), "demo.jpg")
    save(shadings(folder / "demo.tlt"), "shadings.jpg")
    panels = {
        "opacity, glow and floor": pond(folder),
        "section": cut_planet(folder),
        'integrate, and shading="volume"': example("xray", folder).crop((0, 0, *PANEL)),
        "attribute and legend": example("sunlight", folder).resize(PANEL, Image.Resampling.LANCZOS),
    }
    save(sheet(panels, 2), "through.jpg")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
