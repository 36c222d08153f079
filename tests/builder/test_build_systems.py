"""Coordinate systems, units, and points that lie far from the rest."""

import subprocess
import sys

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from laspy.vlrs.vlrlist import VLRList

import treeletcl as tcl
from tests.builder.built import as_set, box, voxels
from tests.readers.source_files import examples, saved

pytestmark = pytest.mark.filterwarnings("ignore:the points lie far apart")

CORNERS = np.indices((2, 2, 2)).reshape(3, -1).T
# On the middle meridian of zone 32 at 45 degrees north, a degree is 78,847 m by 111,132 m.
DEGREES = CORNERS * (300 / 78847, 330 / 111132, 45) + (9, 45, 100)
SURVEY = CORNERS * (300, 330, 45) + (500000.5, 4982950.5, 100.5)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "scene.tlt"


def text(folder, name, header, rows):
    return saved(folder, name, "\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def las(path, positions, wkt=None, keys=None, scale=1e-3, extended=False):
    cloud = laspy.create(point_format=6 if wkt else 1)
    cloud.header.scales, cloud.header.offsets = [scale, scale, 1e-3], np.floor(positions[0])
    cloud.x, cloud.y, cloud.z = positions.T
    if wkt:
        cloud.evlrs = VLRList()
        (cloud.evlrs if extended else cloud.vlrs).append(
            WktCoordinateSystemVlr(pyproj.CRS(wkt).to_wkt("WKT1_GDAL"))
        )
    if keys:
        cloud.vlrs.append(record := GeoKeyDirectoryVlr())
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
        record.geo_keys_header.number_of_keys = len(keys)
    cloud.write(path)
    return path


def sides(report):
    return pytest.approx(np.multiply(report.shape, report.voxel_size), abs=1)


def test_longitude_and_latitude_become_metres(tmp_path, out):
    saved(tmp_path, "c.prj", pyproj.CRS(4326).to_wkt("WKT1_ESRI"))
    for source, options in [
        (text(tmp_path, "a.csv", "Latitude,Longitude,Alt", DEGREES[:, [1, 0, 2]]), {}),
        (text(tmp_path, "b.csv", "x [deg],y [deg],z [ft]", DEGREES / (1, 1, 0.3048)), {}),
        (text(tmp_path, "c.csv", "", DEGREES), {}),
        (text(tmp_path, "d.csv", "", DEGREES), {"crs": "EPSG:4326"}),
        (text(tmp_path, "d.csv", "", DEGREES), {"columns": "lon,lat,alt"}),
        (las(tmp_path / "a.las", DEGREES, "EPSG:4326", scale=1e-7), {}),
        (las(tmp_path / "b.las", DEGREES, "EPSG:4326", scale=1e-7, extended=True), {}),
        (las(tmp_path / "c.laz", DEGREES, keys={1024: 2, 2048: 4326}, scale=1e-7), {}),
        (tcl.Points(DEGREES), {"crs": 4326}),
    ]:
        report = tcl.build(source, out, resolution=1024, **options)
        assert sides(report) == (300, 330, 45), source
        assert report.origin == pytest.approx((500000, 4982950.4, 100), abs=0.1), source
        assert pyproj.CRS(report.crs).to_epsg() == 32632


def test_the_command_names_the_system(tmp_path, out):
    source = las(tmp_path / "a.las", DEGREES, "EPSG:4258", scale=1e-7)
    line = [sys.executable, "-m", "treeletcl", "build", source, "-o", out]
    assert "ETRS89 / UTM zone 32N" in subprocess.check_output(line, text=True)


@pytest.mark.parametrize("place", [(179.999, -16), (-70, -33), (20, 88), (350, 10)])
def test_lengths_hold_anywhere_on_earth(out, place):
    east = pyproj.Geod(ellps="WGS84").fwd(*place, 90, 500)[:2]
    report = tcl.build(tcl.Points([(*place, 0), (*east, 0)]), out, voxel_size=1, crs="EPSG:4326")
    assert np.linalg.norm(np.diff(voxels(out)[0], axis=0)) == pytest.approx(500, rel=0.01), report


def test_tiles_in_two_zones_join(tmp_path, out):
    in_33 = np.transpose(pyproj.Transformer.from_crs(32632, 32633).transform(*SURVEY.T))
    tiles = [
        las(tmp_path / "a.las", SURVEY[:4], "EPSG:32632"),
        las(tmp_path / "b.las", in_33, keys={3072: 32633}),
    ]
    report = tcl.build(tiles, out, voxel_size=1, memory=0)
    assert (report.item_count, pyproj.CRS(report.crs).to_epsg()) == (12, 32632)
    assert as_set(voxels(out)[0]) == as_set(np.floor(SURVEY))
    assert tcl.build(tiles, out, voxel_size=1, crs="none").voxel_count == 12
    with pytest.raises(tcl.SourceError, match=r"zone 33N.*zone 32N.*no system is known for the arrays"):
        tcl.build([*tiles, tcl.Points(SURVEY)], out)
    assert tcl.build([*tiles, tcl.Points(in_33)], out, voxel_size=1, crs="EPSG:32633").crs.count("zone 33N")


def test_heights_take_the_unit_of_x(tmp_path, out):
    feet = SURVEY / (1, 1, 1200 / 3937)
    for source in [
        text(tmp_path, "a.csv", "x [m], y [m], z [mm]", SURVEY * (1, 1, 1000)),
        text(tmp_path, "b.csv", "x_m,y_km,height_in_cm", SURVEY * (1, 0.001, 100)),
        text(tmp_path, "c.csv", "x,y,z\nm,m,mm", SURVEY * (1, 1, 1000)),
        text(tmp_path, "d.csv", "E (m),N (m),H (US survey feet)", feet),
        las(tmp_path / "a.las", feet, keys={3072: 32767, 2048: 4269, 3076: 9001, 4099: 9003}),
        las(tmp_path / "b.las", feet, keys={3072: 26910, 4096: 5703, 4099: 9003}),
        las(tmp_path / "c.las", feet, "EPSG:26910+6360"),
    ]:
        report = tcl.build(source, out, voxel_size=1)
        assert as_set(voxels(out)[0]) == as_set(np.floor(SURVEY)), source
    assert [axis.unit_name for axis in pyproj.CRS(report.crs).axis_info] == ["metre"] * 3


def test_the_first_tile_gives_the_unit(tmp_path, out):
    feet = text(tmp_path, "a.csv", "x [ft],y [ft],z [ft]", SURVEY / 0.3048)
    tcl.build([feet, text(tmp_path, "b.csv", "x [m],y [m],z [m]", SURVEY)], out, voxel_size=1)
    assert as_set(voxels(out)[0]) == as_set(np.floor(SURVEY / 0.3048))
    tiles = [las(tmp_path / "a.las", SURVEY / 0.3048, keys={3072: 26910, 3076: 9002})]
    report = tcl.build([*tiles, las(tmp_path / "b.las", SURVEY, "EPSG:26910")], out, voxel_size=1)
    assert as_set(voxels(out)[0]) == as_set(np.floor(SURVEY / 0.3048))
    assert pyproj.CRS(report.crs).axis_info[0].unit_name == "foot"


def test_what_cannot_be_placed_is_refused(tmp_path, out):
    heights = [las(tmp_path / f"{code}.las", SURVEY, f"EPSG:25832+{code}") for code in (5783, 5709)]
    for source, options, cause in [
        (text(tmp_path, "a.csv", "x,y,z", DEGREES), {}, "a.csv.*seem to be degrees.*--crs"),
        (tcl.Points(DEGREES), {}, "the arrays.*seem to be degrees"),
        (text(tmp_path, "b.csv", "lon,lat,alt", SURVEY), {}, "b.csv.*no longitude and latitude"),
        (text(tmp_path, "c.csv", "lon,lat,alt", [*DEGREES, (-120, 40, 0)]), {}, r"\(-120.0, 40.0.*outside"),
        ([heights[0], saved(tmp_path, "a.glb", examples()["strip.glb"])], {}, "y is up in .*a.glb, and z"),
        (heights, {}, "NAP height.*DHHN92 height"),
        (box((9, 45, 0), (10, 46, 1)), {"crs": "EPSG:4326"}, "only points"),
        (tcl.Points(SURVEY), {"crs": "EPSG:1"}, "crs is 'EPSG:1'"),
    ]:
        with pytest.raises((tcl.SourceError, ValueError), match=cause):
            tcl.build(source, out, **options)


def test_a_stray_point_never_coarsens_the_rest(tmp_path, out):
    ground = tcl.Points(np.random.default_rng(0).random((20_000, 3)) * (100, 100, 0.1))
    alone = tcl.build(ground, out)
    for fill in -3.4e38, np.finfo(float).max:
        report = tcl.build([ground, tcl.Points([[5, 5, fill]])], out)
        assert (report.voxel_count, report.dropped_count) == (alone.voxel_count, 1)
    assert tcl.build([ground, tcl.Points([[1e6, 5, 5]])], out).voxel_size < 2 * alone.voxel_size
    for far, options in (1e9, {}), (1e20, {}), (1e6, {"resolution": 512}):
        with pytest.raises(ValueError, match=r"point \(5, .*, 7\) of .*far.xyz lies far"):
            tcl.build([ground, saved(tmp_path, "far.xyz", f"1 1 0\n5 {far} 7")], out, **options)
