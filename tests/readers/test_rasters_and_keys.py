"""Rasters that are no lists of points, and LAS projections that only GeoTIFF keys spell out."""

import struct
import sys

import laspy
import numpy as np
import pyproj
import pytest

import treeletcl as tcl
from treeletcl.data import crs

HEIGHTS = "101.5 102.5 104.1 103.2\n100.5 101.5 103.7 104.9\n99.25 100.1 101.6 103.3\n"


@pytest.mark.parametrize(
    ("start", "fault"),
    [
        ("north: 30\nsouth: 0\neast: 40\nwest: 0\nrows: 3\ncols: 4\n", "GRASS"),
        ("DSAA\n4 3\n0 30\n0 20\n99 105\n", "Surfer"),
        ("", "raster"),
    ],
)
def test_a_raster_is_not_read_as_points(tmp_path, start, fault):
    (tmp_path / "a.asc").write_text(start + HEIGHTS)
    with pytest.raises(tcl.SourceError, match=fault):
        tcl.build(tmp_path / "a.asc", tmp_path / "a.tlt")


def test_a_raster_of_three_columns_is_refused_and_a_small_cloud_is_not(tmp_path):
    random = np.random.default_rng(0)
    cloud = 100 + random.random((30, 3))
    np.savetxt(tmp_path / "cloud.txt", cloud, "%.2f")
    np.savetxt(tmp_path / "raster.txt", cloud + random.random((30, 1)).cumsum(axis=0), "%.2f")
    assert tcl.build(tmp_path / "cloud.txt", tmp_path / "a.tlt").item_count == 30
    with pytest.raises(tcl.SourceError, match="raster"):
        tcl.build(tmp_path / "raster.txt", tmp_path / "a.tlt")
    assert tcl.build(tmp_path / "raster.txt", tmp_path / "a.tlt", columns="x,y,z").item_count == 30


def tile(path, position, keys):
    doubles = [value for value in keys.values() if isinstance(value, float)]
    rows = [(1, 1, 0, len(keys))] + [
        (key, 34736, 1, doubles.index(value)) if isinstance(value, float) else (key, 0, 1, value)
        for key, value in keys.items()
    ]
    las = laspy.create(point_format=0, file_version="1.2")
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", np.array(rows, "<u2").tobytes()))
    las.vlrs.append(laspy.VLR("LASF_Projection", 34736, "", struct.pack(f"<{len(doubles)}d", *doubles)))
    las.xyz = np.array([position], float)
    las.write(path)
    return path


OWN = {1024: 1, 2048: 4269, 3072: 32767}
OREGON = {
    3075: 8,
    3076: 9002,
    3078: 43.0,
    3079: 45.5,
    3084: -120.5,
    3085: 41.75,
    3086: 1312335.958,
    3087: 0.0,
}


@pytest.mark.parametrize(
    "keys",
    [{3074: 16010, 3076: 9001}, {3075: 1, 3076: 9001, 3080: -123.0, 3081: 0.0, 3082: 5e5, 3092: 0.9996}],
)
def test_spelled_out_projections_are_converted(tmp_path, keys):
    x, y = pyproj.Transformer.from_crs(2992, 26910).transform(636005, 849005)
    first = tile(tmp_path / "a.las", (636005, 849005, 405), OWN | OREGON)
    second = tile(tmp_path / "b.las", (x, y, 405 * 0.3048), OWN | keys)
    report = tcl.build([first, second], tmp_path / "a.tlt", voxel_size=10)
    assert report.voxel_count == 1
    assert pyproj.CRS(report.crs).axis_info[0].unit_name == "foot"


def test_a_missing_pyproj_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    las = laspy.create(point_format=6, file_version="1.4")
    las.header.add_crs(pyproj.CRS(26910))
    las.xyz = np.array([(5e5, 5e6, 0)])
    las.write(tmp_path / "a.las")
    crs._parse.cache_clear()
    monkeypatch.setitem(sys.modules, "pyproj", None)
    with pytest.raises(tcl.SourceError, match="need pyproj") as refusal:
        tcl.build(tmp_path / "a.las", tmp_path / "a.tlt", voxel_size=1)
    assert "damaged" not in str(refusal.value)


def test_projections_that_are_not_understood_join_only_their_like(tmp_path):
    a, b, c = (
        tile(tmp_path / f"{name}.las", (5, 5, 5), OWN | {3075: 22, 3076: 9001, 3080: longitude})
        for name, longitude in (("a", 9.0), ("b", 9.0), ("c", 15.0))
    )
    assert tcl.build([a, b], tmp_path / "a.tlt", voxel_size=1).crs is None
    with pytest.raises(tcl.SourceError, match="projection of its own"):
        tcl.build([a, c], tmp_path / "a.tlt", voxel_size=1)
    assert tcl.build([a, c], tmp_path / "a.tlt", voxel_size=1, crs="none").voxel_count == 1
