"""The coordinate system of a LAS file, from its WKT or its GeoTIFF keys."""

import struct
from typing import Any, BinaryIO

from treeletcl.crs import FOOT, LON_LAT, US_FOOT, System, is_known

_USER, _WKT, _KEYS = "LASF_Projection", 2112, 34735
_EXTENDED_HEADER = struct.Struct("<2x16sHQ32x")
_MOST_RECORDS, _MOST_BYTES = 1 << 10, 1 << 20
_MODEL, _GEODETIC, _PROJECTED, _LENGTH_UNIT, _VERTICAL, _HEIGHT_UNIT = 1024, 2048, 3072, 3076, 4096, 4099
_IS_GEOGRAPHIC, _IS_GEOCENTRIC = 2, 3
_UNITS = {9001: 1.0, 9002: FOOT, 9003: US_FOOT, 9036: 1000.0, 1025: 0.001, 1033: 0.01}


def read_system(file: BinaryIO, header: Any) -> System:
    """WKT goes first. Keys may add the unit of heights, and give the units of a system that has no code."""
    records = _records(file, header)
    entries = records.get(_KEYS, b"")[8:]
    keys = {
        key: value
        for key, place, _, value in struct.iter_unpack("<4H", entries[: len(entries) // 8 * 8])
        if not place
    }
    length, height = _UNITS.get(keys.get(_LENGTH_UNIT, 0)), _UNITS.get(keys.get(_HEIGHT_UNIT, 0))
    wkt = records.get(_WKT, b"").partition(b"\0")[0].decode(errors="replace")
    if wkt and is_known(wkt):
        return System(wkt, (None, None, None if "VERT" in wkt else height))
    # A projected system names the geodetic one that it is based on, too.
    model = keys.get(_MODEL, 1 if _PROJECTED in keys or _GEODETIC not in keys else _IS_GEOGRAPHIC)
    code = keys.get(_GEODETIC if model in (_IS_GEOGRAPHIC, _IS_GEOCENTRIC) else _PROJECTED)
    names = [f"EPSG:{code}+{keys[_VERTICAL]}"] if _VERTICAL in keys else []
    crs = next(filter(is_known, [*names, f"EPSG:{code}"]), None) if code and code < 32767 else None
    return System(crs or (LON_LAT if model == _IS_GEOGRAPHIC else None), (length, length, height))


def _records(file: BinaryIO, header: Any) -> dict[int, bytes]:
    """laspy would read every extended record, and waveforms are among them."""
    records = {record.record_id: record.record_data_bytes() for record in header.vlrs.get_by_id(_USER)}
    place, end = header.start_of_first_evlr, file.seek(0, 2)
    for _ in range(min(header.number_of_evlrs, _MOST_RECORDS)):
        if place + _EXTENDED_HEADER.size > end:
            break
        file.seek(place)
        user, number, size = _EXTENDED_HEADER.unpack(file.read(_EXTENDED_HEADER.size))
        if user.startswith(_USER.encode()):
            records[number] = file.read(min(size, _MOST_BYTES))
        place += _EXTENDED_HEADER.size + size
    return records
