"""``treeletcl export``."""

from pathlib import Path

import click

from treeletcl.cli.common import command, json_option, local_path, print_json, scene_argument
from treeletcl.cli.filters import parse_where, where_option
from treeletcl.display.sizes import format_size
from treeletcl.files.addresses import Location


@command(
    "treeletcl export scan.tlt -o scan.ply",
    "treeletcl export scan.tlt -o corner.vox --box 0 0 -5 20 20 inf",
    "treeletcl export scan.tlt -o ground.laz --where classification=2,9",
)
@scene_argument
@click.option(
    "--output",
    "-o",
    type=local_path,
    required=True,
    metavar="FILE",
    help="The file to write: .ply, .las, .laz, .vox or .npz.",
)
@click.option(
    "--box",
    type=float,
    nargs=6,
    metavar="X0 Y0 Z0 X1 Y1 Z1",
    help="Only the voxels whose centres lie between two corners, in world coordinates.",
)
@where_option
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier export.")
@click.option(
    "--keep-indices", is_flag=True, help="In .vox, put each voxel at its index, not upright and centred."
)
@json_option
def export(
    path: Location,
    output: Path,
    box: tuple[float, float, float, float, float, float] | None,
    where: tuple[str, ...],
    overwrite: bool,
    keep_indices: bool,
    as_json: bool,
) -> None:
    """Write a scene, or a box of it, as PLY or LAS points, MagicaVoxel models or NumPy arrays."""
    from treeletcl.data.shapes import Box
    from treeletcl.scene import exporting

    within = box and Box(box[:3], box[3:])
    count = exporting.export(
        path, output, within, where=parse_where(where), overwrite=overwrite, keep_indices=keep_indices
    )
    size = output.stat().st_size
    if as_json:
        print_json({"path": output, "voxel_count": count, "file_bytes": size})
    else:
        print(f"Wrote {count:,} voxels to {output} ({format_size(size)})")
