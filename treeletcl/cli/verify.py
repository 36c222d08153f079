"""``treeletcl verify``."""

from treeletcl.cli.common import command, json_option, print_json, scene_argument
from treeletcl.display.sizes import format_size
from treeletcl.files.addresses import Location


@command("treeletcl verify scan.tlt")
@scene_argument
@json_option
def verify(path: Location, as_json: bool) -> None:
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
