"""Tensors of PyTorch and CuPy where there is CUDA, and anywhere those of a stand-in in the host's memory."""

import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

import treeletcl as tcl
from treeletcl.builder.landscape import landscape
from treeletcl.tensors import bridge, cuda
from treeletcl.tensors.dlpack import CudaView


class StandInTensor:
    """A NumPy array that says that it is on CUDA device 0. This module is its library."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack__(self, **options):
        array = self.array
        return CudaView(0, array.ctypes.data, array.shape, array.strides, array.dtype, array).__dlpack__()

    def __dlpack_device__(self):
        return 2, 0

    def __array_namespace__(self):
        return sys.modules[__name__]

    def __getitem__(self, index):
        return StandInTensor(self.array[index])

    def copy(self):
        return StandInTensor(self.array.copy())


def from_dlpack(view):
    return StandInTensor(CudaView.of(view).owner[0])


class StandInDevice:
    def __init__(self, shares):
        self.shares = shares

    def wait(self):
        pass

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def allocate(self, size, queue):
        memory, flags = tcl.aligned_zeros(size + -size % 64), cl.mem_flags.USE_HOST_PTR
        buffer = cl.Buffer(queue.context, flags, hostbuf=memory) if self.shares else None
        block = cuda.CudaBlock(memory.ctypes.data, size, buffer)
        block.memory = memory
        return block


@pytest.fixture(params=["stand-in, shared", "stand-in, through the host", "torch", "cupy"])
def library(request, monkeypatch, queue):
    if request.param.startswith("stand-in"):
        if (shares := "shared" in request.param) and not queue.device.host_unified_memory:
            pytest.skip("the stand-in shares only the host's memory")
        monkeypatch.setattr(cuda, "cuda_device", lambda number: StandInDevice(shares))
        if shares:  # The other stand-in is a library whose copies can't be relied on.
            monkeypatch.setitem(bridge._COPY_METHODS, __name__, "copy")
        return SimpleNamespace(
            kind=StandInTensor, to=lambda a: StandInTensor(np.array(a)), back=lambda t: t.array
        )
    module = pytest.importorskip(request.param)
    if not module.cuda.is_available():
        pytest.skip("there is no CUDA device")
    if request.param == "cupy":
        return SimpleNamespace(kind=module.ndarray, to=module.asarray, back=module.asnumpy)
    return SimpleNamespace(
        kind=module.Tensor, to=lambda a: module.tensor(a, device="cuda"), back=lambda t: t.cpu().numpy()
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tcl.build(landscape(128), tmp_path_factory.mktemp("tensors") / "a.tlt").path


@pytest.fixture
def scene(path, queue):
    """A scene keeps its blocks, so each test opens its own: a stand-in's block is no use to CUDA."""
    with tcl.open(path, queue=queue) as scene:
        yield scene


def rays(dtype, shape=(5, 7)):
    random = np.random.default_rng(0)
    origins = random.uniform((0, 0, 80), (128, 128, 90), (*shape, 3))
    return origins.astype(dtype), random.normal((0, 0, -2), 0.5, (*shape, 3)).astype(dtype)


def assert_same(library, found, expected):
    if hasattr(expected, "attributes"):
        for name, value in vars(expected).items():
            assert_same(library, getattr(found, name), value)
    elif isinstance(expected, dict):
        for name, value in expected.items():
            assert_same(library, found[name], value)
    elif expected is None:
        assert found is None
    else:
        assert isinstance(found, library.kind)
        np.testing.assert_array_equal(library.back(found), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_query_takes_tensors_and_gives_tensors_that_last(scene, library, dtype):
    origins, directions = rays(dtype)
    limits = np.linspace(20, 60, 35, dtype=dtype).reshape(5, 7)
    calls = [
        (scene.cast, origins, directions, limits),
        (scene.occluded, origins, directions),
        (scene.cast_all, origins, directions),
        (lambda *arrays: scene.integrate(*arrays, "color"), origins, directions),
        (scene.nearest, origins),
        (scene.overlaps, origins - 70, origins),
        (scene.lookup, scene.cast(origins, directions).voxel),
        (scene.cast, origins[:0], directions[:0]),
    ]
    found = [call(*map(library.to, arrays)) for call, *arrays in calls]
    for result, (call, *arrays) in zip(found, calls, strict=True):
        assert_same(library, result, call(*arrays))


def test_tensors_may_be_strided_broadcast_or_mixed_with_numbers(scene, library):
    origins, directions = rays(np.float32, (6, 8))
    for first, second in [
        (np.s_[::2, :1], np.s_[1::2]),
        (np.s_[2, 3], np.s_[:, 1]),
        (np.s_[:1, 2:5], np.s_[:, 3:4]),
    ]:
        found = scene.cast(library.to(origins)[first], library.to(directions)[second], 70)
        assert_same(library, found, scene.cast(origins[first], directions[second], 70))
    down = np.float32([0, 0, -1])
    assert_same(library, scene.cast(library.to(origins), down), scene.cast(origins, down))


def test_a_bad_ray_in_a_tensor_is_named(scene, library):
    origins, directions = rays(np.float32)
    directions[3, 2] = 0
    with pytest.raises(ValueError, match=r"directions\[3, 2\] is zero"):
        scene.cast(library.to(origins), library.to(directions))
    with pytest.raises(ValueError, match="they must match"):
        scene.cast(library.to(origins), library.to(directions[:, :2]))


def test_a_frame_is_copied_into_tensors(scene, library):
    frame = tcl.Renderer(scene, (40, 30), samples=1).render(tcl.Camera.framing(scene))
    colors, depths = (
        library.to(np.zeros((2, 30, 40, 4), np.uint8)),
        library.to(np.zeros((30, 40), np.float32)),
    )
    frame.copy_to(colors[1])
    frame.copy_to(depths)
    np.testing.assert_array_equal(library.back(colors), [0 * frame.color, frame.color])
    np.testing.assert_array_equal(library.back(depths), frame.depth)
    with pytest.raises(ValueError, match=r"must be contiguous uint8 of shape \(30, 40, 4\)"):
        frame.copy_to(colors[0, ::2])


def test_jax_arrays_give_jax_arrays(scene, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("there is no CUDA device")
    origins, directions = rays(np.float32)
    found, expected = (
        scene.cast(*map(jax.numpy.asarray, (origins, directions))),
        scene.cast(origins, directions),
    )
    assert isinstance(found.t, jax.Array)
    np.testing.assert_array_equal(found.t, expected.t)
    np.testing.assert_array_equal(found.voxel, expected.voxel)


def test_a_host_tensor_gives_numpy_arrays(scene):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    origins, directions = rays(np.float32)
    np.testing.assert_array_equal(
        scene.cast(Foreign(origins), Foreign(directions)).t, scene.cast(origins, directions).t, strict=True
    )


def test_a_view_keeps_its_tensor_alive_and_then_lets_go():
    tensor = StandInTensor(np.zeros(5))
    array, view = weakref.ref(tensor.array), CudaView.of(tensor)
    del tensor
    gc.collect()
    assert array() is not None
    del view
    assert array() is None


def test_rays_that_a_side_stream_is_still_making_are_waited_for(scene, queue):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    origins, directions = rays(np.float32, (50_000,))
    with torch.cuda.stream(torch.cuda.Stream()):
        given, late = torch.tensor(origins, device="cuda"), torch.zeros(origins.shape, device="cuda")
        ways = torch.tensor(directions, device="cuda")
        torch.cuda._sleep(100_000_000)
        late += given
        found = scene.cast(late, ways).t.cpu().numpy()
    np.testing.assert_array_equal(found, scene.cast(origins, directions).t)
    is_shared = all(block.buffer for block in scene._device.queries().runner.bridge._blocks.values())
    assert is_shared == ("NVIDIA" in queue.device.vendor)
