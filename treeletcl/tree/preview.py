"""Getting a small edit ready for the frames of another thread, before it becomes the scene's state.

Following an edit would double a frame's time, so its steps are spread out:

1. The editing thread reads and parses the new treelets (`NewTreelets`), and offers them (`Preview`).
2. The next frame uploads them while its kernels run. No link leads to them yet.
3. The edit becomes the state. The next frame changes the links, and frees the old treelets while its kernels
   run.

Steps 1 and 2 are optional: a frame that finds them undone does them itself.
"""

import math
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from treeletcl.arrays.types import Bytes, Int64s, UInt32s
from treeletcl.tree.header import Header
from treeletcl.tree.layout import HEADER, checksums, remote_links

if TYPE_CHECKING:
    from treeletcl.tree.store import Store

_MOST_PAGES = 128
_MOST_WAIT_SECONDS = 0.005
"""An edit waits this long for step 2, and only if a frame has come by as recently."""


@dataclass(frozen=True, eq=False)
class NewTreelets:
    """The treelets of a state from `first_page` on, and all links to them and out of them.

    The first `len(treelets)` links lead to those treelets, parents first, and the others to older pages. Link
    0 stands for the header's link to the root. `parents` are rows of these arrays.
    """

    header: Header
    first_page: int
    treelets: Bytes
    levels: Int64s
    pages: Int64s
    checksums: UInt32s
    quads: Int64s
    parents: Int64s

    @classmethod
    def read(cls, store: "Store", first_page: int) -> Self | None:
        """Read them in one go. Return None if they are many, or don't form a sound tree."""
        header, root = store.header, store.header.root
        if not 0 < (count := root.page + 1 - first_page) <= _MOST_PAGES:
            return None
        treelets = np.empty((count, header.treelet_bytes), np.uint8)
        store.read_unchecked(np.arange(first_page, first_page + count), treelets)
        # Links lead to lower pages, so in reverse order parents come first.
        treelets = treelets[::-1]
        owners, quads, links = remote_links(treelets, np.arange(count))
        targets = owners + links["distance"]
        # A batch of edits may have replaced some of its own pages.
        inner, is_reached = (targets < count).nonzero()[0], np.arange(count) == 0
        for _ in range(header.depth):
            is_reached[targets[inner].compress(is_reached[owners[inner]])] = True
        inner = inner.compress(is_reached[owners[inner]])
        outer = ((targets >= count) & is_reached[owners]).nonzero()[0]
        chosen, treelets = np.concatenate([inner[targets[inner].argsort()], outer]), treelets[is_reached]
        new = cls(
            header,
            first_page,
            treelets,
            levels=treelets.view(HEADER)["level"][:, 0].astype(np.int64),
            pages=root.page - np.concatenate([[0], targets[chosen]]),
            checksums=np.concatenate([np.array([root.checksum], np.uint32), links["checksum"][chosen]]),
            quads=np.concatenate([[0], quads[chosen]]),
            parents=np.concatenate([[0], (is_reached.cumsum() - 1)[owners[chosen]]]),
        )
        is_intact = np.array_equal(checksums(treelets), new.checksums[: 1 + len(inner)])
        return new if is_intact and new.pages.min() >= 0 else None


class Preview:
    """Passes the treelets of the latest edit from a scene's writer to the frames that draw the scene."""

    def __init__(self) -> None:
        self.new: NewTreelets | None = None
        self._is_seen = threading.Event()
        self._drawn: tuple[Header | None, int, float] = None, 0, -math.inf
        """The state that the last frame showed, its thread, and its time."""

    def offer(self, before: Header, after: "Store") -> None:
        """Call this just before `after` becomes the state. It does nothing unless another thread draws."""
        shown, thread, drawn_at = self._drawn
        if shown is not before or thread == threading.get_ident():
            return
        is_frame_due = time.monotonic() < drawn_at + _MOST_WAIT_SECONDS
        self._is_seen.clear()
        self.new = NewTreelets.read(after, before.page_count)
        if self.new and is_frame_due:
            self._is_seen.wait(_MOST_WAIT_SECONDS)

    def take(self, shown: Header) -> NewTreelets | None:
        """Call this in each frame. Return the treelets that are on offer for the state after `shown`."""
        self._drawn = shown, threading.get_ident(), time.monotonic()
        if (new := self.new) and new.first_page == shown.page_count:
            self._is_seen.set()
            return new
        return None
