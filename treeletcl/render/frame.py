"""A picture, which stays on the device until it is asked for."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from PIL import Image

from treeletcl.arrays.types import Bytes, Float32s
from treeletcl.files.writing import StrPath, atomic_write
from treeletcl.opencl.device import device_errors
from treeletcl.render.image_files import PICTURE, image_format, write_image
from treeletcl.render.legend import Legend
from treeletcl.render.memory import FrameMemory
from treeletcl.tensors.bridge import is_cuda, is_tensor, on_host
from treeletcl.tensors.dlpack import CudaView

PIXEL_BYTES = 4
"""A colour, a depth and a packed normal each take this many."""
_copy: Any = cl.enqueue_copy  # Its annotations lack the keywords for rectangles and images.


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture. Later frames don't change it, and it holds 12 bytes a pixel on the device while it lives.

    size: its width and height.
    complete: whether it is the frame that `render` gives.
    settled: whether further steps with this camera change nothing. It may be coarser than a complete frame.
    samples: how many it averages.
    coarseness: how many times wider than the style's its cells are, to fit the pool.
    """

    size: tuple[int, int]
    complete: bool
    settled: bool
    samples: int
    coarseness: float
    _memory: FrameMemory = field(repr=False)
    _colors: cl.Buffer = field(repr=False)
    _depths: cl.Buffer = field(repr=False)
    _normals: cl.Buffer = field(repr=False)
    _legend: Legend | None = field(repr=False)

    @cached_property
    def color(self) -> Bytes:
        """(height, width, 4) uint8: sRGB and straight alpha, top row first."""
        return self._download(self._colors)

    @cached_property
    def depth(self) -> Float32s:
        """(height, width) float32: the distance along the ray through each pixel's centre, or inf."""
        return self._download(self._depths).view(np.float32)[..., 0]

    @cached_property
    def normal(self) -> Float32s:
        """(height, width, 3) float32: the normal that each pixel's centre is shaded with, or 0."""
        parts = self._download(self._normals).view(np.int32) >> np.array([0, 10, 20], np.int32) & 1023
        return np.divide(parts - 511, 511, dtype=np.float32)

    @property
    def device_color(self) -> pyopencl.array.Array:
        """`color` on the scene's queue, with no copy."""
        return pyopencl.array.Array(self._memory.queue, (*self.size[::-1], 4), np.uint8, data=self._colors)

    @property
    def device_depth(self) -> pyopencl.array.Array:
        """`depth` on the scene's queue, with no copy."""
        return pyopencl.array.Array(self._memory.queue, self.size[::-1], np.float32, data=self._depths)

    def copy_to(self, target: Any) -> None:
        """Copy the colours into an RGBA8 `pyopencl.Image`, or into a uint8 array or tensor.

        An array may have any row stride. A float32 one of shape (height, width) gets the depths instead.
        """
        width, height = self.size
        queue, row_bytes = self._memory.queue, width * PIXEL_BYTES
        with device_errors("copying a frame"):
            if isinstance(target, cl.Image):
                is_rgba = target.format.channel_order == cl.channel_order.RGBA
                if (
                    not is_rgba
                    or target.element_size != PIXEL_BYTES
                    or (target.width, target.height) != self.size
                ):
                    raise ValueError(f"the image must be {width} x {height}, and RGBA with 8 bits a channel")
                _copy(queue, target, self._colors, offset=0, origin=(0, 0), region=self.size).wait()
                return
            if is_cuda(target):
                is_depth = len(CudaView.of(target).shape) == 2
                self._memory.bridge.copy_into(target, self.device_depth if is_depth else self.device_color)
                return
            target = on_host(target) if is_tensor(target) else target
            if not isinstance(target, np.ndarray):
                raise TypeError(
                    f"target must be an array, a tensor or a pyopencl.Image, not {type(target).__name__}"
                )
            if target.shape == (height, width) and target.dtype == np.float32:
                target[...] = self.depth
                return
            if target.shape != (height, width, 4) or target.dtype != np.uint8 or not target.flags.writeable:
                raise ValueError(
                    f"the array must be writable uint8 of shape {(height, width, 4)}, "
                    f"not {target.dtype} of shape {target.shape}"
                )
            pitch = target.strides[0]
            if target.strides[1:] != (PIXEL_BYTES, 1) or pitch < row_bytes:
                target[...] = self.color
                return
            span = np.lib.stride_tricks.as_strided(target, ((height - 1) * pitch + row_bytes,), (1,))
            _copy(
                queue,
                span,
                self._colors,
                buffer_origin=(0, 0),
                host_origin=(0, 0),
                region=(row_bytes, height),
                buffer_pitches=(row_bytes,),
                host_pitches=(pitch,),
            )

    def image(self) -> Image.Image:
        """Return the colours and any legend as a Pillow image: RGB, or RGBA if the background shows."""
        image = Image.fromarray(self.color)
        if self._legend:
            self._legend.draw_on(image := image.copy())
        return image.convert("RGB") if self.color[..., 3].min() == 255 else image

    def save(self, path: StrPath) -> None:
        """Write the colours, in the format of the name's ending. It replaces only an earlier such picture."""
        name, image = image_format(path), self.image()
        with atomic_write(path, PICTURE) as file:
            write_image(
                image.convert("RGB") if name == "JPEG" else image, file, name, quality=92, compress_level=3
            )

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.image().save(file, "PNG", compress_level=1)
        return file.getvalue()

    def _download(self, buffer: cl.Buffer) -> Bytes:
        width, height = self.size
        return self._memory.download(buffer, width * height * PIXEL_BYTES).reshape(height, width, PIXEL_BYTES)
