"""A scene's queries on its device: which kernel each runs, and what it returns."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from treeletcl.data.filters import Filter
from treeletcl.errors import SceneError
from treeletcl.scene.batches import Arrays, QueryItems
from treeletcl.scene.rays import brought_near, is_far
from treeletcl.scene.results import Crossings, Hits, Lookup, Nearest
from treeletcl.scene.running import Fields, Query, Rejected, Runner
from treeletcl.streaming.streamer import Streamer
from treeletcl.system import memory_bytes
from treeletcl.tree.header import Header
from treeletcl.tree.info import SceneInfo
from treeletcl.tree.selecting import attribute_named

_RAYS, _MARCHES, _NEAR = "ray_queries.cl", "march_queries.cl", "near_queries.cl"
_HIT, _VOXEL = ("hit", bool, ()), ("voxel", np.int64, (3,))
_CAST = Query(
    "cast",
    _RAYS,
    (_HIT, ("t", float, ()), _VOXEL, ("normal", np.int8, (3,))),
    with_values=True,
    takes_beams=True,
)
_OCCLUDED = Query("occluded", _RAYS, (_HIT,), takes_beams=True)
_COUNT = Query("count_crossings", _MARCHES, (("count", np.uint32, ()),))
_LIST = Query(
    "list_crossings", _MARCHES, (("t_in", float, ()), ("t_out", float, ()), _VOXEL), with_values=True
)
_LOOKUP = Query("lookup", _NEAR, (_HIT,), with_values=True, is_ordered=True)
_NEAREST = Query(
    "nearest",
    _NEAR,
    (_HIT, ("distance", float, ()), _VOXEL),
    with_values=True,
    scratch_bytes=24,
    is_ordered=True,
)
_OVERLAPS = Query("overlaps", _NEAR, (_HIT,), is_ordered=True)
_SAMPLED_RAYS = 256
"""A large `cast_all` first counts this many of its rays, to refuse early what can't fit in memory."""


class Queries:
    """The built-in kernels of one scene. `Scene` describes each."""

    cast_query, list_query = _CAST, _LIST

    def __init__(self, streamer: Streamer, header: Callable[[], Header]) -> None:
        self._header, self.runner = header, Runner(streamer, header)

    def rays(self, origins: Arrays, directions: Arrays, t_max: Arrays, t_min: Arrays) -> QueryItems:
        triples = {"origins": origins, "directions": directions}
        return QueryItems.of(self.runner.bridge, triples, {"t_max": t_max, "t_min": t_min})

    def cast(self, rays: QueryItems, where: Filter | None) -> Hits:
        fields = self._trace(functools.partial(self.runner.run, self.cast_query, where=where), rays)
        fields = {name: rays.result(array) for name, array in fields.items()}
        geometry = fields["t"], fields["voxel"], fields["normal"]
        return Hits(fields["hit"], *geometry, self._attributes(fields), fields.get("instance"))

    def occluded(self, rays: QueryItems, where: Filter | None) -> Any:
        return rays.result(
            self._trace(functools.partial(self.runner.run, _OCCLUDED, where=where), rays)["hit"]
        )

    def cast_all(self, rays: QueryItems, where: Filter | None) -> Crossings:
        fields = self._trace(functools.partial(self._crossings, where=where), rays)
        fields = {name: rays.result(array, by_item=False) for name, array in fields.items()}
        times = fields["t_in"], fields["t_out"]
        return Crossings(
            fields["offsets"], *times, fields["voxel"], self._attributes(fields), fields.get("instance")
        )

    def integrate(self, rays: QueryItems, name: str | None, where: Filter | None) -> Any:
        shape: tuple[int, ...] = ()
        integrand, need = "1.0f", "TCL_NO_VALUE"
        if name is not None:
            attribute = attribute_named(self._header(), name)
            index = self._header().schema.attributes.index(attribute)
            shape, integrand, need = attribute.dtype.shape, f"tcl_get_{index}(hit, component)", "TCL_VALUE"
        defines = ("COMPONENTS", math.prod(shape)), ("INTEGRAND(hit, component)", integrand), ("NEED", need)
        query = Query("integrate", _MARCHES, (("sum", float, shape),), False, 8 * math.prod(shape), defines)
        return rays.result(self._trace(functools.partial(self.runner.run, query, where=where), rays)["sum"])

    def lookup(self, coords: Arrays, where: Filter | None) -> Lookup:
        batch = QueryItems.of_indices(self.runner.bridge, coords, "coords")
        fields = {name: batch.result(array) for name, array in self.runner.run(_LOOKUP, batch, where).items()}
        return Lookup(fields["hit"], self._attributes(fields))

    def nearest(self, points: Arrays, max_distance: Arrays, where: Filter | None) -> Nearest:
        batch = QueryItems.of(self.runner.bridge, {"points": points}, {"max_distance": max_distance})
        try:
            found = self.runner.run(_NEAREST, batch, where)
        except Rejected:
            (points, limits), info = batch.on_host().values(), SceneInfo.of(self._header())
            batch.refuse("points", points, ~np.isfinite(points).all(axis=1), "is not finite")
            batch.refuse("max_distance", limits, np.isnan(limits), "is NaN")
            too_far = is_far(points, info) & (limits > 2**27 * info.voxel_size)
            batch.refuse(
                "points", points, too_far, "is over 2**27 voxels away, so needs a max_distance below that"
            )
            raise _too_far_out("points") from None
        fields = {name: batch.result(array) for name, array in found.items()}
        return Nearest(fields["hit"], fields["distance"], fields["voxel"], self._attributes(fields))

    def overlaps(self, lows: Arrays, highs: Arrays, where: Filter | None) -> Any:
        batch = QueryItems.of(self.runner.bridge, {"lows": lows, "highs": highs}, {})
        try:
            return batch.result(self.runner.run(_OVERLAPS, batch, where)["hit"])
        except Rejected:
            low, high = batch.on_host().values()
            batch.refuse("lows", low, np.isnan(low).any(axis=1), "has a NaN")
            batch.refuse("highs", high, np.isnan(high).any(axis=1), "has a NaN")
            batch.refuse("lows", low, (low > high).any(axis=1), "lies above its box's high corner")
            raise _too_far_out("boxes") from None

    def _attributes(self, fields: Fields) -> dict[str, Any]:
        return {
            attribute.name: fields[index] for index, attribute in enumerate(self._header().schema.attributes)
        }

    def _crossings(self, rays: QueryItems, where: Filter | None) -> Fields:
        """Count each ray's rows, and then list them."""
        header, count = self._header(), rays.item_count
        if count > 16 * _SAMPLED_RAYS:
            most = memory_bytes() // (24 + 2 * rays.dtype.itemsize + header.schema.value_bytes)
            if count * min(sum(header.high) - sum(header.low), header.voxel_count) > most:
                sample = self.runner.run(
                    _COUNT, rays, where, spacing=count // _SAMPLED_RAYS | 1, to_host=True
                )
                # Drop the 8 longest, so that outliers in the sample can't refuse a call that would fit.
                estimate = int(np.sort(sample["count"])[:-8].mean() * count)
                if estimate > 2 * most:
                    raise MemoryError(
                        f"these rays cross about {estimate:.2g} voxels, and memory holds {most:.2g} rows; "
                        "cast fewer a call, limit them by t_max or a filter, or use integrate"
                    )
        offsets = np.zeros(count + 1, np.int64)
        np.cumsum(
            self.runner.run(_COUNT, rays, where, to_host=True)["count"], dtype=np.int64, out=offsets[1:]
        )
        return self.runner.run(self.list_query, rays, where, offsets=offsets) | {"offsets": offsets}

    def _trace(self, run: Callable[[QueryItems], Fields], rays: QueryItems) -> Fields:
        """Run a query of rays. If some start too far off for a kernel, move them nearer and run it again."""
        try:
            return run(rays)
        except Rejected:
            pass
        near, skipped = brought_near(rays, SceneInfo.of(self._header()))
        try:
            fields = run(near)
        except Rejected:
            raise _too_far_out("rays") from None
        if "offsets" in fields:
            skipped = skipped.repeat(np.diff(fields["offsets"]))
        with np.errstate(over="ignore"):
            for name in fields.keys() & {"t", "t_in", "t_out", "sum"}:
                fields[name] = (fields[name] + (0 if name == "sum" else skipped)).astype(rays.dtype)
        return fields


def _too_far_out(what: str) -> SceneError:
    return SceneError(f"The scene lies too far from the origin for float64 {what} to tell its voxels apart")
