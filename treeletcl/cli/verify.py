"""``treeletcl verify``."""

from treeletcl.cli.common import JsonOption, SceneArgument, examples, print_json
from treeletcl.display.sizes import format_size

EXAMPLES = examples("treeletcl verify scan.tlt")


def verify(path: SceneArgument, as_json: JsonOption = False) -> None:
    """Check every checksum and the whole tree of a scene. Exits non-zero, naming the fault, if any fails."""
    from treeletcl.tree import checking

    report = checking.verify(path)
    if as_json:
        print_json(vars(report))
        return
    unused = (
        f"; `treeletcl compact` would free {format_size(report.unused_bytes)}" if report.unused_bytes else ""
    )
    print(f"{path} is sound: {report.voxel_count:,} voxels in {report.treelet_count:,} treelets{unused}")
