import numpy as np
import pytest

from tests.readers.source_files import items, saved
from treeletcl import SourceError
from treeletcl.readers import clouds, words

POINTS = [[1234.5, -2.25, 3], [4, 5, 6.5]]
COLORS = [[10, 20, 30], [40, 50, 255]]


@pytest.mark.parametrize(
    "text",
    [
        "1234.5 -2.25 3 10 20 30\n4 5 6.5 40 50 255",
        "\ufeff1234.5,-2.25,3,10,20,30\r\n4,5,6.5,40,50,255\r\n",
        "\ufeff1234.5 -2.25 3 10 20 30\r4 5 6.5 40 50 255\r",
        "  1234.5   -2.25\t3 10 20 30 \n\n     4.0   +5e0\t6.5 40 50 255 # last\n",
        "1234.5\t-2.25\t3\t10 20 30\n4\t5\t6.5\t40 50 255\n",
        "1234.5\t-2.25\t3\t10\t20\t30\n4\t\t5\t\t6.5\t40\t50\t255\n",
        "1234.5, -2.25, 3, 10, 20, 30,\n4, 5, 6.5, 40, 50, 255,\n",
        "1234,5 -2,25 3 10 20 30\n4 5 6,5 40 50 255\n",
        "sep=;\nSurvey\n\nX;Y;Z;R;G;B\nm;m;m;;;\n1.234,5;\u22122,25;3;10;20;30\n;;;;;\n4;5;6,5;40;50;255\n",
        '"Red","Green","X","Y","Blue","Z"\n10,20,"1,234.5",-2.25,30,3\n"40","50",4,5,255,6.5\n',
        "//X Y Z Rf Gf Bf\n2\n1234.5 -2.25 3 0.039 0.078 0.118\n4 5 6.5 0.157 0.196 1\n",
        "# x y z are in metres as usual here\n1234.5 -2.25 3 2570 5140 7710\n4 5 6.5 10280 12850 65535\n",
        "X [m] Y [m] Z [m] r g b\n1234.5 -2.25 3 10 20 30\nX Y Z r g b\n4 5 6.5 40 50 255\nEND\n",
        "id\tname\tNorthing\tEasting\tElevation\tr\tg\tb\n1\toak 1\t-2.25\t1234.5\t3\t10\t20\t30\n"
        "2\toak 2\t5\t4\t6.5\t40\t50\t255\nTotal\t\t2.75\t1238.5\t9.5\t50\t70\t285\n",
        'note,x,y,z,r,g,b\n"two\nlines, 1",1234.5,-2.25,3,10,20,30\n#7,7,7,7,7,7,7\n'
        '12" pipe,4,5,6.5,40,50,255\n',
        "x,y,z,rgb\n1234.5,-2.25,3,660510\n4,5,6.5,2634495\n",
        "name,x,y,z,r,g,b\nA,1234.5,-2.25,3,10,20,30\nTotal station,4,5,6.5,40,50,255\n",
        "x y z r g b note\n1234.5 -2.25 3 10 20 30 old oak 12\n4 5 6.5 40 50 255\n",
        "1234.5,-2.25,3,10,20,30,kerb\n4,5,6.5,40,50,255,kerb, left\n",
        "1234.5 -2.25 3 10 20 30\n4 5 6.5 40 50 255 checked twice\n",
        ",0,1,2,3,4,5\n0,1234.5,-2.25,3,10,20,30\n1,4,5,6.5,40,50,255\n",
        "1234.5 -2.25 3 0 0 1 10 20 30\n4 5 6.5 0.6 0.8 0 40 50 255\n",
        "1234.5 -2.25 3 10 20 30 255\n4 5 6.5 40 50 255 255\n",
        "1234.5 -2.25 3 900 10 20 30\n4 5 6.5 7 40 50 255\n",
        "h\xf6he,x,y,z,r,g,b\n1,1234.5,-2.25,3,10,20,30\n1,4,5,6.5,40,50,255\n".encode("cp1252"),
    ],
)
def test_every_way_to_save_a_cloud_gives_the_same(tmp_path, text):
    positions, attributes = items(saved(tmp_path, "a.txt", text))
    assert positions.tolist() == POINTS
    assert attributes["color"].tolist() == COLORS


@pytest.mark.parametrize("rest", ["0 0 1", "-0.6 0 0.8", "0 0 0", "17", "1.5 2.5 300.5"])
def test_other_columns_are_not_taken_for_colour(tmp_path, rest):
    assert items(saved(tmp_path, "a.xyz", f"1 2 3 {rest}\n4 5 6 {rest}\n"))[1] == {}


def test_pts_holds_several_scans_with_intensity_before_colour(tmp_path):
    path = saved(tmp_path, "a.pts", "1\n1234.5 -2.25 3 7 10 20 30\n1\n4 5 6.5 9 40 50 255\n")
    positions, attributes = items(path, attributes=["intensity"])
    assert (positions.tolist(), attributes["color"].tolist()) == (POINTS, COLORS)
    assert attributes["intensity"].tolist() == [7, 9]
    with pytest.raises(SourceError, match="declares 3 points and holds 1"):
        items(saved(tmp_path, "b.pts", "3\n1 2 3\n"))


def test_missing_coordinates_pass_through_as_nan(tmp_path):
    positions, _ = items(saved(tmp_path, "a.csv", "x,y,z\n,2,3\n1,NaN,3\n#N/A,2,3\n1,2,-inf\n1,2,3\n"))
    assert np.isfinite(positions).all(axis=1).tolist() == [False] * 4 + [True]
    assert len(items(saved(tmp_path, "b.csv", "x,y,z\n1,,\n1,2,\n"))[0]) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 3 5 10 20 30\n4 5 6 6 40 50 60\n", "column 4 or 5.*--columns"),
        ("1,10.5,20.5,3.5\n2,11.5,21.5,3.5\n3,12.5,22.5,3.5\n", "counts up.*--columns"),
        ("1,10.5,20.5,3.5,7\n2,11.5,21.5,3.5,7\n1,12.5,22.5,3.5,8\n2,13.5,23.5,3,8\n", "point's number"),
        ("1,105,205,35,7\n2,115,215,35,7\n3,125,225,35,8\n", "point's number"),
        ("7,10.5,20.5,3.5\n3,11.5,21.5,3.5\n1,12.5,22.5,3.5\n", "point's number"),
        pytest.param(("5.5 " * 40 + "\n") * 3, "could be a raster", id="raster"),
        ("1,10.5,20.5,3.5,EP\n2,10.5,21.5,3.5,EP\n", "point's number"),
        ("1,500000,4000000,3,7\n2,500000,4000001,3,7\n1,500000,4000002,3,7\n", "point's number"),
        ("lon,y,z\n1,2,3\n", "mix angles and lengths"),
        ("ncols 2\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\n1 2 3\n", "declares 4 cells and holds 3"),
        ("ncols 2\nnrows 2\nxllcorner 0\nyllcorner 0\n1 2 3 4\n", "cellsize"),
        ("P1 1 2 3 oak\nP2 4 5 6 oak\nP 3 7 8 9 oak\n", "line 3 has 6 columns"),
        ("lat,lon,depth\n1,2,3\n", "lack x, y or z"),
        ("x,y,z,z\n1,2,3,4\n", "two columns"),
        ("x y z\n7 1 2 3\n", "header names 3 columns"),
        ("1,234\t2,345\t3,456\n", "decimals or thousands"),
        pytest.param("1 2 3 0 0 0\n" * 500 + "1 2 3 0 -1 0\n", "colour is -1.*--columns", id="late normal"),
        ("1,2,oops\n4,5,6\n", "line 1 has 'oops'"),
        ("x,y,z\n1,2,3\n#DIV/0!,5,6\n", "line 3 has '#DIV/0!'"),
        ("1 2 3\n4 5 6\n7 8", "line 3 has 2 columns"),
        ("x,y,z\n1,2,3\n4,5,6\n7,8,9,5\n", "line 4 has 4 columns"),
        ("1 2 3\n".encode("utf-16"), "UTF-16"),
        ("Dear reader,\nthis is a letter.\n", "three numbers"),
    ],
)
def test_doubts_and_faults_are_named(tmp_path, text, cause):
    with pytest.raises(SourceError, match=f"a.txt.*{cause}"):
        items(saved(tmp_path, "a.txt", text))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "text", [" " * 200_000 + "a\n1,2,3\n", ("1.5," * 20_000 + "1\n") * 2], ids=["blanks", "wide"]
)
def test_long_lines_take_linear_time(tmp_path, text):
    assert len(items(saved(tmp_path, "a.csv", text))[0]) in (1, 2)


def test_columns_settle_a_doubt(tmp_path):
    path = saved(tmp_path, "a.xyz", "9 -2.25 1234.5 3 10 20 30 1\n9 5 4 6.5 40 50 255 2\n")
    positions, attributes = items(path, columns="_,y,x,z,r,g,b,label", attributes=["label"])
    assert (positions.tolist(), attributes["color"].tolist()) == (POINTS, COLORS)
    assert attributes["label"].tolist() == [1, 2]
    with pytest.raises(SourceError, match="no attribute 'class'; it has label"):
        items(path, columns="_,y,x,z,r,g,b,label", attributes=["class"])


@pytest.mark.parametrize("held_bytes", [1 << 30, 5000])
def test_the_last_line_decides_the_dtype_and_not_the_depth(tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(words, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(clouds, "_HELD_IN_MEMORY", 2000)
    monkeypatch.setattr(clouds, "_HELD_ON_DISK", held_bytes)
    lines = "x,y,z,r,g,b,Kind,scalar_Weight\n" + "".join(f"{i},0,0,200,0,0,{i},1\n" for i in range(999))
    path = saved(tmp_path, "a.csv", lines + "999,0,0,65535,0,0,999,0.5\n")
    positions, attributes = items(path, 64, attributes=["kind", "weight"])
    assert positions[:, 0].tolist() == attributes["kind"].tolist() == list(range(1000))
    assert attributes["color"][:, 0].tolist() == [200] * 999 + [255]
    assert (attributes["kind"].dtype, attributes["weight"].dtype) == (np.int64, np.float64)
    with pytest.raises(SourceError, match="line 1001 has 'x1'"):
        items(saved(tmp_path, "b.csv", lines + "x1,0,0,0,0,0,0,0\n"))


@pytest.mark.parametrize("comment", ["", "# POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[]\n"])
def test_columns_leave_out_tails_of_any_length(tmp_path, comment):
    text = f"{comment}1 1234.5 -2.25 3 10 20 30 0.5 1 2 3 4\n{comment}2 4 5 6.5 40 50 255\n"
    positions, attributes = items(saved(tmp_path, "a.txt", text), columns="_,x,y,z,r,g,b")
    assert (positions.tolist(), attributes["color"].tolist()) == (POINTS, COLORS)


@pytest.mark.parametrize(
    "header",
    [
        "ncols 3\nnrows 2\nxllcorner 100\nyllcorner 200\ncellsize 50\n",
        "\ufeffNCOLS   3\r\nNROWS 2\r\nXLLCENTER 125\r\n"
        "YLLCENTER 225,0\r\nDX 50\r\nDY 50\r\nNODATA_value -9999\r\n",
    ],
)
def test_an_esri_grid_gives_a_point_for_each_cell(tmp_path, header):
    positions, _ = items(saved(tmp_path, "a.asc", header + "1 2 -9999 4\n5.5 6\n"))
    expected = [
        [125, 275, 1],
        [175, 275, 2],
        [225, 275, np.nan],
        [125, 225, 4],
        [175, 225, 5.5],
        [225, 225, 6],
    ]
    np.testing.assert_array_equal(positions, expected)


@pytest.mark.parametrize("ids", [[2**53 + 1, 7], [7, -(2**53) - 1], [2**64 - 1, 0]])
def test_long_integers_are_exact(tmp_path, ids):
    text = "x,y,z,id\n" + "".join(f"1,2,3,{each}\n" for each in ids)
    assert items(saved(tmp_path, "a.csv", text), attributes=["id"])[1]["id"].tolist() == ids
    with pytest.raises(SourceError, match="no type holds both"):
        items(saved(tmp_path, "a.csv", text + "1,2,3,0.5\n"), attributes=["id"])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("256 100 50", "200 100 50", [[255, 100, 50], [200, 100, 50]]),
        ("1.6 1 0.4", "0.2 0 0.4", [[255, 255, 102], [51, 0, 102]]),
        ("255 0 0", "1 1 1", [[255, 0, 0], [1, 1, 1]]),
        ("1 0 0", "1 1 1", [[255, 0, 0], [255, 255, 255]]),
    ],
)
def test_most_channels_decide_the_depth(tmp_path, first, second, expected):
    path = saved(tmp_path, "a.xyz", f"0 0 0 {first}\n1 0 0 {second}\n")
    assert items(path)[1]["color"].tolist() == expected
