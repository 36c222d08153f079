"""How coarse a frame must be for what it needs to fit the pool. Needs no device."""

import math

from treeletcl.streaming.streamer import Demand

_STEPS_AN_OCTAVE = 4
_MOST_STEPS = 24 * _STEPS_AN_OCTAVE
_CROWDED, _ROOMY, _SPACIOUS = 0.95, 0.8, 0.6
"""Shares of the pool. A step finer needs 1.41 times the treelets, so a spacious pool gets no crowd."""


class Governor:
    """Follows the demand of each frame with one factor for the whole picture.

    A moving camera keeps some room. A still one gets the finest detail that fits: it never again tries a
    step that has overflowed, so it comes to rest.
    """

    def __init__(self) -> None:
        self._step = 0
        self._finest = 0
        self._load = 1.0

    @property
    def coarseness(self) -> float:
        """What to multiply the width of cells by."""
        return float(2 ** (self._step / _STEPS_AN_OCTAVE))

    @property
    def has_room(self) -> bool:
        """Whether the pool can spare slots for what the camera may see next."""
        return self._load < _ROOMY

    @property
    def is_stuck(self) -> bool:
        """Whether even the coarsest frame overflows the pool. The cells around the eye are never coarse."""
        return self._step == _MOST_STEPS and self._load > 1

    def forget(self) -> None:
        """Start on another view, in which any step may fit."""
        self._finest = 0

    def follow(self, demand: Demand, is_moving: bool, has_prefetched: bool) -> bool:
        """Take a frame's demand. Return whether the coarseness has changed."""
        before = self._step
        self._load = (demand.used_count + demand.requested_count) / demand.slot_count
        # A pool that holds the whole scene is often full, and short of nothing.
        is_short = demand.requested_count > 0 and not demand.holds_scene
        if is_short and self._load > (_CROWDED if is_moving else 1) and not has_prefetched:
            self._step = min(self._step + max(1, round(math.log2(self._load))), _MOST_STEPS)
            self._finest = 0 if is_moving else before + 1
        elif self._step > self._finest and (
            self._load < _SPACIOUS if is_moving else not demand.requested_count
        ):
            self._step -= 1
        return self._step != before
