"""What a writer is given, and writing one chunk while the next is listed."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from treeletcl.data.sources import Voxels

Chunks = Callable[[], Iterator[Voxels]]
"""Each call starts a pass over the voxels. A pass has at least one chunk, if only an empty one, and all
chunks have the same attributes."""


def write_each(write: Callable[[Voxels], object], chunks: Iterable[Voxels]) -> int:
    """Call `write` on each chunk in turn, on another thread, and return the number of voxels."""
    count, writing = 0, None
    with ThreadPoolExecutor(1, "treeletcl-export") as thread:
        for chunk in chunks:
            _finish(writing)
            writing = thread.submit(write, chunk)
            count += len(chunk)
        _finish(writing)
    return count


def _finish(writing: Future[object] | None) -> None:
    if writing:
        writing.result()
