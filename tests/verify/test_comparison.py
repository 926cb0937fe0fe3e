"""What counts as the same answer."""

import numpy as np
import pytest

from mlcc.verify.comparison import BOUNDS, compare

NAN, INF = np.nan, np.inf


def floats(*values):
    return np.array(values, np.float32)


def test_the_bounds_are_the_documented_ones():
    assert BOUNDS == {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1}


@pytest.mark.parametrize("scale", [1, 1e-300, 1e300])
def test_error_is_relative_l2_at_any_scale(scale):
    found, expected = np.array([3, 4.5]) * scale, np.array([3.0, 4]) * scale
    assert compare(found, expected, 0.11).error == pytest.approx(0.1)
    assert compare(found, expected, 0.11).passed
    assert not compare(found, expected, 0.09).passed


def test_matching_non_finite_values_do_not_hide_an_error():
    assert compare(floats(NAN, INF, -INF, 1), floats(NAN, INF, -INF, 1), 1e-4).error == 0
    assert compare(floats(NAN, INF, 2), floats(NAN, INF, 1), 1e-4).error == 1


@pytest.mark.parametrize(("found", "expected"), [(NAN, 1), (1, NAN), (INF, 1), (INF, -INF), (NAN, INF)])
def test_non_finite_values_must_be_in_the_same_places(found, expected):
    comparison = compare(floats(0, found), floats(0, expected), 1e9)
    assert "1 of 2 values differ in being NaN or infinite: [1]" in comparison.fault


def test_integers_and_booleans_must_be_equal():
    large = np.array([2**62, 5])
    assert compare(large, large.copy(), 0.1).passed
    assert not compare(large + np.array([1, 0]), large, 0.1).passed
    assert not compare(np.array(True), np.array(False), 0.1).passed


def test_shape_and_type_must_match():
    assert compare(floats(1), floats(1, 1), 1).fault == "is float32[1] and should be float32[2]"
    assert not compare(floats(1), np.ones(1), 1).passed


def test_zeros_and_empty_tensors():
    assert compare(floats(), floats(), 1e-4).passed
    assert compare(floats(0, 0), floats(0, 0), 1e-4).passed
    assert not compare(floats(0, 0.5), floats(0, 0), 1e-4).passed
