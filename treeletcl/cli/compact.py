"""``treeletcl compact``."""

from pathlib import Path

from treeletcl.cli.common import command, json_option, local_scene_argument, print_json, progress_bar
from treeletcl.display.sizes import format_size


@command("treeletcl compact world.tlt", "treeletcl compact world.tlt --json")
@local_scene_argument
@json_option
def compact(scene: Path, as_json: bool) -> None:
    """Reclaim the space of the treelets that edits have replaced, and repair a damaged copy of the header."""
    from treeletcl.edit.store import WritableStore

    with WritableStore(scene) as store, progress_bar() as progress:
        before = scene.stat().st_size
        if is_rewritten := not store.is_compact:
            store.compact(lambda done, total: progress("Copying treelets", done, total))
        after = scene.stat().st_size
    if as_json:
        print_json({"path": scene, "file_bytes_before": before, "file_bytes": after})
    elif after < before:
        print(f"Compacted {scene} from {format_size(before)} to {format_size(after)}")
    elif is_rewritten:
        print(f"Repaired the header of {scene}")
    else:
        print(f"{scene} has no space to reclaim ({format_size(after)})")
