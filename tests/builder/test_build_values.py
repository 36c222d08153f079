"""What files mark as absent, and the values that their points merge to."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import laspy
import numpy as np
import pytest

import treeletcl as tcl
from tests.builder.built import box, root_values, voxels
from tests.readers.source_files import XYZ, las, npy, ply, saved

SPOT = np.full((3, 3), 0.5)


@pytest.fixture
def build(tmp_path):
    """Build files of the given content at a voxel size of 1. Return the report and the voxels' values."""

    def build(suffix, *contents, **options):
        sources = [saved(tmp_path, f"{i}{suffix}", content) for i, content in enumerate(contents)]
        report = tcl.build(sources, tmp_path / "scene.tlt", voxel_size=1, **options)
        return report, {name: values.tolist() for name, values in voxels(report.path)[1].items()}

    return build


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".las", las(np.array([[0, 0, 0], [0, 0, 900]]), withheld=[0, 1])),
        (".laz", las(np.array([[0, 0, 0], [0, 0, 900]]), None, True, 6, withheld=[0, 1], synthetic=[1, 0])),
        (".csv", "X,Y,Z,Withheld\n0,0,0,0\n0,0,900,1\n"),
        (".csv", "name,x,y,z\na,0,0,0\nTotal,0,0,900\n"),
        (".csv", "name,x,y,z\na,0,0,0\n#2,0,0,900\n"),
        (".xyz", "0 0 0\n1 0 -9999\n"),
        (".xyz", "0 0 0\n1 0 -3.4028235e+38\n"),
        (".asc", "ncols 2 nrows 1 xllcorner 0 yllcorner 0 cellsize 1 nodata_value 255 0 255"),
        (".npy", npy(np.float32([[0, 0, 0], [9.96921e36, 0, 0]]))),
        (
            ".ply",
            ply(
                "binary_little_endian",
                {
                    "vertex": (
                        [*XYZ, "float opacity", *(f"float f_dc_{i}" for i in range(3))],
                        [[0, 0, 0, -2, 0, 0, 0], [0, 0, 900, -9, 0, 0, 0]],
                    )
                },
            ),
        ),
    ],
    ids=range(10),
)
def test_absent_points_are_dropped_and_counted(build, suffix, content):
    report, _ = build(suffix, content)
    assert (report.shape, report.item_count, report.dropped_count) == ((1, 1, 1), 2, 1)


def test_a_height_of_minus_9999_among_its_like_is_a_height(build):
    assert build(".xyz", "0 0 -9999\n0 0 -9950\n")[0].voxel_count == 2


@pytest.mark.parametrize(("dtype", "scale"), [("i2", None), ("f4", None), ("i8", None), ("i4", 0.5)])
def test_declared_no_data_has_no_say(tmp_path, dtype, scale):
    cloud = laspy.create(point_format=6)
    scaling = {"scales": [scale], "offsets": [0]} if scale else {}
    cloud.add_extra_dim(laspy.ExtraBytesParams("width", dtype, no_data=[-9999], **scaling))
    cloud.x, cloud.y, cloud.z = [0, 0, 0, 2], [0] * 4, [0] * 4
    cloud.points.array["width"] = [-9999, 12 / (scale or 1), -9999, -9999]
    cloud.write(tmp_path / "a.las")
    out = tcl.build(tmp_path / "a.las", tmp_path / "scene.tlt", voxel_size=1, attributes=["width"]).path
    np.testing.assert_array_equal(voxels(out)[1]["width"], [12, np.nan])
    assert root_values(out)["width"] == 12


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("class", [2, 6, 6, ""], 6),
        ("zone", [2, 6, 6, "", ""], 6),
        ("intensity", [10, 20, ""], 15),
        ("Intensity", [10, 500, 900], 470),
        ("temp", [20.5, -9999, 21.5], 21),
        ("id", [9007199254740993], 9007199254740993),
    ],
)
def test_cells_in_one_voxel(build, name, cells, expected):
    text = f"x,y,z,{name}\n" + "".join(f"0,0,0,{cell}\n" for cell in cells)
    assert build(".csv", text, attributes=[name])[1] == {name: [expected]}


def test_classes_are_labels_in_any_format(build):
    rows = [[0, 0, 0, value] for value in (2, 6, 6)]
    data = ply("ascii", {"vertex": ([*XYZ, "float scalar_Classification"], rows)})
    assert build(".ply", data, attributes=["classification"])[1] == {"classification": [6]}
    data = las(SPOT, classification=[1, 1, 2])
    assert build(".las", data, attributes=["classification"])[1] == {"classification": [2]}


def test_whole_numbers_in_one_tile_join_fractions_in_the_next(build):
    tiles = ["x,y,z,temp\n0,0,0,20\n", "x,y,z,temp\n0,0,0,20.5\n"]
    assert build(".csv", *tiles, attributes=["temp"])[1] == {"temp": [20.25]}


def test_a_missing_colour_has_no_say(build):
    _, values = build(".csv", "x,y,z,r,g,b\n0,0,0,10,20,30\n0,0,0,,,\n1,0,0,,,\n")
    assert values == {"color": [[10, 20, 30], [255, 255, 255]]}


def test_a_survey_has_one_colour_depth(build):
    dark, bright = las(SPOT, [[200, 220, 240]] * 3), las(SPOT + 1, [[51400, 25700, 0]] * 3)
    assert build(".las", dark, bright)[1] == {"color": [[0, 0, 0], [200, 100, 0]]}
    assert build(".las", dark, dark, bright)[1] == {"color": [[200, 220, 240], [200, 100, 0]]}


def test_a_volume_is_a_quantity_and_a_threshold_chooses(build):
    data = npy(np.int16([[[-1000, 0, 300, 500]]]))
    report, values = build(".npy", data, attributes=["value"])
    assert (values["value"], root_values(report.path)["value"]) == ([-1000, 0, 300, 500], -50)
    assert build(".npy", data, attributes=["value"], threshold=300)[1] == {"value": [300, 500]}
    with pytest.raises(ValueError, match="threshold chooses"):
        build(".xyz", "0 0 0", threshold=1)


def test_dask_builds_a_source_listed_twice(tmp_path):
    from distributed import Client

    source = saved(tmp_path, "a.xyz", "0 0 0\n1 1 1\n")
    with Client(processes=False, dashboard_address=None, n_workers=1) as client:
        report = tcl.build([source, source], tmp_path / "a.tlt", voxel_size=1, executor=client.get_executor())
    assert (report.item_count, report.voxel_count) == (4, 2)


def test_the_warnings_of_other_processes_arrive(tmp_path):
    source = saved(tmp_path, "a.obj", "mtllib gone.mtl\nusemtl m\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor, pytest.warns(match="gone.mtl"):
        tcl.build(source, tmp_path / "a.tlt", resolution=4, executor=executor)


@pytest.mark.parametrize("other", [tcl.Points([[9, 0, 0]]), tcl.Voxels([[9, 0, 0]]), box(9.1, 9.2)])
def test_a_quantity_that_a_source_lacks_has_no_say_at_coarser_levels(tmp_path, other):
    measured = tcl.Points(SPOT, intensity=np.uint16(500), label=np.uint8(7))
    path = tcl.build([measured, other], tmp_path / "a.tlt", voxel_size=1).path
    values = voxels(path)[1]
    np.testing.assert_array_equal(values["intensity"], np.float32([500, np.nan]), strict=True)
    np.testing.assert_array_equal(values["label"], np.uint8([7, 0]), strict=True)
    assert np.ravel(root_values(path)["intensity"]).tolist() == [500]
    with pytest.raises(ValueError, match="some sources lack 'time'"):
        tcl.build([tcl.Points(SPOT, time=np.int64(2**60 + 1)), other], path, voxel_size=1)
