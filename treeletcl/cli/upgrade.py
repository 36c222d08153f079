"""``treeletcl upgrade``."""

from pathlib import Path

from treeletcl.cli.common import command, json_option, local_scene_argument, print_json
from treeletcl.display.sizes import format_size


@command("treeletcl upgrade old.tlt", "treeletcl upgrade old.tlt --json")
@local_scene_argument
@json_option
def upgrade(scene: Path, as_json: bool) -> None:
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
