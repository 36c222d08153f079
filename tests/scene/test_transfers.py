import numpy as np
import pyopencl as cl
import pytest

from treeletcl.scene import transfers


@pytest.mark.parametrize("size", [5, 70_000, 70_001, 333_333])
def test_rays_and_results_pass_through_chunks(queue, monkeypatch, size):
    monkeypatch.setattr(transfers, "_STAGE_BYTES", 1)
    monkeypatch.setattr(transfers, "_CHUNK_BYTES", 35_000)
    monkeypatch.setattr(transfers, "_SHARE_BYTES", 9000)
    mover, data = transfers.Transfers(queue), np.random.default_rng(size).integers(0, 256, size, np.uint8)
    mover._is_unified = False
    buffer, on_device = mover.upload(0, data), np.empty_like(data)
    cl.enqueue_copy(queue, on_device, buffer)
    np.testing.assert_array_equal(on_device, data)
    np.testing.assert_array_equal(mover.download(buffer, size), data)
