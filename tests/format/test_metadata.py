"""The header's attributes, coordinate system and notes, in the copies and in the annex."""

import json
import struct
import zlib

import numpy as np
import pytest
import spec_reader

import treeletcl as tcl
from treeletcl.edit.store import WritableStore
from treeletcl.tree import header as headers
from treeletcl.tree import store as stores
from treeletcl.tree.layout import Link
from treeletcl.tree.schema import Schema

LONG = {"log": "Grüße\n" * 3000, "": "\ud800"}


@pytest.fixture
def path(tmp_path):
    return tcl.build(tcl.Voxels([[1, 2, 3]], label=7), tmp_path / "a.tlt", notes=LONG).path


def notes_of(path):
    with tcl.open(path) as scene:
        assert spec_reader.read(path)[0].get("notes", {}) == scene.info.notes
        return scene.info.notes


def test_a_usual_scene_opens_in_one_read(tmp_path, monkeypatch):
    points = tcl.Points([[636000, 849000, 400]], color=(1, 2, 3), intensity=9, classification=2)
    path = tcl.build(points, tmp_path / "a.tlt", voxel_size=1, crs="EPSG:2992+6360", notes={"by": "me"}).path
    reads, read_at = [], stores.read_at
    monkeypatch.setattr(stores, "read_at", lambda *a: reads.append(a[2].nbytes) or read_at(*a))
    with tcl.open(path) as scene:
        assert reads == [8192]
        assert "Oregon GIC Lambert" in scene.info.crs
        assert scene.info.notes == {"by": "me"}


def test_the_longest_figures_fit_beside_the_longest_inline_metadata():
    far, tiny = (-(2**60),) * 3, 1.2345678901234567e-300
    header = headers.Header(
        generation=2**63 - 1, treelet_bytes=65536, schema=Schema(), origin=(-tiny,) * 3, voxel_size=tiny,
        depth=14, corner=far, low=far, high=far, root=Link(2**32 - 2, 2**32 - 1, 1, 127),
        page_count=2**32 - 1, treelet_count=2**32 - 1, used_bytes=2**47, voxel_count=64**14,
        crs="x" * (headers._INLINE_BYTES - 22),
    )  # fmt: skip
    assert len(header.metadata_text()) == headers._INLINE_BYTES
    assert header.with_annex() == (header, b"")
    assert headers.Header.decode(header.encode()) == header


def test_hundreds_of_attributes(tmp_path):
    bands = {f"reflectance_{400 + n}_nm": np.array([n, 2 * n], np.uint16) for n in range(300)}
    path = tcl.build(tcl.Voxels([[0, 0, 0], [5, 0, 0]], **bands), tmp_path / "a.tlt").path
    assert tcl.verify(path).unused_bytes == 0
    assert spec_reader.read(path)[1] == {(0, 0, 0): tuple(range(300)), (5, 0, 0): tuple(range(0, 600, 2))}
    with tcl.open(path) as scene:
        assert {k: v.tolist() for k, v in scene.voxels().attributes.items()} == {
            k: v.tolist() for k, v in bands.items()
        }


def test_notes_are_an_edit(path):
    with tcl.open(path, writable=True) as scene, tcl.open(path) as reader:
        scene.set_notes({"log": None, "by": "me"})
        assert scene.modified
        assert scene.undo()
        assert (scene.modified, scene.info.notes) == (False, LONG)
        scene.redo()
        scene.save()
        assert notes_of(path) == {"": "\ud800", "by": "me"}
        scene.set_notes({"more": "x" * 9000})
        scene.set([[9, 9, 9]], label=1)
        scene.save_copy(path.with_name("copy.tlt"))
        assert reader.info.notes == LONG
    assert (
        notes_of(path)
        == notes_of(path.with_name("copy.tlt"))
        == {"": "\ud800", "by": "me", "more": "x" * 9000}
    )
    assert tcl.verify(path).voxel_count == 2


def test_a_save_keeps_an_unchanged_annex_and_compacting_moves_it(path):
    before = path.stat().st_size
    with tcl.open(path, writable=True) as scene:
        scene.set([[1, 2, 2]], label=1)
        scene.save()
        assert path.stat().st_size == before + scene.info.treelet_bytes
        scene.compact()
    assert (path.stat().st_size, notes_of(path)) == (before, LONG)
    with WritableStore(path) as store:
        assert store.is_compact


def test_a_save_that_stops_at_any_copy_of_the_header_leaves_a_whole_state(path):
    old = path.read_bytes()
    with tcl.open(path, writable=True) as scene:
        scene.set_notes({"log": "y" * 5000})
    new = path.read_bytes()
    for data, log in [
        (old[:8192] + new[8192:-100], LONG["log"]),
        (new[:100] + old[100:8192] + new[8192:], LONG["log"]),
        (new[:4096] + old[4096:8192] + new[8192:], "y" * 5000),
    ]:
        path.write_bytes(data)
        assert notes_of(path)["log"] == log


@pytest.mark.parametrize(
    ("notes", "error"), [({"a": 1}, TypeError), ({1: "a"}, TypeError), ({"a": "x" * 2**22}, ValueError)]
)
def test_bad_notes_change_nothing(path, notes, error):
    with pytest.raises(error, match="notes"):
        tcl.build(tcl.Voxels([[0, 0, 0]]), path, notes=notes)
    with tcl.open(path, writable=True) as scene, pytest.raises(error, match="notes"):
        scene.set_notes(notes)
    assert notes_of(path) == LONG


def test_a_damaged_or_missing_annex_is_named(path):
    data = path.read_bytes()
    for damaged, fault in (data.replace(b'"log"', b'"lag"'), "checksum"), (data[:20000], "truncated"):
        path.write_bytes(damaged)
        with pytest.raises(tcl.SceneFileError, match=fault):
            tcl.open(path)


@pytest.mark.parametrize(
    "forgery",
    [[-1, 5, 0], [1, 2**40, 0], [2**70, 5, 0], [1, 0, 0], "abc", None, b"[]", b"{}", b"\xff", b"[" * 20000]
    + [b'{"schema":[],%s}' % key for key in (b'"crs":5', b'"notes":[]', b'"notes":{"a":{}}')],
    ids=lambda forgery: repr(forgery)[:30],
)
def test_a_forged_annex_is_refused(path, forgery):
    data = bytearray(path.read_bytes())
    content = json.loads(data[16:4092].rstrip(b"\0"))
    if isinstance(forgery, bytes):
        data[16384 : 16384 + len(forgery)] = forgery
        forgery = [1, len(forgery), zlib.crc32(forgery)]
    text = json.dumps(content | {"annex": forgery}).encode()
    body = (data[:12] + struct.pack("<I", len(text)) + text).ljust(4092, b"\0")
    path.write_bytes(2 * (body + struct.pack("<I", zlib.crc32(body))) + data[8192:])
    with pytest.raises(tcl.SceneFileError, match="malformed header"):
        tcl.open(path)


def test_queries_give_each_of_many_attributes(tmp_path, queue):
    random, coords = np.random.default_rng(0), np.indices((9, 9, 2)).reshape(3, -1).T
    types = [np.dtype(each) for each in ("u1", "i2", "f4", "f8", "3u1", "5i2", "2i8")] * 6
    values = {
        f"band_{n}": random.integers(-n, n + 1, (len(coords), *dtype.shape)).astype(dtype.base)
        for n, dtype in enumerate(types)
    }
    values["color"] = random.integers(0, 256, (len(coords), 3), np.uint8)
    with tcl.open(tcl.build(tcl.Voxels(coords, **values), tmp_path / "a.tlt").path, queue=queue) as scene:
        found = scene.lookup([*coords, (0, 0, 9)]).attributes
    for name, array in values.items():
        assert np.array_equal(found[name][:-1], array), name
        assert not found[name][-1].any(), name
