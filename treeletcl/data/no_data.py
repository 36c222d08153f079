"""Undeclared no-data values: the sentinels that programs write for a missing measurement."""

import numpy as np

from treeletcl.arrays.types import Array, Bools

LEAST_FILL_VALUE = 9.9e36
"""netCDF fills with 9.97e36, Surfer with 1.7e38, and most others with the ends of float32 or float64."""
_MARKERS = (-9999, -32767, -32768, -99999, -999999)


def is_absent(values: Array) -> Bools:
    """Return which floats are NaN, infinite or a fill value."""
    sizes = np.abs(values, dtype=np.float64)
    absent: Bools = ~(sizes < 1.79e308) | ((sizes > LEAST_FILL_VALUE) & (sizes < 3.41e38))
    return absent


def without_no_data(values: Array) -> Array:
    """Return measurements with NaN for fill values, and for a marker such as -9999 far below all the rest."""
    if values.dtype.kind != "f" or not values.size:
        return values
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    if max(-low, high) > LEAST_FILL_VALUE:
        values = np.where(is_absent(values) & ~np.isinf(values), np.nan, values)
        low = float(np.fmin.reduce(values, None))
    if low in _MARKERS and not ((values > low) & (values < low / 2)).any():
        values = np.where(values == low, np.nan, values)
    return values
