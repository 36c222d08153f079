"""Which columns of a table of points hold the position, the colour and the attributes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treeletcl.readers.clouds import Batch
from treeletcl.readers.reading import Request
from treeletcl.sources import Array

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
_LENGTHS = {"m", "mm", "cm", "km", "ft", "feet", "meters", "metres", "deg"}
_EXAMPLE = "such as columns='x,y,z,intensity,red,green,blue' (--columns), with _ for one to skip"
UNIT = re.compile(r"\([^()]*\)|\[[^][]*\]")


def plain(name: str) -> str:
    """Return a name without case, unit or decoration: ``"//X [m]"`` and ``"pos_x"`` are both ``"x"``."""
    words = re.findall(r"[^\W_]+", UNIT.sub("", name).lower())
    kept = [word for word in words if word not in _FILLER and word not in _LENGTHS]
    return "".join(kept or words)


def find_triple(names: Sequence[str], spellings: Sequence[Sequence[str]] = _AXES) -> list[int] | None:
    """Return the columns of x, y and z (or of other `spellings`), if `names` has all three."""
    keys = [plain(name) for name in names]
    found = [next((keys.index(key) for key in choices if key in keys), -1) for choices in spellings]
    return None if -1 in found else found


def is_axis(name: str) -> bool:
    """Return whether a name is a spelling of x, y or z."""
    return any(plain(name) in spellings for spellings in _AXES)


def find_color(names: Sequence[str]) -> list[int] | None:
    """Return the columns of red, green and blue, if `names` has all three."""
    return find_triple(names, _CHANNELS)


@dataclass(frozen=True)
class Columns:
    """The numbers of the columns to read."""

    position: list[int]
    color: list[int] | None
    attributes: dict[str, int]

    @classmethod
    def named(cls, names: Sequence[str], request: Request) -> "Columns":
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
        return cls(position, color, attributes)

    @property
    def used(self) -> list[int]:
        return sorted({*self.position, *(self.color or []), *self.attributes.values()})

    def batch(self, table: Sequence[Array] | dict[int, Array]) -> Batch:
        """Pick from a table's columns."""
        return Batch(
            np.stack([table[i] for i in self.position], axis=1),
            np.stack([table[i] for i in self.color], axis=1) if self.color else None,
            {name: np.ascontiguousarray(native(table[i])) for name, i in self.attributes.items()},
        )


def native(values: Array) -> Array:
    """Return `values` in this machine's byte order."""
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def given_names(columns: str, width: int) -> list[str]:
    """Return the names in a ``columns=`` option."""
    names = re.split(r"\s*,\s*" if "," in columns else r"\s+", columns.strip())
    if len(names) > width:
        raise ValueError(f"columns={columns!r} names {len(names)} columns; the file has {width}")
    return names


def guess_names(rows: Array, *, is_pts: bool = False) -> list[str]:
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

    is_numbered = len(free) > 3 and len(rows) > 2 and _is_numbering(rows[:, free[0]], rows[:, free[3]])
    claim(free[:3], "x", "y", "z")
    for triple in triples():
        if _is_normal(rows[:, triple]):
            claim(triple, "nx", "ny", "nz")
            break
    colors = [triple for triple in triples() if _is_color(rows[:, triple])]
    # Beside a colour, a column that never changes is its alpha, or an intensity that was not measured.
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
        raise refuse("column 1 counts up, so it could be x or a point's number")
    if len(free) == 1:
        claim(free[:1], "intensity")
    return names


def _is_numbering(first: Array, fourth: Array) -> bool:
    return bool((first % 1 == 0).all() and (np.diff(first) > 0).all() and (fourth % 1 != 0).any())


def _is_normal(values: Array) -> bool:
    lengths = np.linalg.norm(np.clip(values, -2, 2), axis=1)
    return bool(lengths.any() and ((np.abs(lengths - 1) < 0.02) | (lengths == 0)).all())


def _is_color(values: Array) -> bool:
    top = values.max()
    return bool(values.min() >= 0 and (top <= 1 or (top <= 65535 and (values % 1 == 0).all())))
