"""The coordinate system of a LAS file, from its WKT or its GeoTIFF keys."""

import struct
from typing import Any, BinaryIO

from treeletcl.data.crs import FOOT, LON_LAT, US_FOOT, System, is_known

_USER, _WKT, _KEYS, _DOUBLES = "LASF_Projection", 2112, 34735, 34736
_EXTENDED_HEADER = struct.Struct("<2x16sHQ32x")
_MOST_RECORDS, _MOST_BYTES = 1 << 10, 1 << 20
_MODEL, _GEODETIC, _PROJECTED, _LENGTH_UNIT, _VERTICAL, _HEIGHT_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_IS_GEOGRAPHIC, _IS_GEOCENTRIC = 2, 3
_UNITS = {9001: 1.0, 9002: FOOT, 9003: US_FOOT, 9036: 1000.0, 1025: 0.001, 1033: 0.01}
_DATUM, _ANGLE_UNIT, _PROJECTION, _METHOD, _DEGREE, _USER_DEFINED = 2050, 2054, 3074, 3075, 9102, 32767
_METHODS = {1: "tmerc", 8: "lcc", 11: "aea"}
"""Transverse Mercator, Lambert's conformal cone with two parallels, and Albers, by their names in PROJ."""
_PARAMETERS = {
    "lat_1": (3078,),
    "lat_2": (3079,),
    "lon_0": (3080, 3084, 3088),
    "lat_0": (3081, 3085, 3089),
    "x_0": (3082, 3086),
    "y_0": (3083, 3087),
    "k_0": (3092, 3093),
}
"""Writers differ in which of several keys they use."""


def read_system(file: BinaryIO, header: Any) -> System:
    """Return a file's system: its WKT if that is known, or else what its GeoTIFF keys say.

    The keys may also add the unit of heights to a WKT, or define a projection that has no EPSG code.
    """
    records = _records(file, header)
    entries = records.get(_KEYS, b"")[8:]
    rows, doubles = (
        list(struct.iter_unpack("<4H", entries[: len(entries) // 8 * 8])),
        records.get(_DOUBLES, b""),
    )
    keys = {key: value for key, location, _, value in rows if not location}
    numbers = {
        key: struct.unpack_from("<d", doubles, 8 * index)[0]
        for key, location, _, index in rows
        if location == _DOUBLES and 8 * index + 8 <= len(doubles)
    }
    length, height = _UNITS.get(keys.get(_LENGTH_UNIT, 0)), _UNITS.get(keys.get(_HEIGHT_UNIT, 0))
    wkt = records.get(_WKT, b"").partition(b"\0")[0].decode(errors="replace")
    if wkt and is_known(wkt):
        return System(wkt, (None, None, None if "VERT" in wkt else height))
    # A projected system names the geodetic one that it is based on, too.
    model = keys.get(_MODEL, 1 if _PROJECTED in keys or _GEODETIC not in keys else _IS_GEOGRAPHIC)
    code = keys.get(_GEODETIC if model in (_IS_GEOGRAPHIC, _IS_GEOCENTRIC) else _PROJECTED)
    names = [f"EPSG:{code}+{keys[_VERTICAL]}"] if _VERTICAL in keys else []
    crs = next(filter(is_known, [*names, f"EPSG:{code}"]), None) if code and code < _USER_DEFINED else None
    is_defined = keys.get(_METHOD) or 0 < keys.get(_PROJECTION, 0) < _USER_DEFINED
    if not crs and is_defined and model not in (_IS_GEOGRAPHIC, _IS_GEOCENTRIC):
        crs = _own_projection(keys, numbers, length)
        described = sorted(item for item in (keys | numbers).items() if _GEODETIC <= item[0] < _VERTICAL)
        return System(crs, (length, length, height), None if crs else repr(described).encode())
    return System(crs or (LON_LAT if model == _IS_GEOGRAPHIC else None), (length, length, height))


def _own_projection(keys: dict[int, int], numbers: dict[int, float], length: float | None) -> str | None:
    """Return the projection that the keys spell out, in metres, if its method and its datum are known."""
    from pyproj.crs import (  # type: ignore[attr-defined]
        CRS,
        CoordinateOperation,
        Datum,
        GeographicCRS,
        ProjectedCRS,
    )
    from pyproj.exceptions import CRSError

    found = {name: numbers[key] for name, own in _PARAMETERS.items() for key in own if key in numbers}
    try:
        if 0 < keys.get(_PROJECTION, 0) < _USER_DEFINED:
            conversion: Any = CoordinateOperation.from_epsg(keys[_PROJECTION])
        elif keys.get(_METHOD) in _METHODS and length and keys.get(_ANGLE_UNIT, _DEGREE) == _DEGREE:
            metres = {name: found[name] * length for name in ("x_0", "y_0") if name in found}
            conversion = CRS(proj=_METHODS[keys[_METHOD]], **found | metres).coordinate_operation
        else:
            return None
        if 0 < keys.get(_GEODETIC, 0) < _USER_DEFINED:
            geodetic = CRS.from_epsg(keys[_GEODETIC])
        else:
            datum = Datum.from_epsg(keys.get(_DATUM, 0))
            geodetic = GeographicCRS(datum.name, datum)
        name = f"{geodetic.name} / {conversion.method_name}"
        return str(ProjectedCRS(conversion, name, geodetic_crs=geodetic).to_wkt())
    except CRSError:
        return None


def _records(file: BinaryIO, header: Any) -> dict[int, bytes]:
    """Return the projection records by id. laspy would read all extended ones, huge waveforms included."""
    records = {record.record_id: record.record_data_bytes() for record in header.vlrs.get_by_id(_USER)}
    location, end = header.start_of_first_evlr, file.seek(0, 2)
    for _ in range(min(header.number_of_evlrs, _MOST_RECORDS)):
        if location + _EXTENDED_HEADER.size > end:
            break
        file.seek(location)
        user, number, size = _EXTENDED_HEADER.unpack(file.read(_EXTENDED_HEADER.size))
        if user.startswith(_USER.encode()):
            records[number] = file.read(min(size, _MOST_BYTES))
        location += _EXTENDED_HEADER.size + size
    return records
