"""Packed runs hold every type exactly, for the host's decoder, the kernels and the specification alike."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from forging import exercise, forge
from format import spec_reader
from hypothesis import example, given
from hypothesis import strategies as st
from trees import write_scene

import treeletcl as tcl
from treeletcl.tree import keys
from treeletcl.tree.boxes import treelet_boxes
from treeletcl.tree.header import DATA_OFFSET
from treeletcl.tree.layout import HEADER, remote_links
from treeletcl.tree.store import Store

TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
PATTERNS = ["noise", "near zero", "walk", "few", "constant", "patches"]


def numbers(random, pattern, dtype, shape):
    """Any bits of a type, in a pattern that suits one form of column or another."""
    dtype = np.dtype(dtype)
    noise = random.integers(0, 2 if dtype.kind == "b" else 2 ** (8 * dtype.itemsize), shape, np.uint64)
    small = random.integers(-3, 4, shape).astype(np.uint64)
    bits = {
        "noise": noise,
        "near zero": small,
        "walk": noise[0] + 9 * small.cumsum(axis=0),
        "few": noise[random.integers(0, min(len(noise), random.choice([2, 70, 256, 257])), len(noise))],
        "constant": noise[:1].repeat(len(noise), axis=0),
        "patches": np.where(np.arange(len(noise))[:, None] // 32 % 5, noise[0] + small, noise),
    }[pattern]
    return bits % 2 == 1 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)


def cloud(random, side, count):
    """Distinct voxels, in the tree's order."""
    return keys.decode(
        np.unique(keys.encode(np.append([[0, 0, 0]], random.integers(0, side, (count, 3)), 0), 5))
    )


def same_bits(found, expected):
    return all(found[name].tobytes() == array.tobytes() for name, array in expected.items())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@example(seed=0, shape=(14, 2500), kinds=[("f8", 1, "walk"), ("u1", 3, "walk")])
@given(
    seed=st.integers(0, 2**32),
    shape=st.sampled_from([(3, 20), (14, 2500), (60, 1500)]),
    kinds=st.lists(
        st.tuples(st.sampled_from(TYPES), st.sampled_from([1, 2, 3, 4, 7]), st.sampled_from(PATTERNS)),
        min_size=1,
        max_size=2,
    ),
)
def test_any_values_come_back_bit_for_bit(tmp_path_factory, seed, shape, kinds):
    random = np.random.default_rng(seed)
    coords = cloud(random, *shape)
    values = {
        name: numbers(random, pattern, dtype, (len(coords), width))
        for name, (dtype, width, pattern) in zip(
            ("one", "color" if kinds[-1][:2] == ("u1", 3) else "other"), kinds, strict=False
        )
    }
    path = write_scene(tmp_path_factory.mktemp("tree") / "a.tlt", coords, 2048, **values)
    assert tcl.verify(path).voxel_count == len(coords)
    with tcl.open(path) as scene:
        found = scene.voxels()
    assert np.array_equal(found.coords, coords)
    assert same_bits(found.attributes, values)
    read = np.array(list(spec_reader.read(path)[1].values()), object)
    for array, part in zip(values.values(), np.split(read, [kinds[0][1]], axis=1), strict=False):
        assert np.array_equal(part.astype(array.dtype), array, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kernels_read_every_type_in_every_form(tmp_path):
    random = np.random.default_rng(0)
    coords = cloud(random, 30, 6000)
    for pattern in PATTERNS:
        values = {"color": numbers(random, pattern, "u1", (len(coords), 3))} | {
            dtype: numbers(random, pattern, dtype, (len(coords), width))
            for dtype, width in (("?", 1), ("i1", 7), ("i2", 3), ("f4", 1), ("i8", 2))
        }
        with tcl.open(write_scene(tmp_path / f"{pattern}.tlt", coords, 4096, **values)) as scene:
            assert same_bits(scene.lookup(coords).attributes, values), pattern


@pytest.mark.parametrize(
    ("width", "treelet_bytes"), [(1, 65536), (3, 8192), (48, 1024), (96, 8192), (4080, 65536)]
)
def test_noise_takes_little_more_than_its_own_bytes(tmp_path, width, treelet_bytes):
    random = np.random.default_rng(0)
    coords = keys.decode(np.arange(100 * treelet_bytes // width // 64 * 64))
    values = random.integers(0, 256, (len(coords), width), np.uint8)
    path = write_scene(tmp_path / "a.tlt", coords, treelet_bytes, value=values)
    # Format 1 had a header and a link for each treelet, and a quad and a value for each node.
    plain_bytes = len(coords) / ((treelet_bytes - 16) // width) * (treelet_bytes + 16)
    plain_bytes += len(coords) // 63 * (16 + width)
    assert path.stat().st_size - DATA_OFFSET < 1.03 * plain_bytes


def test_a_run_unpacks_to_a_bounded_size(tmp_path):
    coords = keys.decode(np.arange(20_000))
    values = np.zeros((len(coords), 48), np.uint8)
    values[:, 0] = np.arange(len(coords)) % 2
    path = write_scene(tmp_path / "a.tlt", coords, value=values)
    counts = (
        np.fromfile(path, np.uint8, offset=DATA_OFFSET).reshape(-1, 1024).view(HEADER)["entry_count"][:, 0]
    )
    assert counts.max() == 32 * 1024 // 48


def test_forged_packed_runs_never_lead_outside_their_treelet(tmp_path):
    random = np.random.default_rng(0)
    coords = cloud(random, 24, 4000)
    color, label = numbers(random, "walk", "u1", (len(coords), 3)), (coords[:, 0] % 3).astype(np.uint16)
    path = write_scene(tmp_path / "a.tlt", coords, color=color, label=label)
    outcomes = set()
    for _ in range(60):
        # The first words are quads, lists and blocks' headers.
        words = [(random.integers(99), random.integers(4, 24), random.integers(2**32)) for _ in range(2)]
        (tmp_path / "b.tlt").write_bytes(forge(path, words))
        verifies, uses = exercise(tmp_path / "b.tlt")
        assert all(uses) or not verifies
        outcomes.add(verifies)
    assert outcomes == {False, True}


def test_boxes_are_tight_around_each_treelets_entries(tmp_path):
    random = np.random.default_rng(0)
    coords = keys.decode(np.arange(300_000) // 3 * 5 + np.arange(300_000) % 3)
    path = write_scene(tmp_path / "a.tlt", coords - 7, value=random.integers(0, 256, len(coords), np.uint8))
    treelets = np.fromfile(path, np.uint8, offset=DATA_OFFSET).reshape(-1, 1024)
    pages = np.arange(len(treelets))
    rows, _, links = remote_links(treelets, pages)
    parents = np.full(len(pages), -1)
    parents[rows - links["distance"]] = rows
    with Store(path) as store:
        boxes = treelet_boxes(store, pages, parents)
    assert (boxes[pages[:-1], 0] >= boxes[parents[:-1], 0]).all()
    assert (boxes[pages[:-1], 1] <= boxes[parents[:-1], 1]).all()
    # No leaf is solid, so the first page holds the first voxels.
    level, count = struct.unpack_from("<HH", treelets[0], 4)
    first = coords[:count] - 7
    assert level == 0
    assert boxes[0].tolist() == [first.min(axis=0).tolist(), (first.max(axis=0) + 1).tolist()]


def test_rays_and_pictures_need_no_numba(tmp_path):
    path = write_scene(tmp_path / "a.tlt", np.eye(3, dtype=int), value=np.arange(3))
    program = f"""
import sys, treeletcl as tcl
with tcl.open({str(path)!r}) as scene:
    assert scene.cast([(1.5, 0.5, 5)], [(0, 0, -1)]).hit.all() and scene.info.voxel_count == 3
    tcl.Renderer(scene, size=(8, 8))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
