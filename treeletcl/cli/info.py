"""``treeletcl info``."""

import json
import re

from treeletcl.cli.common import command, json_option, print_json, print_rows, scene_argument
from treeletcl.display.sizes import format_size
from treeletcl.files.addresses import Location

_MOST_SHOWN = 100


@command("treeletcl info scan.tlt", "treeletcl info scan.tlt --json")
@scene_argument
@json_option
def info(path: Location, as_json: bool) -> None:
    """Describe a scene from its header. Needs no device."""
    from treeletcl.tree.info import SceneInfo
    from treeletcl.tree.opening import open_store

    with open_store(path) as store:
        scene = SceneInfo.of(store.header)
    attributes = {
        name: {"dtype": dtype.base.name, "shape": dtype.shape, "merge": scene.merge[name]}
        for name, dtype in scene.attributes.items()
    }
    if as_json:
        print_json(
            {name: value for name, value in vars(scene).items() if name != "merge"}
            | {"attributes": attributes}
        )
        return

    def point(values: list[float]) -> str:
        return f"({', '.join(f'{value:.10g}' for value in values)})"

    (low, high), size = scene.voxel_bounds, format_size(scene.treelet_bytes)
    described = [
        f"{name} ({' x '.join([*map(str, dtype.shape), dtype.base.name])}, {scene.merge[name]})"
        for name, dtype in scene.attributes.items()
    ]
    each = f", {scene.file_bytes / scene.voxel_count:.2f} bytes a voxel" if scene.voxel_count else ""
    print_rows(
        {
            "voxels": f"{scene.voxel_count:,} in {' x '.join(map(str, high - low))}",
            "voxel size": f"{scene.voxel_size:.10g}",
            "origin": point(scene.origin.tolist()),
            "bounds": " to ".join(map(point, scene.bounds.tolist())),
            "up": scene.up,
            **({"system": _shown(re.findall(r'"(.*?)"|$', scene.crs)[0] or scene.crs)} if scene.crs else {}),
            "attributes": ", ".join(described) or "none",
            "treelets": f"{scene.treelet_count:,} of {size}, {scene.fill:.1%} full",
            "file": f"{format_size(scene.file_bytes)}{each}, format {scene.format_version}",
            **{f"note {_shown(name)}": _shown(text) for name, text in scene.notes.items()},
        }
    )


def _shown(text: str) -> str:
    """Return a file's text as one short line with control characters escaped."""
    start = text[:_MOST_SHOWN] + "..." * (len(text) > _MOST_SHOWN)
    return start if start.isprintable() else json.dumps(start)
