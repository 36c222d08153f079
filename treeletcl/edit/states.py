"""The states of a scene that is open for writing: finished ones, which never change, and drafts."""

import copy
from typing import BinaryIO, Self

from treeletcl.arrays.types import Bytes, Int64s
from treeletcl.edit.pages import Pages
from treeletcl.errors import SceneFileError
from treeletcl.process.turns import give_way
from treeletcl.tree.header import MAX_PAGES, Header
from treeletcl.tree.store import Store


class State(Store):
    """One state. Any thread can read it for as long as it is referenced and the scene is open.

    `edit_count` is the number of edits that led to it.
    """

    def __init__(self, pages: Pages, header: Header, revision: int = 0, edit_count: int = 0) -> None:
        self.path, self.pages, self.header = pages.path, pages, header
        self.revision, self.edit_count = revision, edit_count

    @property
    def file(self) -> BinaryIO:  # type: ignore[override]
        return self.pages.page_map.file.store.file

    def close(self) -> None:
        """Do nothing: the `WritableStore` owns the files."""

    def read_unchecked(self, pages: Int64s, out: Bytes) -> None:
        self.pages.read(pages, out)


class Draft(State):
    """A state in the making. Nobody else sees it, so its header can change."""

    def read_unchecked(self, pages: Int64s, out: Bytes) -> None:
        give_way()
        self.pages.read(pages, out)

    def draft(self) -> Self:
        """Return a copy for work that may fail, which leaves this one as it is."""
        return copy.copy(self)

    def commit(self, header: Header) -> None:
        """Take the header of such a copy, once its work has succeeded."""
        self.header = header

    def spill(self, treelets: Bytes) -> None:
        """Write new pages to the spill file, from page `header.page_count` on."""
        give_way()
        if self.header.page_count + len(treelets) > MAX_PAGES:
            raise SceneFileError(f"{self.path} has run out of page numbers; close it, and open it again")
        try:
            self.pages.write(self.header.page_count, treelets)
        except OSError as error:
            raise SceneFileError(
                f"the edit cannot be kept beside {self.path}: {error.strerror}; the scene is as it was before"
            ) from error
