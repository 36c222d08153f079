"""Dynamic resolution: how many pixels the viewer can draw in a frame's time."""

import math

_TARGET_SECONDS = 1 / 30
_REST_SECONDS = 0.2
"""A still view returns to full size only after this long, so that a pause in a drag doesn't trigger it."""
_LONGEST_INTERVAL = 0.1
_SCALES = [2 ** (-step / 4) for step in range(17)]


class Pacer:
    """Lowers the resolution while the view changes, until frames come quickly enough."""

    def __init__(self) -> None:
        self.seconds = 0.0
        """A running mean of the time that frames of this size took."""
        self._max_pixels = 60_000.0
        self._size = (0, 0)
        self._changed_at = self._drawn_at = -math.inf
        self._is_moving = False

    def interval(self, now: float) -> float:
        """Return the time since the last frame, or a usual one after a rest."""
        interval, self._drawn_at = now - self._drawn_at, now
        return interval if interval < _LONGEST_INTERVAL else _TARGET_SECONDS

    def choose_size(self, full: tuple[int, int], has_changed: bool, now: float) -> tuple[int, int]:
        """Return the size to draw at, in a window of size `full`."""
        if has_changed:
            self._changed_at = now
        self._is_moving = has_changed
        if now - self._changed_at > _REST_SECONDS:
            return full
        scale = next((s for s in _SCALES if full[0] * full[1] * s * s <= self._max_pixels), _SCALES[-1])
        return max(round(full[0] * scale), 1), max(round(full[1] * scale), 1)

    def record(self, size: tuple[int, int], seconds: float) -> None:
        """Note the time of the frame that was just drawn."""
        self.seconds = (self.seconds + seconds) / 2 if size == self._size else seconds
        self._size = size
        # Keep the size within these bounds, or it would flicker. The next size up has 1.41 times the pixels.
        if self._is_moving and not 0.6 < (ratio := self.seconds / _TARGET_SECONDS) < 1:
            self._max_pixels = size[0] * size[1] * (max(0.99 / ratio, 0.25) if ratio >= 1 else 1.45)
