import struct
import tracemalloc

import numpy as np
import pytest

from tests.readers.source_files import RGB, XYZ, items, las, npy, npz, ply, saved, triangles
from treeletcl import SourceError, Voxels
from treeletcl.readers import open_source

RNG = np.random.default_rng(0)
POSITIONS = RNG.integers(0, 10_000, (3000, 3)) / 100 + [636_000, 4_189_000, 0]
COLORS = RNG.integers(0, 256, (3000, 3))
CORNERS = [[0, 0, 6], [0, 4, 0], [2, 0, 0], [2, 4, 6]]


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 3), ("a.LAZ", 3), ("b.laz", 7)])
def test_las_keeps_every_point_whatever_its_header_box(tmp_path, name, point_format):
    kinds, strengths = COLORS[:, 0] % 32, COLORS[:, 1] * 200
    data = bytearray(
        las(POSITIONS, COLORS, name != "a.las", point_format, classification=kinds, intensity=strengths)
    )
    data[179:227] = bytes(48)
    positions, attributes = items(
        saved(tmp_path, name, data), 700, attributes=["intensity", "classification"]
    )
    np.testing.assert_allclose(positions, POSITIONS, rtol=0, atol=1e-6)
    assert (attributes["color"] == COLORS).all()
    assert (attributes["classification"] == kinds).all()
    assert (attributes["intensity"] == strengths).all()


@pytest.mark.parametrize("compress", [False, True])
def test_las_colour_depth_is_decided_once_a_file(tmp_path, compress):
    def colors(stored):
        return items(saved(tmp_path, "a.las", las(POSITIONS, stored, compress)), 1024)[1].get("color")

    assert (colors(COLORS * 257) == COLORS).all()
    assert (colors(COLORS * 256) == COLORS).all()
    assert colors(np.vstack([COLORS[1:], [[65535, 0, 256]]])).tolist() == [
        *COLORS[1:].tolist(),
        [255, 0, 255],
    ]
    assert (colors(np.vstack([COLORS[:1100], COLORS[1100:] * 257]))[:1100] == 0).all()
    assert (colors(COLORS % 2) == COLORS % 2).all()
    assert colors(COLORS * 0) is None


@pytest.mark.parametrize(
    ("compress", "offset", "value"),
    [(False, 107, 0), (False, 107, 2**31), (True, 107, 2**31), (False, 100, 2**31)],
)
def test_las_counts_are_checked_against_the_file(tmp_path, compress, offset, value):
    data = bytearray(las(POSITIONS, COLORS, compress))
    struct.pack_into("<I", data, offset, value)
    with pytest.raises(SourceError, match=r"truncated|damaged"):
        items(saved(tmp_path, "a.las", data))


def test_laz_with_an_enormous_chunk_size_is_read_without_allocating_it(tmp_path):
    data = las(POSITIONS, COLORS, True).replace(struct.pack("<I", 50_000), struct.pack("<I", 2**32 - 2), 1)
    assert len(items(saved(tmp_path, "a.laz", data))[0]) == len(POSITIONS)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_ply_clouds(tmp_path, form, newline):
    properties = ["int scalar_Label", "double z", "double y", "double x"]
    properties += [f"ushort diffuse_{name}" for name in ("red", "green", "blue")]
    rows = [[i, *POSITIONS[i, ::-1], *COLORS[i] * 257] for i in range(50)]
    elements = {
        "camera": (["float f"], [[1.0]]),
        "vertex": (properties, rows),
        "face": (["list uchar int vertex_index"], []),
    }
    positions, attributes = items(
        saved(tmp_path, "a.ply", ply(form, elements, newline=newline)), 7, attributes=["label"]
    )
    assert (positions == POSITIONS[:50]).all()
    assert (attributes["color"] == COLORS[:50]).all()
    assert attributes["label"].tolist() == list(range(50))
    assert attributes["label"].dtype == np.int32


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
@pytest.mark.parametrize(("declared", "code", "alpha"), [("float rgb", "<f", 0), ("int rgba", "<i", 255)])
def test_ply_colours_packed_into_one_number(tmp_path, form, declared, code, alpha):
    (value,) = struct.unpack(code, bytes([50, 100, 200, alpha]))
    data = ply(form, {"vertex": ([*XYZ, declared], [[1, 2, 3, value]])})
    assert items(saved(tmp_path, "a.ply", data))[1]["color"].tolist() == [[200, 100, 50]]


@pytest.mark.parametrize(
    "body",
    [
        "0 0 0 9 9 9\n1 0 0 9 9 9\n0 2 0 9 9 9\n3 0 1 2 255 0 0\n",
        "0 0 0\n1 0 0 7 # checked\n\ncomment the last one\n0 2 0 7 7\n3 0 1 2\n",
        "0 0 0 1 0 0\n0 2 0 3 0 1 2\n",
        "0 0 0\n1 0\n0\n0 2 0\n3\n0 1 2\n",
    ],
)
def test_ascii_ply_rows_may_have_tails_or_ignore_lines(tmp_path, body):
    elements = {"vertex": (XYZ, [[0] * 3] * 3), "face": (["list uchar int vertex_indices"], [[[0]]])}
    header = ply("ascii", elements).partition(b"end_header\n")
    path = saved(tmp_path, "a.ply", b"".join([*header[:2], body.encode()]))
    assert triangles(path).tolist() == [[[0, 0, 0], [1, 0, 0], [0, 2, 0]]]


def test_ply_may_have_capitals_and_a_few_bytes_at_its_end(tmp_path):
    header, end, body = ply("binary_little_endian", {"vertex": (XYZ, [[1, 2, 3]])}).partition(b"end_header")
    data = header.replace(b"property float", b"PROPERTY Float") + end.upper() + body + b"EOF\n"
    assert items(saved(tmp_path, "a.ply", data))[0].tolist() == [[1, 2, 3]]


def test_ply_splats_give_their_base_colour(tmp_path):
    data = ply("ascii", {"vertex": (XYZ + [f"float f_dc_{i}" for i in range(3)], [[1, 2, 3, -9, 1, 9]])})
    assert items(saved(tmp_path, "a.ply", data))[1]["color"].tolist() == [[0, 199, 255]]


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize(("count", "cause"), [(b"1", "more"), (b"9999999999999", "truncated")])
def test_ply_counts_are_checked_against_the_file(tmp_path, form, count, cause):
    data = ply(form, {"vertex": (XYZ + RGB, [[1, 2, 3, 4, 5, 6]] * 2)}).replace(
        b"vertex 2", b"vertex " + count
    )
    with pytest.raises(SourceError, match=cause):
        items(saved(tmp_path, "a.ply", data))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [bool, ">i2", np.float32])
def test_a_dense_grid_that_is_no_cube(tmp_path, order, dtype):
    grid = np.zeros((3, 5, 7), dtype, order)
    grid[tuple(np.transpose(CORNERS))] = 7
    assert Voxels.from_dense(grid).coords.tolist() == CORNERS
    if grid.dtype.kind == "f":
        grid[1, 1, 1] = np.nan
    assert Voxels.from_dense(grid).coords.tolist() == CORNERS
    for path in (
        saved(tmp_path, "a.npy", npy(grid)),
        saved(tmp_path, "a.npz", npz(np.savez_compressed, a=grid)),
    ):
        coords, attributes = items(path, 3, attributes=["value"])
        assert sorted(coords.tolist()) == CORNERS
        assert (attributes["value"] == grid[0, 0, 6]).all()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("channels", [3, 4])
def test_a_dense_grid_of_colours(tmp_path, order, channels):
    grid = np.array(RNG.integers(0, 2, (40, 50, 60, channels)) * 0.2, order=order)
    coords, attributes = items(saved(tmp_path, "a.npy", npy(grid)), 1000)
    assert (
        sorted(coords.tolist()) == np.argwhere(grid[..., 3] if channels == 4 else grid.any(axis=3)).tolist()
    )
    assert (attributes["color"] == (grid[tuple(coords.T)][:, :3] > 0) * 51).all()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_a_grid_with_a_negative_value_keeps_every_cell(tmp_path, dtype):
    grid = RNG.integers(0, 3, (60, 50, 50)).astype(dtype)
    grid[40, 7, 7] = -1000
    path = saved(tmp_path, "a.npy", npy(grid))
    coords, attributes = items(path, 1000, attributes=["value"])
    assert (np.sort(np.ravel_multi_index(coords.T, grid.shape)) == np.arange(grid.size)).all()
    assert (attributes["value"] == grid[tuple(coords.T)]).all()
    for threshold in 0, 1.5:
        assert items(path, threshold=threshold)[0].tolist() == np.argwhere(grid >= threshold).tolist()


@pytest.mark.parametrize("fill", [-9999, -3.4e38, 9.96921e36])
def test_fill_values_in_a_grid_are_empty(tmp_path, fill):
    path = saved(tmp_path, "a.npy", npy(np.float32([[[fill, 0, 5]]])))
    assert items(path)[0].tolist() == [[0, 0, 2]]


def test_arrays_of_points(tmp_path):
    records = np.rec.fromarrays([*COLORS.T, *POSITIONS.T], names="red,green,blue,X,Y,Z")
    for name, data in {
        "table.npy": npy(np.hstack([POSITIONS, COLORS])),
        "records.npy": npy(records),
        "named.npz": npz(points=np.asfortranarray(POSITIONS), colors=COLORS / 255, normals=POSITIONS),
    }.items():
        positions, attributes = items(saved(tmp_path, name, data))
        assert (positions == POSITIONS).all()
        assert list(attributes) == ["color"]
        assert (attributes["color"] == COLORS).all()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.npy", npy(np.zeros((4, 2))), r"shape \(4, 2\)"),
        ("a.npy", npy(np.empty((2, 2, 2), object)), "object"),
        ("a.npz", npz(a=np.zeros(3), b=np.zeros(3)), "needs 'coords'"),
        ("a.npy", npy(np.zeros(2, [("x", "f4"), ("y", "f4"), ("z", "V4")])), "lack x, y or z"),
        ("a.npz", npz(coords=CORNERS, up=np.frombuffer(b"\xff" * 4, "U1")), "utf-32"),
        ("a.npz", npz(coords=CORNERS, voxel_size=0), "grid is impossible"),
        ("a.npz", npz(coords=CORNERS, color=COLORS), r"must be \(4, 3\)"),
    ],
    ids=range(7),
)
def test_arrays_that_describe_no_scene_are_refused(tmp_path, name, data, cause):
    with pytest.raises(SourceError, match=cause):
        items(saved(tmp_path, name, data))


def test_large_files_are_read_in_bounded_memory(tmp_path):
    count = 3_000_000
    header = ply("binary_little_endian", {"vertex": (XYZ, [])}).replace(b"vertex 0", b"vertex %d" % count)
    for name, data in {
        "a.ply": header + bytes(12 * count),
        "a.npy": npy(np.ones((count // 100, 10, 10), bool)),
        "a.npz": npz(coords=np.zeros((count, 3), np.int32)),
        "a.binvox": b"#binvox 1\ndim 300 100 100\ndata\n" + b"\1\372" * (count // 250),
    }.items():
        reading = open_source(saved(tmp_path, name, data))
        tracemalloc.start()
        total, peak = sum(map(len, reading.chunks(50_000))), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert total == count
        assert peak < 8 * count, name
