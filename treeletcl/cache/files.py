"""A source that reads a cache's pages from a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from treeletcl.arrays.types import Array
from treeletcl.cache.table import Pages
from treeletcl.errors import SourceError
from treeletcl.files.gather import FileEnded, read_rows
from treeletcl.files.writing import StrPath


class PageFile:
    """A source for `PageCache`. From byte `offset` on, the file holds each page's streams one after another.

    It reads a whole batch without the GIL, and a file that is cut short gives a `SourceError`.
    """

    def __init__(self, path: StrPath, offset: int = 0) -> None:
        self.path, self._offset = Path(path), offset
        self._file = self.path.open("rb", buffering=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __call__(self, pages: Pages, rows: Mapping[str, Array]) -> None:
        streams = [array.view(np.uint8).reshape(len(pages), -1) for array in rows.values()]
        start, page_bytes = self._offset, sum(stream.shape[1] for stream in streams)
        for stream in streams:
            try:
                read_rows(self._file, start, page_bytes, pages, stream)
            except FileEnded as end:
                raise SourceError(f"{self.path} ends before the end of page {end.row}") from None
            start += stream.shape[1]

    def close(self) -> None:
        """Close the file. Close the cache first."""
        self._file.close()
