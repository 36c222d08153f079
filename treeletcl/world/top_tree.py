"""The device's copy of a world's instances, and the top-level tree over them. See ``top_tree.cl``."""

import numpy as np
import pyopencl as cl

from treeletcl.opencl.device import KeptBuffers, build_program, largest_group
from treeletcl.pool.pinned import Block, pinned_memory
from treeletcl.world.interface import EMPTY_WORLD, INSTANCE, MODEL, headers
from treeletcl.world.layout import WorldLayout
from treeletcl.world.transforms import LANES, WORDS

_BLOCK = 64
_GROUP_SIZE = 64
_BYTES_AN_INSTANCE = {
    "words": 8 * (WORDS["COUNT"] + 1),  # With the key.
    "boxes": 36,  # With a share of its block's box.
    "instances": INSTANCE.itemsize,
    "binary_nodes": 64,
    "nodes": 128,
}
_KERNELS = {"fill_instances": 2, "enclose_blocks": 1, "link_nodes": 1, "widen_nodes": 1}
"""How many integers each one's parameters start with."""


def capacity(count: int) -> int:
    """Return how many rows a buffer for `count` of them has. Buffers double, so that they seldom grow."""
    return 1 << max(count - 1, 0).bit_length()


def table_bytes(instance_count: int, model_count: int) -> int:
    """Return the device memory that a world's instances, their tree and its models take."""
    return (
        capacity(max(instance_count, LANES)) * sum(_BYTES_AN_INSTANCE.values())
        + capacity(model_count) * MODEL.itemsize
    )


class TopTree:
    """Holds the buffers `instances` and `nodes`, and `root`, for the layout that was built last."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue, self._buffers = queue, KeptBuffers(queue.context)
        defines = {f"AT_{name}": word for name, word in WORDS.items()} | {"BLOCK": _BLOCK, "LANES": LANES}
        source = "".join(f"#define {name} {value}\n" for name, value in defines.items())
        program = build_program(queue.context, source + '#include "top_tree.cl"', headers((), False))
        self._kernels = {name: cl.Kernel(program, name) for name in _KERNELS}
        for kernel, scalars in zip(self._kernels.values(), _KERNELS.values(), strict=True):
            kernel.set_scalar_arg_dtypes([np.int32] * scalars + [None] * (kernel.num_args - scalars))
        self._group = min(largest_group(each, queue.device, _GROUP_SIZE) for each in self._kernels.values())
        self.instances: cl.Buffer | None = None
        self.nodes: cl.Buffer | None = None
        self.root = EMPTY_WORLD
        self._pinned = pinned_memory(queue)
        self._block: Block | None = None
        self._upload: cl.Event | None = None

    def build(self, layout: WorldLayout, models: cl.Buffer) -> None:
        """Upload the instances, and enqueue the kernels that build the tree."""
        count, index_count = layout.contents.count, layout.contents.models.size
        self.root = EMPTY_WORLD if not count else 0 if count > 1 else ~0 & 0xFFFFFFFF
        if not count:
            return
        words, boxes, self.instances, binary_nodes, self.nodes = (
            self._buffers.get(name, capacity(index_count) * size) for name, size in _BYTES_AN_INSTANCE.items()
        )
        if self._upload:
            self._upload.wait()
        if not self._block or len(self._block.array) < words.size:
            self.close()
            self._block = self._pinned.take(words.size)
        staged = self._block.array[: index_count * _BYTES_AN_INSTANCE["words"]].view(np.int64)
        layout.write(words=staged[index_count:], keys=staged[:index_count])
        self._upload = cl.enqueue_copy(self._queue, words, staged, is_blocking=False)
        self._launch("fill_instances", count, count, index_count, words, models, self.instances, boxes)
        self._launch("enclose_blocks", count // _BLOCK, count, boxes)
        self._launch("link_nodes", count - 1, count, words, boxes, binary_nodes)
        self._launch("widen_nodes", count - 1, count, binary_nodes, self.nodes)

    def close(self) -> None:
        """Give back the pinned memory, which no upload may still read."""
        if self._block:
            self._pinned.give_back(self._block)
            self._block = None

    def _launch(self, name: str, item_count: int, *arguments: int | cl.Buffer) -> None:
        if item_count:
            (kernel := self._kernels[name]).set_args(*arguments)
            size = item_count + -item_count % self._group
            cl.enqueue_nd_range_kernel(self._queue, kernel, (size,), (self._group,))
