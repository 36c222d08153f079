import numpy as np
import pytest
from forging import forge
from hypothesis import given
from hypothesis import strategies as st
from trees import write_scene

import treeletcl as tcl
from benchmarks.scenes import colors, spheres, terrain
from treeletcl.display.sizes import format_size, parse_size
from treeletcl.tree import levels, walk
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.layout import HEADER, LINK, NODE, PACKED, checksums


def as_dict(coords, values):
    return dict(zip(map(tuple, coords.tolist()), values.tolist(), strict=True))


@given(
    seed=st.integers(0, 2**32),
    side=st.sampled_from([1, 5, 17, 70, 3000, 2**20]),
    count=st.sampled_from([1, 40, 6000]),
    width=st.sampled_from([1, 3, 48]),
    kinds=st.sampled_from([1, 2, 256]),
)
def test_voxels_come_back_whole_and_by_box(tmp_path_factory, seed, side, count, width, kinds):
    random = np.random.default_rng(seed)
    coords = np.unique(random.integers(0, side, (count, 3)), axis=0) - side // 3
    values = random.integers(0, kinds, (len(coords), width), np.uint8)
    path = write_scene(tmp_path_factory.mktemp("tree") / "a.tlt", coords, value=values)
    assert tcl.verify(path).voxel_count == len(coords)
    low, high = np.sort(random.integers(-side, side + 1, (2, 3)), axis=0)
    inside = ((coords >= low) & (coords < high)).all(axis=1)
    with tcl.open(path) as scene:
        for box, rows in ((None, slice(None)), (tcl.Box(low, high), inside), ((low, high), inside)):
            found = scene.voxels(box)
            assert len(found) == len(coords[rows])
            assert as_dict(found.coords, found.attributes["value"]) == as_dict(coords[rows], values[rows])


@pytest.fixture(scope="module")
def mixed():
    """Dust, a dense block and solid slabs."""
    dust = np.random.default_rng(0).integers(0, 300, (3000, 3))
    coords = np.unique(np.concatenate([dust, np.argwhere(np.ones((50, 40, 37)))]), axis=0)
    return coords, np.where(coords[:, 0] < 20, coords.sum(axis=1), coords[:, 2] // 18).astype(np.uint16)


@pytest.mark.parametrize("box", [None, ((3, -9, 17), (290, 33, 200))])
def test_small_batches_give_the_same_voxels_in_the_same_order(tmp_path, monkeypatch, mixed, box):
    coords, values = mixed
    inside = ((coords >= box[0]) & (coords < box[1])).all(axis=1) if box else slice(None)
    with tcl.open(write_scene(tmp_path / "a.tlt", coords, value=values)) as scene:
        whole = scene.voxels(box)
        monkeypatch.setattr(walk, "_BATCH_BYTES", 2048)
        monkeypatch.setattr(walk, "_BATCH_ENTRIES", 100)
        monkeypatch.setattr(levels, "_BATCH_BYTES", 2048)
        found = scene.voxels(box)
        assert tcl.verify(scene.path).voxel_count == len(coords)
    assert np.array_equal(found.coords, whole.coords)
    assert as_dict(found.coords, found.attributes["value"]) == as_dict(coords[inside], values[inside])


def test_verify_sees_any_change_to_a_treelets_structure_but_its_masks_and_fills(tmp_path, mixed):
    path, random = write_scene(tmp_path / "a.tlt", mixed[0], value=mixed[1]), np.random.default_rng(1)
    pages = np.fromfile(path, np.uint8, offset=DATA_OFFSET).reshape(-1, 1024)
    for back in [0, 1, *random.integers(len(pages), size=150)]:
        treelet = pages[-1 - back]
        header = treelet.view(HEADER)[0]
        node_count, link_count = int(header["node_count"]), int(header["link_count"])
        # The last word of a link is its checksum, which `forge` mends, and the first holds the fill.
        kinds, quad = [(0, 0, 128)], 1 + random.integers(node_count or 1)
        # Of a packed run's quad only the size can be told from other sound content.
        kinds.append((quad, 8 * NODE.fields["first"][1], 96 if treelet.view(PACKED)[quad]["values"] else 128))
        if link_count:
            quad = 1 + node_count + random.integers(link_count)
            kinds += [(quad, 0, 24), (quad, 31, 8 * LINK.fields["checksum"][1])]
        for quad, *bits in kinds:
            word, bit = divmod(128 * quad + random.integers(*bits), 32)
            changed = int(treelet.view("<u4")[word]) ^ 1 << int(bit)
            (tmp_path / "b.tlt").write_bytes(forge(path, [(back, word, changed)]))
            with pytest.raises(tcl.SceneFileError, match=r"malformed|damaged"):
                tcl.verify(tmp_path / "b.tlt")


@pytest.mark.parametrize("treelet_bytes", [1024, 8192, 65536])
@pytest.mark.parametrize("make", [lambda: terrain(768), lambda: spheres(60, 500)], ids=["terrain", "spheres"])
def test_treelets_are_full_and_surfaces_small(tmp_path, make, treelet_bytes):
    coords = make()
    for attributes, most in (({}, 1), ({"color": colors(coords)}, 4.3)):
        tcl.build(tcl.Voxels(coords, **attributes), tmp_path / "a.tlt", treelet_bytes=treelet_bytes)
        with tcl.open(tmp_path / "a.tlt") as scene:
            assert scene.info.fill >= 0.9
        assert (tmp_path / "a.tlt").stat().st_size <= most * len(coords)


def test_a_filled_volume_costs_its_surface(tmp_path):
    tcl.build(tcl.Voxels(np.argwhere(np.ones((128, 128, 127))), color=(1, 2, 3)), tmp_path / "a.tlt")
    with tcl.open(tmp_path / "a.tlt") as scene:
        assert scene.info.voxel_count == 128 * 128 * 127
        assert scene.info.file_bytes < 8 * 128 * 128  # Only the top face cuts through nodes.


def test_the_checksum_sees_every_bit_and_every_pair_of_top_bits():
    flips = np.packbits(np.eye(8192, dtype=bool), axis=1, bitorder="little")
    top_bits = flips[31::32]
    changed = np.concatenate([flips, (top_bits[:, None] ^ top_bits)[np.triu_indices(len(top_bits), 1)]])
    assert checksums(np.zeros((1, 1024), np.uint8)).item() not in [0, *checksums(changed)]


def test_sizes_as_people_write_them():
    assert [parse_size(text) for text in ("256 MiB", "16mib", "1.5GB", "4k", "12")] == [
        256 << 20,
        16 << 20,
        1_500_000_000,
        4096,
        12,
    ]
    assert format_size(3 << 19) == "1.5 MiB"
    with pytest.raises(ValueError, match="budget is 'lots'"):
        parse_size("lots", "budget")
    with pytest.raises(TypeError, match="not float"):
        parse_size(1.5)
