"""The device's copy of a world's instances, and the top-level tree over them. See ``top_tree.cl``."""

import numpy as np
import pyopencl as cl

from treeletcl.opencl.device import KeptBuffers, build_program, largest_group
from treeletcl.pool.pinned import Block, pinned_memory
from treeletcl.world.interface import EMPTY_WORLD, INSTANCE, headers
from treeletcl.world.layout import WorldLayout
from treeletcl.world.transforms import WORDS

_BLOCK = 64
_BOX_BYTES = 32
_ROW_BYTES = 8 * (WORDS["COUNT"] + 1)
"""An instance's words and its key."""


class TopTree:
    """Holds the buffers `instances` and `nodes`, and `root`, for the layout that was built last."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._buffers = queue, KeptBuffers(queue.context)
        defines = {f"AT_{name}": word for name, word in WORDS.items()} | {"BLOCK": _BLOCK}
        source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        program = build_program(queue.context, source + '#include "top_tree.cl"', headers((), False))
        self._kernels = [
            cl.Kernel(program, name) for name in ("fill_instances", "enclose_blocks", "link_nodes")
        ]
        for kernel, scalars in zip(self._kernels, (2, 1, 1), strict=True):
            kernel.set_scalar_arg_dtypes([np.int32] * scalars + [None] * (kernel.num_args - scalars))
        self._group = min(largest_group(kernel, queue.device, 64) for kernel in self._kernels)
        self.instances: cl.Buffer | None = None
        self.nodes: cl.Buffer | None = None
        self.root = EMPTY_WORLD
        self._pinned = pinned_memory(queue)
        self._block: Block | None = None
        self._upload: cl.Event | None = None

    def build(self, layout: WorldLayout, models: cl.Buffer) -> None:
        """Upload the instances, and enqueue the kernels that build the tree."""
        count = len(layout.cast.indices)
        self.root = EMPTY_WORLD if not count else 0 if count > 1 else ~0 & 0xFFFFFFFF
        if not count:
            return
        room = 1 << (count - 1).bit_length()
        words, boxes, self.instances, self.nodes = (
            self._buffers.get(name, room * size)
            for name, size in enumerate((_ROW_BYTES, 2 * _BOX_BYTES, INSTANCE.itemsize, 2 * _BOX_BYTES))
        )
        if self._upload:
            self._upload.wait()
        if not self._block or len(self._block.array) < words.size:
            self.close()
            self._block = self._pinned.take(words.size)
        layout.write(staged := self._block.array[: count * _ROW_BYTES].view(np.int64))
        self._upload = cl.enqueue_copy(self._queue, words, staged, is_blocking=False)
        arguments = (
            (layout.row_bits, words, models, self.instances, boxes),
            (boxes,),
            (words, boxes, self.nodes),
        )
        for kernel, size, own in zip(
            self._kernels, (count, count // _BLOCK, count - 1), arguments, strict=True
        ):
            if size:
                kernel.set_args(count, *own)
                cl.enqueue_nd_range_kernel(self._queue, kernel, (size + -size % self._group,), (self._group,))

    def close(self) -> None:
        """Give back the pinned memory, which no upload may still read."""
        if self._block:
            self._pinned.give_back(self._block)
            self._block = None
