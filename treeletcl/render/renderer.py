"""Pictures of a scene. Each is the mean of several samples, which differ in jitter and in light rays.

`render` draws all samples, and waits for every treelet that they need. `step` draws one with what is
resident, and starts loading what was missing. It shows that sample in any case, but *keeps* it in the running
sum only if nothing was missing. So a still camera converges on the very picture that `render` gives, if that
fits the pool. If not, the `Governor` makes it coarser.
"""

import functools
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyopencl as cl

from treeletcl.arrays.types import Array
from treeletcl.display.progress import ProgressOption, progress_bar
from treeletcl.display.sizes import DEFAULT_UPLOAD_BUDGET, Size, format_size
from treeletcl.opencl.device import device_errors
from treeletcl.process import turns
from treeletcl.process.interrupts import uninterrupted
from treeletcl.render.camera import Camera, checked_size
from treeletcl.render.detail import Governor
from treeletcl.render.frame import Frame
from treeletcl.render.legend import Legend
from treeletcl.render.materials import Materials
from treeletcl.render.memory import FrameMemory
from treeletcl.render.passes import Passes, bytes_a_pixel
from treeletcl.render.sampling import sample_values
from treeletcl.render.style import Style
from treeletcl.render.view import aim, choose_sample, styled_view
from treeletcl.scene import Scene
from treeletcl.scene.traced import Traced

_BYTES_A_PIXEL = 68
"""Besides the passes' buffers, a frame takes 12, and a ray that waits up to 56."""
_STRIP_COUNT, _MIN_STRIP_ROWS = 8, 48
_BAND_SHARE = 0.4
"""A band of rows grows, a strip at a time, until it has loaded this share of the pool."""
_LOOKAHEAD_FRAMES = 6
_PREFETCH_PIXELS = 8
"""A treelet spans more pixels than this, so prefetching needs only one ray for each square of this side."""


class Renderer:
    """Draws a scene or a world at `size`, its width and height. The other options are those of `Style`."""

    def __init__(self, scene: Traced, size: tuple[int, int] = (1920, 1080), **options: Any) -> None:
        if not isinstance(scene, Traced):
            raise TypeError(
                f"scene must be what treeletcl.open returns, or a World, not {type(scene).__name__}"
            )
        self.scene = scene
        self._size, self._style = checked_size(size), Style(**options)
        self._revision, self._magnification = -1, 1.0
        self._lock, self._governor = threading.RLock(), Governor()
        with device_errors("setting up a renderer"):
            self._memory = FrameMemory(scene.queue)
            self._passes = Passes(scene, self._memory)
            self._set_style(self._style, self._size)
        self._camera: Camera | None = None
        self._settled_frame: Frame | None = None
        self._kept_sample_count, self._view_has_camera = 0, False
        self._has_long_rays = False
        """Whether a ray has ever hit a launch's step limit. `step` then waits for each kernel to end."""

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height of the next frame."""
        return self._size

    @property
    def style(self) -> Style:
        """The options of the next frame."""
        return self._style

    @property
    def limits(self) -> tuple[float, float] | None:
        """The values at the ends of the colour map, given or sampled; None for colours and labels."""
        return self._materials.limits

    @property
    def legend(self) -> Legend | None:
        """What the colours stand for, if they show an attribute."""
        with self._lock:
            return self._materials.legend

    def configure(self, size: tuple[int, int] | None = None, **options: Any) -> None:
        """Change the size, or some options of `Style`."""
        with self._lock, device_errors("setting up a renderer"):
            size = self._size if size is None else checked_size(size)
            if options:
                self._set_style(replace(self._style, **options), size)
            elif size != self._size:
                self._check_fit(size, self._materials)
                self._view = styled_view(self._style, self._info, size, self._magnification)
            if options or size != self._size:
                self._size = size
                self._restart()

    def magnify(self, factor: float) -> None:
        """Say that frames are shown `factor` times their size, so that `smooth` counts screen pixels."""
        with self._lock:
            if factor != self._magnification:
                self._magnification = factor
                self._view = styled_view(self._style, self._info, self._size, factor)
                self._restart()

    def render(self, camera: Camera, progress: ProgressOption = None) -> Frame:
        """Return the complete frame, whatever it has to load. It is the same for any pool.

        `progress` is called with a stage's name, the work done and its total.
        """
        with (
            self._lock,
            self.scene._using(),
            device_errors("rendering"),
            progress_bar(progress, "rendering") as report,
        ):
            self._update_view(camera)
            self._restart()  # This overwrites the sums that `step` has kept.
            passes, view, samples = self._passes, self._view, self._style.samples
            passes.start_picture(view)
            colors = passes.picture(view)
            for first, end in self._bands():
                view["rows"] = first, end
                for sample in range(samples):
                    choose_sample(view, sample, self._style, self._info.up, 1.0)
                    passes.trace(view)
                    is_last = sample + 1 == samples
                    passes.shade(view, not is_last, colors if is_last else None)
                    report(
                        "rendering", first * samples + (end - first) * (sample + 1), self._size[1] * samples
                    )
            self.scene.queue.finish()  # A pending kernel doesn't keep its buffers alive on every runtime.
            return self._frame(colors, samples, 1.0, is_settled=True)

    def step(self, camera: Camera, upload_budget: Size = DEFAULT_UPLOAD_BUDGET) -> Frame:
        """Return a frame now, coarser where data is missing, and load up to `upload_budget` for later ones.

        While the camera and the scene stay the same, each call adds a sample, until the frame is `settled`.
        """
        with self._lock, turns.Claimed(), self.scene._using(), device_errors("rendering"):
            before, revision, governor = self._camera, self._revision, self._governor
            is_moving = self._update_view(camera)
            if self._settled_frame:
                return replace(self._settled_frame)
            view, sample, coarseness = self._view, self._kept_sample_count, governor.coarseness
            choose_sample(view, sample, self._style, self._info.up, coarseness)
            passes, is_last = self._passes, sample + 1 == self._style.samples
            if sample == 0:
                passes.start_picture(view)
            colors, may_keep = passes.picture(view), not (is_moving and coarseness > 1)
            self._kept_sample_count = 0  # An interrupt could leave the sums half changed.
            with uninterrupted(), self.scene.streaming(upload_budget, wait=self._has_long_rays) as streamed:
                passes.trace(view)
                predicted = (
                    self._predicted_view(before, camera)
                    if before and is_moving and governor.has_room
                    else None
                )
                if predicted is not None:
                    passes.prefetch(predicted)
                # The first sample has no earlier sums to spoil, so shade it before knowing if it is kept.
                if sample == 0:
                    passes.shade(view, may_keep and not is_last, colors)
            if streamed.is_unfinished:
                self._has_long_rays = True
                return self.step(camera, 0)
            assert streamed.demand
            is_changing = is_moving or revision != self._revision
            has_new_coarseness = governor.follow(streamed.demand, is_changing, predicted is not None)
            is_final = not streamed.demand.requested_count or governor.is_stuck  # Waiting would add nothing.
            keeps = may_keep and is_final and not has_new_coarseness
            if sample:
                passes.shade(view, keeps and not is_last, colors)
                turns.let_go()
                self.scene.queue.finish()
            is_settled = keeps and is_last
            frame = self._frame(colors, sample + 1, coarseness, is_settled)
            self._kept_sample_count = 0 if has_new_coarseness else sample + keeps
            self._settled_frame = frame if is_settled else None
            return replace(frame)  # Each caller gets arrays of its own to write in.

    def _check_fit(self, size: tuple[int, int], materials: Materials) -> None:
        """Devices allocate lazily, so a frame that is too large would fail late, or exhaust the host."""
        (width, height), memory = size, self.scene.queue.device.global_mem_size
        needed = width * height * (_BYTES_A_PIXEL + sum(bytes_a_pixel(self.scene, materials).values()))
        if needed > memory:
            raise ValueError(
                f"size is {width} x {height}, which needs up to {format_size(needed)}; "
                f"the device has {format_size(memory)}"
            )

    def _set_style(self, style: Style, size: tuple[int, int]) -> None:
        revision, info = self.scene.revision, self.scene.info
        if revision != self._revision:
            self._sample_values = functools.lru_cache(8)(functools.partial(sample_values, self.scene))
        materials = Materials(self.scene, style, self._sample_values)
        self._check_fit(size, materials)
        view = styled_view(style, info, size, self._magnification)
        legend = materials.legend if style.legend else None
        self._passes.restyle(style, materials)
        self._revision, self._info, self._materials, self._legend = revision, info, materials, legend
        self._style, self._view, self._view_has_camera = style, view, False

    def _update_for_edit(self) -> None:
        """Follow a new revision of the scene. Most edits keep the kernels and the tables.

        A world also keeps the values sampled for its colour limits, or colours would flicker as instances
        move.
        """
        revision, info = self.scene.revision, self.scene.info
        is_alike = list(info.attributes.items()) == list(self._info.attributes.items())
        if is_alike and not isinstance(self.scene, Scene):
            self._revision = revision
        if is_alike and self._materials.ignores_values:
            self._revision, self._info, self._view_has_camera = revision, info, False
            self._view = styled_view(self._style, info, self._size, self._magnification)
            self._sample_values.cache_clear()
        else:
            self._set_style(self._style, self._size)

    def _restart(self) -> None:
        """Drop the kept samples."""
        self._kept_sample_count, self._view_has_camera = 0, False
        self._settled_frame = None
        self._governor.forget()

    def _update_view(self, camera: Camera) -> bool:
        """Bring the view up to date with the camera and the scene. Return whether the camera has moved."""
        if not isinstance(camera, Camera):
            raise TypeError(f"camera must be a Camera, not {type(camera).__name__}")
        if self.scene.revision != self._revision:
            self._update_for_edit()
        has_moved = camera != self._camera
        if has_moved or not self._view_has_camera:
            self._restart()
            aim(self._view, camera, self._size, self._info)
            self._camera, self._view_has_camera = camera, True
        return has_moved

    def _bands(self) -> Iterator[tuple[int, int]]:
        """Split the rows into bands whose treelets fit the pool, so that the samples load them only once."""
        height, slot_count = self._size[1], self.scene.stats.slot_count
        strip = max(2 * -(-height // (2 * _STRIP_COUNT)), _MIN_STRIP_ROWS)
        first = end = 0
        if self._style.samples > 1 and slot_count < self._info.treelet_count:
            probe = self._view.copy()
            choose_sample(probe, 0, self._style, self._info.up, 1.0)
            while first + strip < height:
                loads = self.scene.stats.loads
                while end + strip < height and self.scene.stats.loads - loads < slot_count * _BAND_SHARE:
                    probe["rows"] = end, end + strip
                    self._passes.prefetch(probe)
                    end += strip
                if self.scene.stats.loads - loads < slot_count * _BAND_SHARE:
                    break
                yield first, end
                first = end
        yield first, height

    def _predicted_view(self, before: Camera, camera: Camera) -> Array | None:
        """Return a small view from where the camera will be at its velocity, or None if it has jumped."""
        eye = camera.eye + (camera.eye - before.eye) * _LOOKAHEAD_FRAMES
        target = camera.target + (camera.target - before.target) * _LOOKAHEAD_FRAMES
        turn = math.dist((target - eye).tolist(), (camera.target - camera.eye).tolist()) / camera.distance
        distance = math.dist(eye.tolist(), camera.eye.tolist())
        if turn > 0.9 or distance > math.dist(*self._info.bounds.tolist()):
            return None
        view = self._view.copy()
        width, height = (-(-side // _PREFETCH_PIXELS) for side in self._size)
        aim(view, replace(camera, eye=eye, target=target), (width, height), self._info)
        view["center"], view["lod"] = (width / 2 - 0.5, height / 2 - 0.5), view["lod"] / _PREFETCH_PIXELS
        return view

    def _frame(self, colors: cl.Buffer, samples: int, coarseness: float, is_settled: bool) -> Frame:
        state = is_settled and coarseness == 1, is_settled, samples, coarseness
        return Frame(
            self._size,
            *state,
            self._memory,
            colors,
            self._passes.depths,
            self._passes.first_normals,
            self._legend,
        )
