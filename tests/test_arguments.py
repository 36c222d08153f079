import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl import cltypes

from treeletcl.opencl import device, parameters
from treeletcl.opencl.arguments import KernelArguments
from treeletcl.opencl.device import build_program

SOURCE = """
typedef unsigned short int small;
typedef small tiny;
typedef float real;
typedef enum { OFF, ON } state;
typedef struct { int a; float b; } pair;
kernel void k(int skipped, int i, uint u, ulong big, float f, tiny t, state s, float3 v, pair p,
              global real *floats, global uint *words, global const ulong *bits, global float3 *vectors,
              global uchar *bytes, global pair *pairs) {}
"""
PAIR = np.dtype([("a", "i4"), ("b", "f4")])
GOOD = {
    "i": np.int32(0),
    "u": np.uint32(0),
    "big": np.uint64(0),
    "f": np.float32(0),
    "t": np.uint16(0),
    "s": np.int32(0),
    "v": cltypes.make_float3(0, 0, 0),
    "p": np.zeros((), PAIR),
    **dict.fromkeys(["floats", "words", "bits", "vectors", "bytes", "pairs"]),
}


@pytest.fixture(scope="module")
def take(queue):
    """Returns what the kernel gets for one argument, once the driver has accepted all of them."""
    kernel = cl.Kernel(build_program(queue.context, SOURCE), "k")
    arguments = KernelArguments(kernel, 1, SOURCE)

    def take(name, value):
        values = arguments(list((GOOD | {name: value}).values()))
        kernel.set_args(np.int32(0), *values)
        return values[list(GOOD).index(name)]

    return take


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("i", np.float32(1), np.int32(1)),
        ("i", np.array(-7), np.int32(-7)),
        ("i", np.True_, np.int32(1)),
        ("u", 2**32 - 1, np.uint32(2**32 - 1)),
        ("big", np.float64(2**63), np.uint64(2**63)),
        ("f", np.int32(3), np.float32(3)),
        ("f", np.float64(np.nan), np.float32(np.nan)),
        ("f", np.float64(-np.inf), np.float32(-np.inf)),
        ("f", 0.1, np.float32(0.1)),
        ("t", np.float16(9), np.uint16(9)),
        ("s", np.float32(1), np.int32(1)),
        ("v", cltypes.make_int3(1, 2, 3), cltypes.make_float3(1, 2, 3)[()]),
    ],
)
def test_numbers_are_converted_where_exact(take, name, value, expected):
    taken = take(name, value)
    assert (taken.dtype, taken.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("i", np.float32(1.5)),
        ("i", np.float32(np.nan)),
        ("i", np.float32(np.inf)),
        ("i", np.uint32(2**31)),
        ("i", "1"),
        ("u", np.int32(-1)),
        ("big", np.int64(-1)),
        ("big", None),
        ("f", np.int32(2**24 + 1)),
        ("f", np.float64(0.1)),
        ("f", 1e39),
        ("t", 70000),
        ("v", np.float32(1)),
        ("v", cltypes.make_int3(2**24 + 1, 0, 0)),
        ("v", cltypes.make_double2(1, 2)),
        ("p", 1),
        ("floats", np.int64(8)),
        ("floats", np.zeros(4, np.float32)),
    ],
)
def test_other_values_are_refused_by_name(take, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"argument {list(GOOD).index(name)} of k .* {name}\)"):
        take(name, value)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "fits"),
    [
        ("floats", 4, np.float32, True),
        ("floats", 4, cltypes.float4, True),
        ("floats", 4, np.complex64, True),
        ("floats", 4, np.float64, False),
        ("floats", 4, np.int32, False),
        ("floats", 4, cltypes.int4, False),
        ("floats", 4, ">f4", False),
        ("words", 4, np.int32, True),
        ("words", (5, 4), np.uint8, True),
        ("words", 4, np.uint8, False),
        ("words", 4, np.int64, False),
        ("words", 4, np.float32, False),
        ("bits", (2, 3), np.float64, True),
        ("bits", (2, 3), np.float32, False),
        ("vectors", (4, 4), np.float32, True),
        ("vectors", 3, cltypes.float3, True),
        ("vectors", (4, 3), np.float32, False),
        ("bytes", 4, bool, True),
        ("pairs", 8, np.uint8, True),
    ],
)
def test_arrays_hold_the_parameters_type(take, queue, name, shape, dtype, fits):
    array = cla.empty(queue, shape, dtype)
    assert take(name, array.data) is array.data
    if fits:
        assert take(name, array) is array.data
    else:
        with pytest.raises(TypeError, match=rf" {name}\)"):
            take(name, array)


def test_parameters_are_known_without_compiling_again(queue, tmp_path, monkeypatch):
    def declared():
        program = device._build.__wrapped__(queue.context, SOURCE)
        return parameters.declarations(cl.Kernel(program, "k"))

    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    assert (first := declared())[11] == ("ulong*", "bits", True)
    (stored,) = (tmp_path / "parameters").iterdir()
    stored.write_text(stored.read_text()[:50])
    assert declared() == first
    monkeypatch.setattr(parameters, "_ask_driver", None)
    assert declared() == first
