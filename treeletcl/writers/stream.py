"""What a writer is given."""

from collections.abc import Callable, Iterator

from treeletcl.data.sources import Voxels

Chunks = Callable[[], Iterator[Voxels]]
"""Each call starts a pass over the voxels. A pass has at least one chunk, if only an empty one, and all
chunks have the same attributes."""
