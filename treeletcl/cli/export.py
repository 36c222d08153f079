"""``treeletcl export``."""

from pathlib import Path
from typing import Annotated

from treeletcl.cli.common import JsonOption, SceneArgument, examples, print_json
from treeletcl.cli.filters import WhereOption, parse_where
from treeletcl.cli.parameters import option
from treeletcl.display.sizes import format_size

EXAMPLES = examples(
    "treeletcl export scan.tlt -o scan.ply",
    "treeletcl export scan.tlt -o corner.vox --box 0 0 -5 20 20 inf",
    "treeletcl export scan.tlt -o ground.laz --where classification=2,9",
)


def export(
    scene: SceneArgument,
    output: Annotated[
        Path, option("The file to write: .ply, .las, .laz, .vox or .npz.", "FILE", "--output", "-o")
    ],
    box: Annotated[
        tuple[float, float, float, float, float, float] | None,
        option(
            "Only the voxels whose centres lie between two corners, in world coordinates.",
            "X0 Y0 Z0 X1 Y1 Z1",
        ),
    ] = None,
    where: WhereOption = None,
    overwrite: Annotated[
        bool, option("Replace a file that is not an earlier export.", None, "--overwrite")
    ] = False,
    keep_indices: Annotated[
        bool, option("In .vox, put each voxel at its index, not upright and centred.", None, "--keep-indices")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a scene, or a box of it, as PLY or LAS points, MagicaVoxel models or NumPy arrays."""
    from treeletcl.data.shapes import Box
    from treeletcl.scene import exporting

    within = box and Box(box[:3], box[3:])
    count = exporting.export(
        scene, output, within, where=parse_where(where), overwrite=overwrite, keep_indices=keep_indices
    )
    size = output.stat().st_size
    if as_json:
        print_json({"path": output, "voxel_count": count, "file_bytes": size})
    else:
        print(f"Wrote {count:,} voxels to {output} ({format_size(size)})")
