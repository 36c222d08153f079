"""Choosing a frame's level of detail so that its treelets fit the pool. Needs no device."""

import math

from treeletcl.streaming.streamer import Demand

_STEPS_AN_OCTAVE = 4
_MAX_STEPS = 24 * _STEPS_AN_OCTAVE
_COARSEN_ABOVE, _PREFETCH_BELOW, _REFINE_BELOW = 0.95, 0.8, 0.6
"""Loads, for a moving camera. A step finer needs 1.41 times the treelets, and 0.6 * 1.41 < 0.95, so refining
doesn't lead straight back to coarsening."""


class Governor:
    """Sets one coarseness for the whole picture, by the *load*: the treelets that a frame used or requested,
    over the pool's slots.

    A moving camera leaves some of the pool spare. A still one gets the finest detail that fits. It never
    retries a step that has overflowed, so it doesn't oscillate.
    """

    def __init__(self) -> None:
        self._step = 0
        self._min_step = 0
        self._load = 1.0

    @property
    def coarseness(self) -> float:
        """What to multiply the width of cells by."""
        return float(2 ** (self._step / _STEPS_AN_OCTAVE))

    @property
    def has_room(self) -> bool:
        """Whether the pool can spare slots for what the camera may see next."""
        return self._load < _PREFETCH_BELOW

    @property
    def is_stuck(self) -> bool:
        """Whether even the coarsest frame overflows the pool. The cells around the eye are never coarse."""
        return self._step == _MAX_STEPS and self._load > 1

    def forget(self) -> None:
        """Allow the steps that have overflowed again, since the view has changed."""
        self._min_step = 0

    def follow(self, demand: Demand, is_moving: bool, has_prefetched: bool) -> bool:
        """Adjust to a frame's demand. Return whether the coarseness has changed."""
        before = self._step
        self._load = (demand.used_count + demand.requested_count) / demand.slot_count
        # A pool that holds the whole scene may be full, but coarsening would gain nothing.
        lacks_treelets = demand.requested_count > 0 and not demand.holds_scene
        may_refine = self._load < _REFINE_BELOW if is_moving else not demand.requested_count
        if lacks_treelets and self._load > (_COARSEN_ABOVE if is_moving else 1) and not has_prefetched:
            self._step = min(self._step + max(1, round(math.log2(self._load))), _MAX_STEPS)
            self._min_step = 0 if is_moving else before + 1
        elif self._step > self._min_step and may_refine:
            self._step -= 1
        return self._step != before
