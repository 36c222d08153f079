"""Which columns of a table of points hold the position, the colour and the attributes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.arrays.types import Array, Float64s
from treeletcl.data.crs import FOOT, LON_LAT, US_FOOT, System
from treeletcl.data.merge_rules import UNIT
from treeletcl.data.no_data import without_no_data
from treeletcl.readers.clouds import RawPoints
from treeletcl.readers.colors import unpack_rgb
from treeletcl.readers.reading import Request

# In each, earlier spellings win: a file with both X and Longitude is read by X.
_AXES = (
    ("x", "easting", "east", "e", "longitude", "lon", "long", "lng"),
    ("y", "northing", "north", "n", "latitude", "lat"),
    ("z", "elevation", "elev", "height", "altitude", "alt", "h"),
)
_CHANNELS = (("red", "r", "rf"), ("green", "g", "gf"), ("blue", "b", "bf"))
_FILLER = {
    "pos",
    "position",
    "point",
    "points",
    "coord",
    "coordinate",
    "scalar",
    "diffuse",
    "color",
    "colour",
}
_GEOGRAPHIC = {"longitude", "lon", "long", "lng", "latitude", "lat"}
_UNITS = {
    spelling: metres
    for spellings, metres in {
        "m meter meters metre metres": 1.0,
        "km kilometers kilometres": 1e3,
        "dm": 0.1,
        "cm centimeters centimetres": 1e-2,
        "mm millimeters millimetres": 1e-3,
        "um \xb5m \u03bcm micron microns": 1e-6,
        "nm": 1e-9,
        "ft foot feet ift": FOOT,
        "ftus usft usfeet sft ussurveyfoot ussurveyfeet": US_FOOT,
        "in inch inches": 0.0254,
        "yd yards": 0.9144,
        "deg degree degrees dd \xb0": 0.0,
    }.items()
    for spelling in spellings.split()
}
"""The metres in each unit, and 0 for degrees."""
_MOST_GUESSED_COLUMNS = 32
_LEAST_RASTER_ROWS, _RASTER_CORRELATION = 8, 0.9
_EXAMPLE = "such as columns='x,y,z,intensity,red,green,blue' (--columns), with _ for one to skip"


def plain(name: str) -> str:
    """Return a name without case, unit or decoration: ``"//X [m]"`` and ``"pos_x"`` are both ``"x"``."""
    words = re.findall(r"[^\W_]+", UNIT.sub("", name).lower())
    kept = [word for word in words if word not in _FILLER and word not in _UNITS]
    return "".join(kept or words)


def unit_of(name: str) -> float | None:
    """Return the unit in a name such as ``"z [mm]"`` or ``"height_in_ft"``: its metres, or 0 for degrees."""
    marked = UNIT.findall(name)
    words = re.findall(r"[^\W_]+|\xb0", (marked[-1] if marked else name).lower())
    words = ["".join(words), *(word for word in words if word != "in")] if marked else words[:0:-1]
    return next((_UNITS[word] for word in words if word in _UNITS), None)


def find_triple(names: Sequence[str], spellings: Sequence[Sequence[str]] = _AXES) -> list[int] | None:
    """Return the columns of x, y and z (or of other `spellings`), if `names` has all three."""
    keys = [plain(name) for name in names]
    found = [next((keys.index(key) for key in choices if key in keys), -1) for choices in spellings]
    return None if -1 in found else found


def is_axis(name: str) -> bool:
    """Return whether a name is a spelling of x, y or z."""
    return any(plain(name) in spellings for spellings in _AXES)


def find_color(names: Sequence[str]) -> list[int] | None:
    """Return the columns of red, green and blue, or else the one column that packs all three."""
    packed = [i for i, name in enumerate(names) if plain(name) in ("rgb", "rgba")]
    return find_triple(names, _CHANNELS) or packed[:1] or None


def stack_color(channels: Sequence[Array]) -> Array:
    """Return (n, 3) colours from the columns that `find_color` gives."""
    return np.stack(channels).T if len(channels) == 3 else unpack_rgb(channels[0])


def _system(names: Sequence[str]) -> System:
    """Return the units that the names of x, y and z give, and whether they are longitude and latitude."""
    x, y, z = map(unit_of, names)
    is_angle = [
        unit == 0 or (unit is None and plain(name) in _GEOGRAPHIC)
        for name, unit in zip(names, (x, y), strict=False)
    ]
    if z == 0 or is_angle[0] != is_angle[1]:
        raise ValueError(f"its columns {list(names)} mix angles and lengths; name them in order, {_EXAMPLE}")
    return System(LON_LAT if is_angle[0] else None, (x or None, y or None, z))


@dataclass(frozen=True)
class Columns:
    """The numbers of the columns to read."""

    position: list[int]
    color: list[int] | None
    attributes: dict[str, int]
    withheld: int | None
    """LAS's flag for a deleted point, which its conversions to other formats keep."""
    system: System

    @classmethod
    def named(cls, names: Sequence[str], request: Request) -> "Columns":
        """Find the columns by their names. Raise if a needed one is missing or ambiguous."""
        position, color = find_triple(names), find_color(names)
        if not position:
            raise ValueError(f"its columns {list(names)[:20]} lack x, y or z; name them in order, {_EXAMPLE}")
        keys = [plain(name) for name in names]
        attributes = {
            name: names.index(name) if name in names else keys.index(plain(name))
            for name in request.attributes
            if name in names or plain(name) in keys
        }
        used = position + (color or [])
        if len(attributes) < len(request.attributes):
            others = [name for i, name in enumerate(names) if keys[i] and i not in used]
            request.check(dict.fromkeys([*attributes, *others]))
        for column in [*used, *attributes.values()]:
            if [name.lower() for name in names].count(names[column].lower()) > 1:
                raise ValueError(f"two columns are called {names[column]!r}; name them in order, {_EXAMPLE}")
        withheld = keys.index("withheld") if "withheld" in keys else None
        return cls(position, color, attributes, withheld, _system([names[i] for i in position]))

    @property
    def used(self) -> list[int]:
        flags = [] if self.withheld is None else [self.withheld]
        return sorted({*self.position, *(self.color or []), *self.attributes.values(), *flags})

    def batch(self, table: Sequence[Array] | dict[int, Array]) -> RawPoints:
        """Return the points in a table, which is indexed by column."""
        axes = np.stack([table[i] for i in self.position])
        axes[2] = without_no_data(axes[2])
        positions = axes.T
        if self.withheld is not None and (withheld := table[self.withheld] > 0).any():
            positions = np.where(withheld[:, None], np.nan, positions)
        return RawPoints(
            positions,
            stack_color([table[i] for i in self.color]) if self.color else None,
            {k: without_no_data(np.ascontiguousarray(native(table[i]))) for k, i in self.attributes.items()},
        )


def check_guessed_color(batch: RawPoints) -> None:
    """Refuse columns that looked like colours in the first rows, but turn out to be negative."""
    if batch.color is not None and (darkest := np.fmin.reduce(batch.color, None, initial=0)) < -0.25:
        raise ValueError(f"a colour is {darkest:g}; if it is something else, name the columns, {_EXAMPLE}")


def native(values: Array) -> Array:
    """Return `values` in this machine's byte order."""
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def given_names(columns: str, width: int) -> list[str]:
    """Return the names in a ``columns=`` option."""
    names = re.split(r"\s*,\s*" if "," in columns else r"\s+", columns.strip())
    if len(names) > width:
        raise ValueError(f"columns={columns!r} names {len(names)} columns; the file has {width}")
    return names


def guess_names(rows: Float64s, *, is_pts: bool = False) -> list[str]:
    """Name the columns of a table without a header from its first `rows`, unless they allow two readings.

    The first three columns of numbers are the position. Three more of unit length are a normal. Three
    in the range of colours are the colour.
    """
    names = ["_"] * rows.shape[1]
    free = [i for i in range(len(names)) if not np.isnan(rows[:, i]).all()]
    if len(free) < 3:
        free = list(range(len(names)))
    rows = rows[np.isfinite(rows[:, free]).all(axis=1)]

    def claim(columns: Sequence[int], *labels: str) -> None:
        for column, label in zip(columns, labels, strict=True):
            names[column] = label
            free.remove(column)

    def triples() -> list[list[int]]:
        return [free[i : i + 3] for i in range(len(free) - 2) if free[i + 2] == free[i] + 2 and len(rows)]

    def refuse(doubt: str) -> ValueError:
        return ValueError(f"it has no header, and {doubt}; name the columns in order, {_EXAMPLE}")

    if len(rows) > 2 and (len(free) > _MOST_GUESSED_COLUMNS or _is_raster(rows[:, free])):
        raise refuse(f"its {len(free)} columns could be a raster, or a point each")
    is_numbered = len(free) > 3 and len(rows) > 1 and _is_numbering(rows[:, free[:4]])
    claim(free[:3], "x", "y", "z")
    for triple in triples():
        if _is_normal(rows[:, triple]):
            claim(triple, "nx", "ny", "nz")
            break
    colors = [triple for triple in triples() if _is_color(rows[:, triple])]
    # Four columns in a row fit a colour: it is intensity and RGB, or RGB and alpha. The odd one out is the
    # one with another range, or the one that never changes.
    if len(colors) == 2 and colors[0][0] + 1 == colors[1][0]:
        before, after = rows[:, colors[0][0]], rows[:, colors[1][2]]
        if is_pts or (before.max() > 255 >= rows[:, colors[1]].max()):
            colors = colors[1:]
        elif after.max() > 255 >= rows[:, colors[0]].max() or (after == 255).all():
            colors = colors[:1]
        elif (np.ptp(before) == 0) != (np.ptp(after) == 0):
            colors = colors[1:] if np.ptp(before) == 0 else colors[:1]
    if len(colors) > 1:
        raise refuse(f"the colour could start in column {colors[0][0] + 1} or {colors[1][0] + 1}")
    if colors:
        claim(colors[0], "red", "green", "blue")
    if is_numbered and free:
        raise refuse("column 1 counts up or alone is whole, so it could be x or a point's number")
    if len(free) == 1:
        claim(free[:1], "intensity")
    return names


def _is_raster(rows: Float64s) -> bool:
    """Return whether the columns could be a raster's heights: unlike x, y and z, each is near the next.

    Three columns must also rise and fall together, since a small object at (100, 100, 100) is near too.
    """
    with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
        low, high = np.percentile(rows, [10, 90])
        steps = np.median(np.abs(np.diff(rows, axis=1)), axis=0)
        are_near = bool((steps < 0.2 * max(np.median(np.abs(rows)), (high - low) / 2)).all())
        if rows.shape[1] != 3 or not are_near:
            return are_near
        # Equal columns are points along the diagonal, as people make for a test.
        is_diagonal = (np.ptp(np.diff(rows, axis=1), axis=0) < 1e-9).any()
        together = np.diagonal(np.corrcoef(rows.T), 1) > _RASTER_CORRELATION
        return bool(len(rows) >= _LEAST_RASTER_ROWS and together.all() and not is_diagonal)


def _is_numbering(rows: Float64s) -> bool:
    """Return whether four columns could be a number, x, y and z. Numbers may restart or be shuffled."""
    is_whole = [not (column % 1).any() for column in rows.T]
    if not is_whole[0] or not any(is_whole[1:]):
        return is_whole[0]
    rising = np.mean(np.diff(rows[:, 0]) > 0) if len(rows) > 2 else 0
    if np.mean(np.diff(rows[:, 1]) == 0) < 0.5:
        return bool(rising >= (0.75 if is_whole[3] else 0.5))
    # Column 2 seldom changes, so these may be the x and y of a grid, where x rises and restarts too.
    # Take column 1 for a number only if it never restarts, or if column 3 is too large for a height.
    return bool((rising == 1 and not is_whole[3]) or (rising >= 0.5 and np.abs(rows[:, 2]).min() > 1e4))


def _is_normal(values: Float64s) -> bool:
    """Whether every row has a length of 1 or 0."""
    lengths = np.linalg.norm(np.clip(values, -2, 2), axis=1)
    return bool(lengths.any() and ((np.abs(lengths - 1) < 0.02) | (lengths == 0)).all())


def _is_color(values: Float64s) -> bool:
    """Whether three columns are fractions up to about 1, or whole numbers up to 65535."""
    top = values.max()
    is_fractions = top < 2 and np.mean(values > 1) < 0.2
    return bool(values.min() >= 0 and (is_fractions or (top <= 65535 and (values % 1 == 0).all())))
