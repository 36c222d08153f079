"""Kernels of the user's own."""

import operator
from typing import TYPE_CHECKING

import pyopencl as cl

from treeletcl.data.filters import Filter
from treeletcl.opencl.arguments import KernelArguments

if TYPE_CHECKING:
    from treeletcl.scene.traced import Traced


class SceneKernel:
    """A kernel whose first parameters are ``TCL_PARAMS``. Call it with the number of items and the rest."""

    def __init__(self, scene: "Traced", source: str, name: str) -> None:
        self._scene, self._source, self.name = scene, source, name
        with scene._using() as device:
            self._arguments = KernelArguments(
                self._kernel(), device.streamer().launcher.argument_count, source
            )

    def __call__(self, count: int, *arguments: object) -> None:
        """Run items 0 to `count` - 1, serving their requests until all are done.

        Arguments are PyOpenCL buffers, images or arrays, numbers, NumPy structs, or filters.
        """
        with self._scene._using() as device:
            values = self._arguments([device.filter_buffer(a) if type(a) is Filter else a for a in arguments])
            streamer = device.streamer()
            if not 0 <= operator.index(count) <= streamer.launcher.max_items:
                raise ValueError(
                    f"count is {count}; this device runs 0 to {streamer.launcher.max_items} items a call"
                )
            rejected = streamer.run(self._kernel(), count, values)
        if rejected is not None:
            raise ValueError(f"{self.name} rejected item {rejected}")

    def _kernel(self) -> cl.Kernel:
        return self._scene._device.streamer().kernel(self._source, self.name)
