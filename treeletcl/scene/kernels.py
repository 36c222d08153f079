"""Kernels of the user's own."""

import operator

import numpy as np
import pyopencl as cl
import pyopencl.array

from treeletcl.scene.base import SceneBase
from treeletcl.streaming.launcher import SCENE_ARGUMENT_COUNT


def as_argument(value: object, name: str) -> object:
    """Return what OpenCL takes for a kernel's argument."""
    if isinstance(value, pyopencl.array.Array):
        if value.offset or not value.flags.c_contiguous:
            raise ValueError(f"{name} is a slice or a transpose; pass a contiguous array, such as its copy")
        return value.base_data
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError(f"{name} is a NumPy array; pass pyopencl.array.to_device(scene.queue, array)")
    if isinstance(value, np.ndarray):
        return value[()]
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        raise TypeError(f"{name} is a Python number; give its type, as in np.float32({value})")
    return value


class SceneKernel:
    """A kernel whose first parameters are ``TCL_PARAMS``. Call it with the number of items and the rest."""

    def __init__(self, scene: SceneBase, source: str, name: str) -> None:
        self._scene, self._source, self.name = scene, source, name
        with scene._using():
            self._parameter_count = self._kernel().num_args - SCENE_ARGUMENT_COUNT

    def __call__(self, count: int, *arguments: object) -> None:
        """Run items 0 to `count` - 1, serving their requests until all are done.

        Arguments are PyOpenCL buffers, images or arrays, or NumPy scalars and structs.
        """
        if len(arguments) != self._parameter_count:
            raise TypeError(
                f"{self.name} takes {self._parameter_count} arguments after TCL_PARAMS, not {len(arguments)}"
            )
        values = [as_argument(value, f"argument {index}") for index, value in enumerate(arguments)]
        with self._scene._using():
            stream = self._scene._stream()
            if not 0 <= operator.index(count) <= stream.launcher.max_items:
                raise ValueError(
                    f"count is {count}; this device runs 0 to {stream.launcher.max_items} items a call"
                )
            rejected = stream.run(self._kernel(), count, values)
        if rejected is not None:
            raise ValueError(f"{self.name} rejected item {rejected}")

    def _kernel(self) -> cl.Kernel:
        return self._scene._stream().kernel(self._source, self.name)
