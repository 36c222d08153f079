import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import treeletcl as tcl
from tests.readers.source_files import vox, vox_chunk, vox_model
from treeletcl.cli import main
from treeletcl.cli.looks import read_look


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run ``treeletcl`` in an empty folder. Return what it printed, or the error that it ended with."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr("sys.argv", ["treeletcl", *" ".join(map(str, words)).split()])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or capsys.readouterr().out

    return run


def test_render_gives_the_librarys_picture(command, land, scene):
    options = (
        "--size 64x48 --eye 150,-40,70 --target 120,130,10 --fov 50 --sun -10,30 --device-memory 32KiB --json"
    )
    report = json.loads(command("render", land, "-o a.png", options))
    camera = tcl.Camera((150, -40, 70), (120, 130, 10), fov=50)
    expected = tcl.Renderer(scene, (64, 48), sun=(-10, 30)).render(camera).color
    np.testing.assert_array_equal(Image.open("a.png"), expected[..., :3])
    assert report["files"] == ["a.png"]
    assert report["loads"] > report["evictions"] > 0


def test_render_reads_the_glass_of_a_vox_file_and_what_its_options_name(command, tmp_path):
    model = vox_model((1, 1, 3), [(0, 0, 0, 1), (0, 0, 1, 2), (0, 0, 2, 3)])
    (tmp_path / "a.vox").write_bytes(vox(model, vox_chunk(b"MATL", 2, {"_type": "_glass", "_alpha": "0.8"})))

    def alpha(options):
        view = (
            "--eye 0.5,0.5,9 --target 0.5,0.5,0 --fov 1 --size 1x1 --shading unlit --background transparent"
        )
        assert "1 x 1" in command("render a.vox -o a.png", view, "--attribute palette_index", options)
        with Image.open("a.png") as image:
            return image.convert("RGBA").getpixel((0, 0))[3]

    assert alpha("--where palette_index=2 --colormap 2=white") == 51
    look = read_look("lit", "v", "2=tan,6=#ff0000", None, "-5=0..9.5=0.4", "block:9=2", (), None, False)
    assert look["colormap"] == {2: "tan", 6: "#ff0000"}
    assert (look["opacity"], look["glow"]) == ([(-5, 0), (9.5, 0.4)], ("block", {9: 2}))
    assert "write pairs" in command("render a.vox -o a.png --opacity 2=half")


@pytest.mark.parametrize("options", ["", "--orthographic --elevation 90"])
def test_render_frames_a_source_file_closely(command, tmp_path, options):
    (tmp_path / "cube.obj").write_text(
        "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 2 3\nf 1 2 4\nf 1 3 4\nf 2 3 4\n"
    )
    assert "64 x 64" in command(
        "render cube.obj -o a.png --size 64x64 --resolution 64 --background transparent", options
    )
    left, top, right, bottom = Image.open("a.png").getchannel("A").getbbox()
    assert 0 < min(left, top) < max(right, bottom) < 64
    assert max(right - left, bottom - top) > 50


def test_turntables_and_paths(command, land, tmp_path):
    small = "--size 48x32 --samples 1"
    for name in ("a.gif", "a.webp", "a.apng"):
        command("render", land, "-o", name, small, "--turntable 3")
        with Image.open(name) as animation:
            assert animation.n_frames == 3
    (tmp_path / "keys.json").write_text(
        json.dumps([{"eye": [x, -90, 90], "target": [128, 128, 0]} for x in (0, 200)])
    )
    command("render", land, "-o f##.png", small, "--path keys.json --frames 3")
    command("render", land, "-o g.png", small, "--path keys.json")
    pictures = {path.name: path.read_bytes() for path in sorted(tmp_path.glob("*.png"))}
    assert list(pictures) == ["f00.png", "f01.png", "f02.png", "g-0000.png", "g-0001.png"]
    assert pictures["f01.png"] != pictures["f02.png"] == pictures["g-0001.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o a.txt", "picture format"),
        ("-o nowhere/a.png", "no folder"),
        ("-o a.png --size 64", "1920x1080"),
        ("-o a.png --eye 1,2", "--eye"),
        ("-o a.png --background nocolour", "nocolour"),
        ("-o a.png --attribute hue", "this scene has color"),
        ("-o a.png --turntable 0", "at least 1"),
        ("-o a.png --turntable 1000000000", "at most 100,000"),
        ("-o a.gif --turntable 50000", "held in memory"),
        ("-o a.png --turntable 50000 --samples 10000", "camera rays"),
        ("-o a.png --samples 1000000000", "at most 16,384"),
        ("-o a.png --size 100000x100000", "a frame has 1 to"),
        ("-o a.gif --turntable 2 --fps 1e-300", "fps is"),
        ("-o a.png --frames 5", "--path"),
        ("-o a.png --resolution 64", "is a scene"),
        ("-o a.png --path keys.json", "must hold a list"),
        ("-o a.png --device-memory 10", "the least that works"),
    ],
)
def test_a_mistake_ends_in_one_line_and_no_file(command, land, tmp_path, options, message):
    (tmp_path / "keys.json").write_text('[{"eye": [1, 2, 3]}]')
    assert message in command("render", land, options)
    assert [path.name for path in tmp_path.iterdir()] == ["keys.json"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.png", "a.png"), ("a.gif", "a.gif --turntable 2"), ("a1.png", "a#.png --turntable 2")],
)
def test_a_picture_replaces_only_an_earlier_one(command, land, scene, tmp_path, name, options):
    target, photo = tmp_path / name, io.BytesIO()
    Image.new("RGB", (3, 3)).save(photo, "PNG")
    frame = tcl.Renderer(scene, (8, 8), samples=1).render(tcl.Camera.framing(scene))
    for content in (land.read_bytes(), b"1 2 3\n", photo.getvalue()):
        target.write_bytes(content)
        assert "is not marked as a picture" in command("render", land, "--size 8x8 -o", options)
        with pytest.raises(ValueError, match="is not marked as a picture"):
            frame.save(target)
        assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], content)
    target.unlink()
    frame.save(target)
    command("render", land, "--size 8x8 -o", options)
    command("render", land, "--size 8x8 -o", options)
    with Image.open(target) as picture:
        assert picture.size == (8, 8)


def test_a_numbered_picture_does_not_replace_the_sources_texture(command, tmp_path):
    Image.new("RGB", (3, 3)).save("wall1.png")
    (tmp_path / "a.mtl").write_text("newmtl m\nmap_Kd wall1.png\n")
    (tmp_path / "a.obj").write_text(
        "mtllib a.mtl\nusemtl m\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n"
    )
    for source in ("a.obj", "."):
        assert "is made from wall1.png" in command("render", source, "-o wall#.png --turntable 2")


def test_pictures_that_would_fill_the_disk_are_refused(command, land, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10_000))
    assert "free; ask for fewer" in command("render", land, "-o a.png --size 32x32 --turntable 1000")
    assert len(list(tmp_path.iterdir())) == 1


def test_the_demo_streams_through_a_tenth(command, monkeypatch):
    monkeypatch.setattr("treeletcl.cli.demo._SIDE", 768)
    report = json.loads(command("demo --size 320x180 --samples 2 --json"))
    assert report["device_bytes"] <= report["file_bytes"] / 10
    assert report["evictions"] > 0
    sky, ground = np.asarray(Image.open("demo.png"))[[5, 130]].mean(axis=1)
    assert (sky.argmax(), ground.argmax()) == (2, 1)


def test_view_says_what_it_lacks(command, land, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM", "RENDERCANVAS_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    assert "no display" in command("view", land)
    assert "treeletcl build" in command("view statue.obj --edit")
