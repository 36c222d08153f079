"""Writing a scene, or a box of it, for other programs."""

from collections.abc import Iterator
from contextlib import nullcontext

from treeletcl.data.filters import Filter
from treeletcl.data.shapes import Box
from treeletcl.data.sources import Voxels
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.files.addresses import AnyLocation
from treeletcl.files.writing import StrPath
from treeletcl.scene import Scene, listing, open
from treeletcl.writers import write_voxels


def export(
    scene: Scene | AnyLocation,
    path: StrPath,
    box: Box | None = None,
    *,
    where: Filter | None = None,
    overwrite: bool = False,
    keep_indices: bool = False,
    progress: ProgressOption = None,
) -> int:
    """Write the voxels of a scene, or those in `box`, and return their number. Needs no device.

    The suffix of `path` picks the format. ``.ply``, ``.las`` and ``.laz`` (a point at each voxel's centre)
    and ``.npz`` keep every attribute and the coordinate system; ``.vox`` keeps up to 255 colours.
    The file appears whole or not at all, and memory does not grow with the scene.

    where: write only the voxels that this filter keeps.
    overwrite: replace a file that is not an earlier export.
    keep_indices: put each voxel of a ``.vox`` file at its index, and not upright and centred.
    progress: called with a stage's name, the work done and its total or None; False for no bar.
    """
    with (
        nullcontext(scene) if isinstance(scene, Scene) else open(scene) as opened,
        opened._reading() as store,
        progress_bar(progress, "exporting") as report,
    ):
        if store.is_at(path):
            raise ValueError(f"cannot export to {path}: it is the scene itself")
        header = store.header

        def chunks() -> Iterator[Voxels]:
            done = 0
            for chunk in listing.chunks(store, box, where):
                yield chunk
                done += len(chunk)
                report("exporting", done, None if box or where else header.voxel_count)
            if not done:
                yield listing.gather(store, box, where)

        return write_voxels(
            path,
            chunks,
            listing.grid_of(store),
            crs=header.crs,
            count=lambda: listing.count(store, box, None, where),
            exceeds=lambda limit: (
                header.voxel_count > limit and listing.count(store, box, limit, where) > limit
            ),
            overwrite=overwrite,
            keep_indices=keep_indices,
        )
