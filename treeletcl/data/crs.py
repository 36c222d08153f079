"""Coordinate systems and units: the one place where positions are converted.

pyproj is imported only for a source that names a system. Its network access is never turned on.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treeletcl.arrays.types import Array, Float64s
from treeletcl.errors import SourceError

LON_LAT = "OGC:CRS84"
"""The system of columns that are only known to be longitude and latitude: WGS 84."""
FOOT, US_FOOT = 0.3048, 1200 / 3937

_UNIT_NAMES = {1.0: "metre", FOOT: "foot", US_FOOT: "US survey foot"}
_NAMED_UNIT = re.compile(r" \((m|ft|ftUS)\)$")
_UTM_REACH = 1e6
"""How far east or west of a UTM zone's middle a scene may reach, in metres. Lengths there are 1.2% off."""
_AS_THEY_ARE = "or give crs='none' (--crs none) to take the numbers as they are"


class System(NamedTuple):
    """What coordinates mean, as far as that is known. x is east or longitude, whatever order `crs` has."""

    crs: str | None = None
    """WKT, or a code such as ``"EPSG:25832"``."""
    units: tuple[float | None, float | None, float | None] = (None, None, None)
    """The metres in a unit of x, y and z. These override the units of `crs`."""
    unknown: bytes | None = None
    """The raw description of an unrecognized projection. Sources can be joined only if theirs are equal."""

    def assuming(self, crs: str | None) -> "System":
        """Return this system with `crs`, unless it names one of its own."""
        is_open = not self.crs or (self.crs == LON_LAT and crs and _parts(crs)[0].is_geographic)
        return self._replace(crs=crs, unknown=None) if is_open and crs else self


def is_known(crs: str) -> bool:
    """Return whether a text describes a coordinate system with an x and a y."""
    try:
        return len(_parts(crs)[0].axis_info) >= 2
    except ValueError:
        return False


def recorded(crs: str) -> System:
    """Return the system that an export records, or raise `ValueError`."""
    if not is_known(crs):
        raise ValueError(f"its coordinate system {crs[:80]!r} is not understood")
    return System(crs)


def as_wkt1(crs: str) -> str:
    """Return a system in the first version of WKT, which LAS prescribes, unless that can't express it."""
    from pyproj.exceptions import CRSError

    try:
        return str(_parse(crs).to_wkt("WKT1_GDAL"))
    except CRSError:
        return crs


def name_of(crs: str) -> str:
    """Return a system's name, such as ``"WGS 84 / UTM zone 32N"``."""
    return str(_parse(crs).name)


def is_same_map(first: str, second: str) -> bool:
    """Return whether two systems agree on x and y."""
    return first == second or bool(_parts(first)[0].equals(_parts(second)[0], ignore_axis_order=True))


def scene_system(source: System, point: Array | None) -> System:
    """Return the system in which voxels are cubes: the source's own, with the unit of x on every axis.

    Longitude and latitude become metres in the UTM zone of `point`. The result's `crs` is WKT, and agrees
    with its `units`.
    """
    if not source.crs:
        unit = next(filter(None, source.units), None)
        return System(None, (unit, unit, unit))
    flat, vertical = _parts(source.crs)
    unit = _units(source)[0] or 1.0
    flat = _projected(flat, point) if flat.is_geographic else _in_unit(flat, unit)
    if vertical:
        from pyproj.crs import CompoundCRS

        vertical = _in_unit(vertical, unit)
        flat = CompoundCRS(f"{flat.name} + {vertical.name}", [flat, vertical])
    # Parsing updates old datum names, so go through it twice to get a text that is stable.
    return System(_parse(flat.to_wkt()).to_wkt(), (unit, unit, unit))


@functools.lru_cache(64)
def conversion(source: System, target: System) -> Callable[[Array], Float64s] | None:
    """Return the function from finite (n, 3) positions in `source` to `target`, or None if they are the same.

    What either leaves unknown is taken to be as in the other. A ValueError names both systems if there is no
    sound way from one to the other.
    """
    before, after = _units(source), _units(target)
    scale = np.array([a / b if a and b else 1.0 for a, b in zip(before, after, strict=True)])
    if source.crs and target.crs:
        heights = [_parts(crs)[1] for crs in (source.crs, target.crs)]
        if all(heights) and heights[0].datum != heights[1].datum:
            raise ValueError(
                f"heights in {heights[0].name} can't be joined with heights in {heights[1].name}; "
                f"convert one of them, {_AS_THEY_ARE}"
            )
        if not is_same_map(source.crs, target.crs):
            return _reprojection(source.crs, target.crs, before, after, scale[2])
    return None if np.allclose(scale, 1, rtol=1e-12, atol=0) else lambda positions: positions * scale


def _reprojection(
    source: str, target: str, before: list[float | None], after: list[float | None], height_scale: float
) -> Callable[[Array], Float64s]:
    import pyproj

    start, end = _parts(source)[0], _parts(target)[0]
    try:
        if start.is_geocentric or end.is_geocentric:
            raise pyproj.exceptions.ProjError("z is no height")
        transformer = pyproj.Transformer.from_crs(start, end, always_xy=True, allow_ballpark=False)
    except pyproj.exceptions.ProjError:
        raise ValueError(
            f"there is no conversion from {start.name} to {end.name}; convert the sources, {_AS_THEY_ARE}"
        ) from None
    into, out_of = (
        [unit / own if unit and own else 1.0 for unit, own in zip(units, _units(System(crs)), strict=True)]
        for units, crs in ((before, source), (after, target))
    )
    is_utm = "UTM zone" in end.name and end.axis_info[0].unit_name == "metre"

    def convert(positions: Array) -> Float64s:
        result = np.array(positions.T, np.float64, order="C")
        result *= np.array([into[0], into[1], height_scale])[:, None]
        transformer.transform(result[0], result[1], inplace=True)
        fits = np.isfinite(result[0]) & np.isfinite(result[1])
        if is_utm:
            fits &= (np.abs(result[0] - 5e5) < _UTM_REACH) & (np.abs(result[1]) < 1.5e7)
        if not fits.all():
            raise ValueError(
                f"the point {tuple(positions[fits.argmin()].tolist())} in {start.name} lies outside "
                f"{end.name}; remove it, project the sources yourself, {_AS_THEY_ARE}"
            )
        result[:2] /= np.array(out_of[:2])[:, None]
        return result.T

    return convert


@functools.lru_cache(64)
def _parse(crs: str) -> Any:
    try:
        import pyproj
    except ModuleNotFoundError as error:
        raise SourceError(
            "coordinate systems need pyproj; install it with: pip install 'treeletcl[formats]'"
        ) from error
    try:
        return pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        raise ValueError(
            f"{crs[:80]!r} is no coordinate system; give WKT or a code such as EPSG:25832"
        ) from None


@functools.lru_cache(64)
def _parts(crs: str) -> tuple[Any, Any]:
    """Return the horizontal system, and the vertical one or None."""

    def unbound(system: Any) -> Any:
        return system.source_crs if system.is_bound else system

    whole = _parse(crs)
    if parts := unbound(whole).sub_crs_list:
        return parts[0], unbound(parts[1]) if parts[1].is_vertical else None
    return whole.to_2d() if len(whole.axis_info) == 3 and not whole.is_geocentric else whole, None


def _units(system: System) -> list[float | None]:
    """Return the metres in a unit of each axis; None for an angle or an unknown unit."""
    x, y, z = system.units
    if not system.crs:
        unit = x or y or z
        return [x or unit, y or unit, z or unit]
    flat, vertical = _parts(system.crs)
    height = z or (vertical and vertical.axis_info[0].unit_conversion_factor)
    if flat.is_geographic:
        return [None, None, height or 1.0]
    unit = x or y or flat.axis_info[0].unit_conversion_factor
    return [x or unit, y or unit, height or unit]


def _in_unit(crs: Any, unit: float) -> Any:
    """Return a system whose axes count in `unit` metres."""
    if math.isclose(crs.axis_info[0].unit_conversion_factor, unit, rel_tol=1e-12):
        return crs
    name = next((name for size, name in _UNIT_NAMES.items() if math.isclose(size, unit)), f"{unit:g} m")
    whole = crs.to_json_dict()
    fields = whole.get("source_crs", whole)
    for axis in fields["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": name, "conversion_factor": unit}
    fields["name"] = f"{_NAMED_UNIT.sub('', fields['name'])} ({name})"
    for part in fields, fields["coordinate_system"]:
        part.pop("id", None)
    return _parse(json.dumps(whole))


def _projected(geographic: Any, point: Array | None) -> Any:
    """Return the UTM zone of a point, on its own datum. Near the poles, where there is none, UPS."""
    from pyproj.crs import ProjectedCRS
    from pyproj.crs.coordinate_operation import UTMConversion

    if point is None:
        raise ValueError(
            f"only points can be projected from {geographic.name}; project meshes and voxels first"
        )
    longitude, latitude = np.degrees(point[:2] * geographic.axis_info[0].unit_conversion_factor).tolist()
    if not (abs(longitude) <= 360 and abs(latitude) <= 90):
        raise ValueError(
            f"({point[0]:g}, {point[1]:g}) is no longitude and latitude in {geographic.name}; "
            f"correct the system or the columns, {_AS_THEY_ARE}"
        )
    if not -80 <= latitude <= 84:
        return _parse("EPSG:5041" if latitude > 0 else "EPSG:5042")
    zone, hemisphere = int((longitude + 180) // 6) % 60 + 1, "N" if latitude >= 0 else "S"
    if geographic.name.startswith("WGS 84"):
        return _parse(f"EPSG:{(32600 if hemisphere == 'N' else 32700) + zone}")
    name = f"{geographic.name} / UTM zone {zone}{hemisphere}"
    return ProjectedCRS(UTMConversion(str(zone), hemisphere), name, geodetic_crs=geographic.geodetic_crs)
