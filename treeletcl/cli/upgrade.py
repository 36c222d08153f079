"""``treeletcl upgrade``."""

from treeletcl.cli.common import JsonOption, LocalSceneArgument, examples, print_json
from treeletcl.display.sizes import format_size

EXAMPLES = examples("treeletcl upgrade old.tlt", "treeletcl upgrade old.tlt --json")


def upgrade(scene: LocalSceneArgument, as_json: JsonOption = False) -> None:
    """Pack a scene anew in the newest format, which is smaller. Earlier releases can't open it then."""
    from treeletcl.edit import growing
    from treeletcl.tree.header import VERSION

    before = scene.stat().st_size
    growing.upgrade(scene)
    after = scene.stat().st_size
    if as_json:
        print_json(
            {"path": scene, "format_version": VERSION, "file_bytes_before": before, "file_bytes": after}
        )
    else:
        print(f"Rewrote {scene} in format {VERSION}: {format_size(before)} before, {format_size(after)} now")
