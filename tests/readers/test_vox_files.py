import numpy as np
import pytest

from tests.readers.source_files import colors_by_cell, items, saved, vox, vox_chunk, vox_graph, vox_model
from treeletcl import SourceError
from treeletcl.readers import open_source

DOT = vox_model((1, 1, 1), [(0, 0, 0, 1)])
ROD = vox_model((3, 1, 1), [(0, 0, 0, 1), (1, 0, 0, 2), (2, 0, 0, 3)])


def cells(tmp_path, *chunks, version=150):
    return colors_by_cell(saved(tmp_path, "a.vox", vox(*chunks, version=version)))


@pytest.mark.parametrize(
    ("rotation", "expected"),
    [("52", [(0, -1, 0), (-1, -1, 0), (-2, -1, 0)]), ("4", [(-1, 0, 0), (0, 0, 0), (1, 0, 0)])],
)
def test_rotated_models_land_where_the_editor_shows_them(tmp_path, rotation, expected):
    assert list(cells(tmp_path, ROD, vox_graph((0, {"_t": "0 0 0", "_r": rotation}, 0)))) == expected


def test_nested_transforms_match_matrix_products(tmp_path):
    def matrix(bits):
        columns = [bits & 3, bits >> 2 & 3, 3 - (bits & 3) - (bits >> 2 & 3)]
        return np.eye(3)[columns] * [[1 - 2 * (bits >> bit & 1)] for bit in (4, 5, 6)]

    rotations = [bits for bits in range(128) if len({bits & 3, bits >> 2 & 3, 3}) == 3]
    for outer, inner in zip(rotations, np.random.default_rng(0).permutation(rotations).tolist(), strict=True):
        found = cells(
            tmp_path,
            vox_model((3, 4, 5), [(2, 0, 3, 1)]),
            vox_chunk(b"nTRN", 0, {}, 1, -1, -1, 1, {"_r": str(outer), "_t": "7 -8 9"}),
            vox_chunk(b"nTRN", 1, {}, 2, -1, -1, 1, {"_r": str(inner), "_t": "1 20 300"}),
            vox_chunk(b"nSHP", 2, {}, 1, 0, {}),
        )
        placed = matrix(inner) @ (np.array([2, 0, 3]) + 0.5 - [1, 2, 2]) + [1, 20, 300]
        assert list(found) == [tuple(np.floor(matrix(outer) @ placed + [7, -8, 9]))]


def test_palettes_count_from_one(tmp_path):
    assert list(cells(tmp_path, ROD).values()) == [(255, 255, 255), (255, 255, 204), (255, 255, 153)]
    palette = vox_chunk(b"RGBA", bytes(range(12)).ljust(1024))
    assert list(cells(tmp_path, ROD, palette).values()) == [(0, 1, 2), (4, 5, 6), (8, 9, 10)]


def test_hidden_layers_are_left_out(tmp_path):
    graph = vox_graph(*((0, {"_t": f"{x} 0 0"}, layer) for x, layer in [(1, 0), (2, 1), (3, 0)]))
    hidden = vox_chunk(b"LAYR", 1, {"_hidden": "1"}, -1)
    assert list(cells(tmp_path, DOT, graph, hidden)) == [(1, 0, 0), (3, 0, 0)]


@pytest.mark.parametrize(("version", "expected"), [(150, (0, 0, 255)), (200, (255, 0, 0))])
def test_the_version_settles_overlaps(tmp_path, version, expected):
    palette = vox_chunk(b"RGBA", bytes([255, 0, 0, 255, 0, 0, 255, 255]).ljust(1024))
    chunks = [DOT, vox_model((1, 1, 1), [(0, 0, 0, 2)]), vox_graph((0, {}, 0), (1, {}, 0)), palette]
    assert cells(tmp_path, *chunks, version=version) == {(0, 0, 0): expected}


def test_an_animation_gives_its_first_frame(tmp_path):
    assert len(cells(tmp_path, vox_chunk(b"PACK", 2), DOT, ROD)) == 1
    moving = vox_chunk(b"nTRN", 0, {}, 1, -1, -1, 2, {"_f": "9", "_t": "9 0 0"}, {"_f": "0", "_t": "4 0 0"})
    changing = vox_chunk(b"nSHP", 1, {}, 2, 0, {"_f": "5"}, 1, {"_f": "0"})
    assert list(cells(tmp_path, ROD, DOT, moving, changing)) == [(4, 0, 0)]


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([vox_chunk(b"nGRP", 0, {}, 1, 0)], "cycle"),
        (
            [vox_chunk(b"nGRP", i, {}, *((2, i + 1, i + 1) if i < 99 else (0,))) for i in range(100)],
            "more than",
        ),
        ([vox_chunk(b"nGRP", 0, {}, 1, 5)], "node 5"),
        ([vox_graph((3, {}, 0))], "model 3"),
        ([vox_graph((0, {"_r": "0"}, 0))], "rotation"),
        ([vox_chunk(b"XYZI", 2**31 - 1)], "truncated"),
    ],
)
def test_faulty_graphs_are_refused(tmp_path, chunks, cause):
    with pytest.raises(SourceError, match=cause):
        cells(tmp_path, DOT, *chunks)


def test_instances_are_limited_by_their_voxels(tmp_path):
    model = vox_model((64, 64, 64), np.column_stack([np.argwhere(np.ones((64,) * 3)), np.ones(64**3)]))

    def doublings(first):
        groups = [vox_chunk(b"nGRP", i, first if i == 0 else {}, 2, i + 1, i + 1) for i in range(16)]
        return saved(tmp_path, "a.vox", vox(model, *groups, vox_chunk(b"nSHP", 16, {}, 1, 0, {})))

    with pytest.raises(SourceError, match="17,179,869,184 voxels"):
        open_source(doublings({}))
    assert open_source(doublings({"_hidden": "1"})).count == 0


def test_colour_index_zero_is_empty(tmp_path):
    assert list(cells(tmp_path, vox_model((2, 1, 1), [(0, 0, 0, 0), (1, 0, 0, 1)]))) == [(0, 0, 0)]


def test_a_short_palette_and_trailing_bytes_are_harmless(tmp_path):
    data = vox(DOT, vox_chunk(b"RGBA", bytes([7, 8, 9, 255]))) + b"saved by another program"
    assert colors_by_cell(saved(tmp_path, "a.vox", data)) == {(0, 0, 0): (7, 8, 9)}


def test_binvox_needs_only_its_dimensions(tmp_path):
    path = saved(tmp_path, "a.binvox", b"#binvox 1\n# comment\ndim 2 2 2\ndata\n\0\1\1\1\0\6")
    assert items(path)[0].tolist() == [[0, 1, 0]]
    assert (open_source(path).origin, open_source(path).voxel_size) == ((0, 0, 0), 1)


def test_binvox_keeps_its_grid_and_its_axes(tmp_path):
    grid = np.random.default_rng(0).integers(0, 3, (9, 11, 13), np.uint8)
    pairs = np.stack([grid.transpose(0, 2, 1).ravel(), np.ones(grid.size, np.uint8)], axis=1).tobytes()
    path = saved(
        tmp_path, "a.binvox", b"#binvox 2\r\ndim 9 13 11\r\ntranslate 1 -2 3\r\nscale 26\r\ndata\r\n" + pairs
    )
    coords, attributes = items(path, 100, attributes=["label"])
    assert sorted(coords.tolist()) == np.argwhere(grid).tolist()
    assert (attributes["label"] == grid[tuple(coords.T)]).all()
    assert (open_source(path).origin, open_source(path).voxel_size) == ((1, -2, 3), 2)


@pytest.mark.parametrize(("data", "cause"), [(b"\1\7", "truncated"), (b"\1\10\1\1", "more than")])
def test_binvox_runs_must_fill_the_grid(tmp_path, data, cause):
    with pytest.raises(SourceError, match=cause):
        items(saved(tmp_path, "a.binvox", b"#binvox 1\ndim 2 2 2\ndata\n" + data))


def test_materials_and_palette_indices_come_on_request(tmp_path):
    materials = [
        vox_chunk(b"MATL", 1, {"_type": "_glass", "_alpha": "0.8", "_emit": "1"}),
        vox_chunk(b"MATL", 2, {"_type": "_emit", "_emit": "0.5", "_flux": "2", "_alpha": "1"}),
        vox_chunk(b"MATT", 3, 2, np.float32(0.2).tobytes(), 0),
        vox_chunk(b"MATL", 256, {"_type": "_glass", "_alpha": "1"}),
    ]
    path = tmp_path / "a.vox"
    path.write_bytes(vox(ROD, *materials))
    assert list(next(open_source(path).chunks()).attributes) == ["color"]
    (chunk,) = open_source(path, attributes=["transparency", "emission", "palette_index"]).chunks()
    found = {name: values.tolist() for name, values in chunk.attributes.items() if name != "color"}
    assert found == {"transparency": [204, 0, 51], "emission": [0, 2, 0], "palette_index": [1, 2, 3]}
