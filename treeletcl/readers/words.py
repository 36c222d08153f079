"""Numbers from text, a block of lines at a time: NumPy finds the words and Arrow converts them.

Arrays cross to Arrow and back as plain buffers, because its other conversions import pandas.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from treeletcl.arrays.types import Bools, Bytes, Float64s, Int64s

BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 16 << 20


def blocks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the rest of a file in blocks of whole lines. A line that ends in a backslash goes on."""
    rest = b""
    while more := file.read(BLOCK_BYTES):
        data = rest + more
        ending = b"\n" if b"\n" in data else b"\r"
        cut = data.rfind(ending)
        while cut > 0 and data.endswith((b"\\", b"\\\r"), 0, cut):
            cut = data.rfind(ending, 0, cut)
        block, rest = data[: cut + 1], data[cut + 1 :]
        if len(rest) > MAX_LINE_BYTES:
            raise ValueError(f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")
        if block:
            yield block
    if rest:
        yield rest


def _to_floats(strings: Any) -> Float64s:
    """Convert an Arrow array of strings, which has no nulls."""
    return np.from_dlpack(strings.cast(pa.float64())).view(np.float64)


class Words:
    """The words of a block of text, which are numbered in order.

    Word i is the bytes of `block` from `starts[i]` up to `ends[i]`. Of the lines that are not empty, line j
    has `counts[j]` words, from word `firsts[j]` on. A `separator` splits words as a blank does.
    """

    def __init__(self, block: bytes, separator: bytes = b"") -> None:
        self.block = b"\n" + block + b"\n"
        self.data = np.frombuffer(self.block, np.uint8)
        blank = self.data <= ord(" ")
        if separator and separator in block:
            blank |= self.data == ord(separator)
        self._edges = np.flatnonzero(blank[1:] != blank[:-1]) + 1
        self.starts, self.ends = self._edges[::2], self._edges[1::2]
        is_break = self.data == ord("\n")
        if b"\r" in block:
            is_break[:-1] |= (self.data[:-1] == ord("\r")) & ~is_break[1:]
        self._breaks = np.flatnonzero(is_break)
        firsts = np.searchsorted(self._edges, self._breaks, "right") >> 1
        counts = np.diff(firsts)
        self.firsts, self.counts = firsts[:-1][counts > 0], counts[counts > 0]

    def __len__(self) -> int:
        return len(self.starts)

    def match(self, words: Int64s, text: bytes) -> Bools:
        """Return which of `words` are `text`, a run of letters, in either case."""
        starts = self.starts[words]
        same: Bools = self.ends[words] - starts == len(text)
        for offset, letter in enumerate(text if same.any() else b""):
            same &= self.data.take(starts + offset, mode="clip") | 32 == letter
        return same

    def line(self, word: int) -> bytes:
        """Return the whole line that holds a word."""
        after = np.searchsorted(self._breaks, self.starts[word])
        return self.block[self._breaks[after - 1] : self._breaks[after]].strip()

    def quote(self, word: int) -> str:
        """Return a word's line for a message."""
        return repr(self.line(word)[:80].decode(errors="replace"))

    def single_spaced(self) -> Bytes:
        """Return the block's bytes with one space between words, and none at the ends of lines."""
        data, kept = self.data.copy(), self.data > ord(" ")
        data[self.ends], kept[self.ends] = ord(" "), True
        data[self.ends[self.firsts + self.counts - 1]] = ord("\n")
        spaced: Bytes = data[kept]
        return spaced

    def numbers(self, words: Int64s) -> Float64s:
        """Return the float64 value of each of `words`, in the same shape."""
        if not words.size:
            return np.empty(words.shape)
        buffers = [None, pa.py_buffer(self._edges.astype(np.int32)), pa.py_buffer(self.block)]
        words_and_gaps = pa.Array.from_buffers(pa.binary(), len(self._edges) - 1, buffers)
        indices = pa.py_buffer((2 * words.ravel()).astype(np.int32))
        chosen = words_and_gaps.take(pa.Array.from_buffers(pa.int32(), words.size, [None, indices]))
        try:
            return _to_floats(chosen).reshape(words.shape)
        except pa.ArrowInvalid:
            word = int(words.flat[_first_fault(chosen)])
            text = self.block[self.starts[word] : self.ends[word]][:40].decode(errors="replace")
            raise ValueError(f"{text!r} is not a number, in the line {self.quote(word)}") from None


def _first_fault(strings: Any) -> int:
    """Return the index of the first string that `_to_floats` refuses."""
    low, high = 0, len(strings)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _to_floats(strings[low:middle])
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
