"""The device's copy of a world's instances, and the top-level tree over them. See ``top_tree.cl``."""

import numpy as np
import pyopencl as cl

from treeletcl.device import KeptBuffers, build_program, largest_group
from treeletcl.world.interface import EMPTY_WORLD, INSTANCE, headers
from treeletcl.world.layout import ROWS, Layout

_BLOCK = 64
_BOX_BYTES = 32


class TopTree:
    """Holds the buffers `instances` and `nodes`, and `root`, for the layout that was built last."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._buffers = queue, KeptBuffers(queue.context)
        defines = {f"ROW_{name}": row for name, row in ROWS.items()} | {"BLOCK": _BLOCK}
        source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        program = build_program(queue.context, source + '#include "top_tree.cl"', headers((), False))
        self._kernels = [
            cl.Kernel(program, name) for name in ("place_instances", "enclose_blocks", "link_nodes")
        ]
        for kernel, scalars in zip(self._kernels, (2, 1, 1), strict=True):
            kernel.set_scalar_arg_dtypes([np.int32] * scalars + [None] * (kernel.num_args - scalars))
        self._group = min(largest_group(kernel, queue.device, 64) for kernel in self._kernels)
        self.instances: cl.Buffer | None = None
        self.nodes: cl.Buffer | None = None
        self.root = EMPTY_WORLD

    def build(self, layout: Layout) -> None:
        """Upload the instances, and enqueue the kernels that build the tree."""
        count = layout.words.shape[1]
        self.root = EMPTY_WORLD if not count else 0 if count > 1 else ~0 & 0xFFFFFFFF
        if not count:
            return
        room = 1 << (count - 1).bit_length()
        words, boxes, self.instances, self.nodes = (
            self._buffers.get(name, room * size)
            for name, size in enumerate(
                (8 * len(layout.words), 2 * _BOX_BYTES, INSTANCE.itemsize, 2 * _BOX_BYTES)
            )
        )
        cl.enqueue_copy(self._queue, words, layout.words)
        arguments = (layout.column_bits, words, self.instances, boxes), (boxes,), (words, boxes, self.nodes)
        for kernel, size, own in zip(
            self._kernels, (count, count // _BLOCK, count - 1), arguments, strict=True
        ):
            if size:
                kernel.set_args(count, *own)
                cl.enqueue_nd_range_kernel(self._queue, kernel, (size + -size % self._group,), (self._group,))
