"""A style applied to one scene: tables for its voxels' colour, opacity and glow, and a legend."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treeletcl.arrays.types import Array, Bytes, Float32s, Float64s
from treeletcl.data.filters import Filter
from treeletcl.render import tables
from treeletcl.render.amounts import MAX_GLOW, Amount
from treeletcl.render.colormaps import LAS_CLASSES, Colormap
from treeletcl.render.legend import Legend
from treeletcl.render.sampling import usual_limits
from treeletcl.render.style import VOLUME_SHADINGS, Style
from treeletcl.render.tables import Scalar, Table, color_entries
from treeletcl.scene.traced import Traced

_CLAY, _GREY = (204, 194, 180), (128, 128, 128)
_OWN_COLOR = "(tcl_get_color(hit, 0) | tcl_get_color(hit, 1) << 8 | tcl_get_color(hit, 2) << 16)"
_DIAGNOSTIC_COLORMAPS = {"depth": "gray", "treelet": "labels", "level": "labels", "steps": "magma"}
_VOLUME_COLORMAPS = {"volume": "magma", "maximum": "gray"}
_CURVE_ENTRIES = 4096
_VOLUME_THICKNESS = 40
"""By default, voxels of the highest value halve the light this often along the scene's longest side."""


class Materials:
    """`sample(attribute, looks_inside, where)` returns some of an attribute's values, for default limits."""

    def __init__(
        self, scene: Traced, style: Style, sample: Callable[[str, bool, Filter | None], Array]
    ) -> None:
        self._scene, self._info, self._style, self._sample = scene, scene.info, style, sample
        self.is_volume = style.shading in VOLUME_SHADINGS
        self._attribute = style.attribute
        if self._attribute is None and self.is_volume:
            self._attribute = next(
                iter(self._scalar_attributes()), "height" if style.shading == "maximum" else None
            )
        self.limits: tuple[float, float] | None = None
        self._legend: Callable[[], Legend | None] = lambda: None
        self.colors = self._colors()
        opacity, glow = self._opacity(), self._glow()
        self.densities = self._amounts(opacity, "opacity", 1, _density)
        self.glows = self._amounts(glow, "glow", 0, np.asarray)
        self.has_veil = style.shading in ("lit", "unlit") and (opacity.constant, glow.constant) != (1, 0)
        self.ignores_values = self._attribute is None and not self.is_volume
        """Whether the tables depend only on the attributes' types, and so stay valid after an edit."""
        if style.shading in _DIAGNOSTIC_COLORMAPS:
            # Keep the colour's code, though it isn't run, so that rays load the same treelets as for "lit".
            entries = color_entries(Colormap.of(_DIAGNOSTIC_COLORMAPS[style.shading]).ramp())
            self.colors = replace(self.colors, data=tables.ramp("0", (0, 1), entries, entries).data)

    @functools.cached_property
    def legend(self) -> Legend | None:
        """What the colours stand for, if they show an attribute."""
        return self._legend() if self._style.shading in ("lit", "unlit", *VOLUME_SHADINGS) else None

    def _scalar_attributes(self) -> list[str]:
        return [name for name, dtype in self._info.attributes.items() if not dtype.shape]

    def _scalar(self, name: str, option: str) -> Scalar:
        names = list(self._info.attributes)
        if name not in names:
            others = [*names, "height"] if option == "attribute" else names
            raise ValueError(f"{option} is {name!r}; this scene has {', '.join(others) or 'no attributes'}")
        return Scalar(names.index(name), self._info.attributes[name].base)

    def _colors(self) -> Table:
        info, style, name = self._info, self._style, self._attribute
        if name is None:
            clay = tables.constant(color_entries(_CLAY))
            if "color" not in info.attributes:
                return clay
            has_color = f"tcl_has_{list(info.attributes).index('color')}(hit)"
            return replace(clay, code=f"({has_color} ? (uint){_OWN_COLOR} : {clay.code})")
        title = style.legend if isinstance(style.legend, str) else name
        scalar = None if name == "height" and name not in info.attributes else self._scalar(name, "attribute")
        is_label = info.merge.get(name) == "mode" and style.limits is None
        default = _VOLUME_COLORMAPS.get(style.shading, "viridis")
        if is_label and not self.is_volume:
            default = "las" if name == "classification" else "labels"
        given = default if style.colormap is None else style.colormap
        colormap, map_name = Colormap.of(given), given if isinstance(given, str) else None
        goes_by_label = (
            colormap.kind == "table" or map_name == "labels" or (is_label and colormap.kind != "ramp")
        )
        if scalar and goes_by_label and style.shading != "maximum":
            return self._label_colors(scalar, name, title, colormap, map_name == "las")
        if colormap.kind == "table":
            if style.shading != "maximum":
                raise ValueError("a colormap by label needs an attribute with labels, not height")
            colormap = Colormap.of(default)
        return self._ramp_colors(scalar, name, title, colormap.ramp())

    def _ramp_colors(self, scalar: Scalar | None, name: str, title: str, colors: Bytes) -> Table:
        """With no scalar, it shows height."""
        info, axis = self._info, "xyz".index(self._info.up)
        if self._style.limits is not None:
            low, high = self._style.limits
        elif scalar:
            values = self._sample(name, self.is_volume or self._style.section is not None, self._style.where)
            low, high = usual_limits(values, 0.02 if self.is_volume else 2)
        else:
            low, high = info.bounds[:, axis]
            high = max(high, low + info.voxel_size)
        self.limits = limits = float(low), float(high)
        self._legend = lambda: Legend(title, colors, limits)
        ends = (low, high) if scalar else self._scene.to_tree([[low] * 3, [high] * 3])[:, axis].tolist()
        ramp = tables.ramp if self._style.shading == "maximum" else tables.fast_ramp
        return ramp(scalar or "height_of(view, hit)", ends, color_entries(colors), color_entries(_GREY))

    def _label_colors(self, scalar: Scalar, name: str, title: str, colormap: Colormap, is_las: bool) -> Table:
        colors, grey, is_cycle = colormap.colors, color_entries(_GREY), colormap.kind == "cycle"
        labels = np.arange(len(colors)) if colormap.labels is None else colormap.labels

        def legend() -> Legend:
            """It lists the labels of the user's own table, and otherwise those in a sample of the scene."""
            is_own = colormap.kind == "table" and not is_las
            found = labels if is_own else self._sample(name, True, self._style.where).astype(np.int64)
            shown = np.unique(found).tolist()
            known = dict(zip(labels.tolist(), colors.tolist(), strict=True))
            rows = [known.get(label % 2**32 % len(colors) if is_cycle else label, _GREY) for label in shown]
            names = [f"{n} {LAS_CLASSES[n][0]}" if is_las and n in LAS_CLASSES else str(n) for n in shown]
            return Legend(title, np.array(rows, np.uint8).reshape(-1, 3), labels=tuple(names))

        self._legend = legend
        if is_cycle:
            return tables.cycle(scalar, color_entries(colors), grey)
        return tables.by_label(scalar, labels, color_entries(colors), grey)

    def _opacity(self) -> Amount:
        style, info = self._style, self._info
        if style.opacity is not None:
            return Amount.of(style.opacity, "opacity", 1)
        if style.shading == "volume":
            most = _VOLUME_THICKNESS / max(np.ptp(info.voxel_bounds, axis=0).max(), 1)
            if self.limits is None or self._attribute not in info.attributes:
                return Amount(constant=1 - 2 ** (-most / 2))
            fractions = np.linspace(0, 1, 17)
            values, amounts = np.interp(fractions, (0, 1), self.limits), 1 - 2 ** (-most * fractions**2)
            return Amount(values=np.sort(values), amounts=amounts[values.argsort()])
        if self._has("transparency", "uint8"):
            return Amount("transparency", values=np.array([0, 255]), amounts=np.array([1, 0]))
        return Amount(constant=1)

    def _glow(self) -> Amount:
        if self._style.glow is not None:
            return Amount.of(self._style.glow, "glow", MAX_GLOW)
        return Amount("emission") if self._has("emission", "float16") else Amount(constant=0)

    def _has(self, name: str, dtype: str) -> bool:
        return name in self._info.attributes and self._info.attributes[name] == dtype

    def _amounts(
        self, amount: Amount, option: str, default_amount: float, convert: Callable[[Array], Array]
    ) -> Table:
        """Return a table of opacities or glows, each passed through `convert`.

        Labels that a table doesn't list get the `default_amount`. So does NaN, except on a curve, where it
        gets 0.
        """

        def entries(amounts: Array | float) -> Float32s:
            return convert(np.array(amounts, np.float64, ndmin=1)).astype(np.float32)

        if amount.constant is not None:
            return tables.constant(entries(amount.constant))
        scalar = self._scalar(amount.attribute or self._default_attribute(option), option)
        if amount.amounts is None:
            most = MAX_GLOW if option == "glow" and scalar.dtype.kind == "f" else 1
            top = 255 if scalar.dtype == np.uint8 else most
            return tables.fast_ramp(
                scalar, (0, top), entries(np.linspace(0, most, _CURVE_ENTRIES)), entries(default_amount)
            )
        if amount.labels is not None:
            return tables.by_label(scalar, amount.labels, entries(amount.amounts), entries(default_amount))
        assert amount.values is not None
        limits = amount.values[[0, -1]].tolist()
        curve = np.interp(np.linspace(limits[0], limits[1], _CURVE_ENTRIES), amount.values, amount.amounts)
        return tables.fast_ramp(scalar, limits, entries(curve), entries(0))

    def _default_attribute(self, option: str) -> str:
        """Return the attribute for a table or a curve that names none."""
        names = [self._attribute] if self._attribute in self._info.attributes else self._scalar_attributes()
        if len(names) != 1:
            raise ValueError(
                f"{option} doesn't say which attribute it goes by; name one of this scene's before its "
                f"table: {', '.join(names) or 'it has none that holds a number'}"
            )
        return str(names[0])


def _density(opacity: Float64s) -> Float64s:
    """Return how often one voxel's length halves the light. It is infinite for an opaque voxel."""
    with np.errstate(divide="ignore"):
        density: Float64s = np.abs(np.log2(1 - opacity))
    return density
