"""The merge rules against plain Python, and the table of defaults."""

from collections import Counter
from fractions import Fraction
from math import floor, isnan, nan

import numpy as np
import pytest

from treeletcl.data.merge_rules import default_rule
from treeletcl.tree.schema import Schema


def merged(name, values, starts, rule=None):
    """Return each group's value, having checked that merging it in blocks gives the same."""
    schema = Schema.from_json(Schema.of({name: values}, rule and {name: rule}).to_json())
    packed = schema.pack({name: values}, len(values))
    result = schema.unpack(schema.merge(packed, starts))[name]
    for group, expected in zip(np.split(packed, starts[1:])[:20], result, strict=False):
        in_blocks = schema.merge_blocks(group[i : i + 2] for i in range(0, len(group), 2))
        np.testing.assert_array_equal(schema.unpack(in_blocks)[name][0], expected)
    return result


def most_common(group):
    return min(Counter(group).items(), key=lambda pair: (-pair[1], pair[0]))[0]


STARTS = np.unique(np.append(0, np.random.default_rng(0).integers(0, 2000, 600)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("rule", "plain"), [("mean", np.mean), ("max", max), ("min", min), ("mode", most_common)]
)
def test_missing_values_have_no_say(dtype, rule, plain):
    values = np.random.default_rng(1).choice([nan, nan, 2, 6, 7], 2000).astype(dtype)
    groups = [[v for v in group.tolist() if not isnan(v)] for group in np.split(values, STARTS[1:])]
    expected = [plain(group) if group else nan for group in groups]
    np.testing.assert_allclose(merged("a", values, STARTS, rule), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_means_of_integers_are_exact(dtype):
    values = np.random.default_rng(2).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 2000, dtype, True)
    groups = [group.tolist() for group in np.split(values, STARTS[1:])]
    expected = [floor(Fraction(sum(group), len(group)) + Fraction(1, 2)) for group in groups]
    assert merged("a", values, STARTS, "mean").tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, np.float64])
def test_unclassified_has_no_say_beside_a_class(dtype):
    values, starts = np.array([1, 1, 2, 0, 0, 0, 6, 6, 5, 0, 1, 1], dtype), np.array([0, 3, 9])
    assert merged("Classification", values, starts).tolist() == [2, 6, 1]
    assert merged("Classification", values, starts, "mode").tolist() == [1, 0, 1]
    assert merged("label", values, starts).tolist() == [1, 0, 1]


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_names_decide_before_types(dtype):
    def rules(*names):
        return {default_rule(name, np.dtype(dtype))[0] for name in names}

    assert rules("scalar_Classification", "CLASS", "PointSourceID", "labels", "Return Number") == {"mode"}
    assert rules("Intensity", "value", "class_probability", "Temp [C]", "scan_angle_rank") == {"mean"}
    assert rules("grid", "humid", "other") == {"mean" if dtype == np.float32 else "mode"}
