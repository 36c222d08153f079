import numpy as np
import pytest

from treeletcl.arrays.means import integer_means
from treeletcl.tree import keys


def test_keys_decode_to_their_coordinates():
    coords = np.random.default_rng(0).integers(0, 4**10, (1000, 3))
    assert np.array_equal(keys.decode(keys.encode(coords, 10)), coords)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32])
def test_integer_means_round_half_up_exactly(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    sizes = np.array([1, 2, 2, 3, 6, 510, 1, 49, 2**16 - 1, 2**16 + 2, 2])
    values = random.integers(limits.min, limits.max, (sizes.sum(), 4), dtype, endpoint=True)
    values[:, 1], values[:, 2] = limits.max, limits.min + np.arange(len(values)) % 2
    starts = sizes.cumsum() - sizes
    expected = (2 * np.add.reduceat(values.astype(object), starts) + sizes[:, None]) // (2 * sizes[:, None])
    assert integer_means(values, starts).tolist() == expected.tolist()
