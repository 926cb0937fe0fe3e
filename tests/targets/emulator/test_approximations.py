"""Approximate instructions are as inexact as the PTX manual and the CUDA programming guide allow, and no more."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.targets.emulator.machine import Machine, write_source

NAMES = ("ex2", "rcp", "rsqrt", "rsqrtf", "fdividef", "lg2", "sinf", "cosf")
COUNT = 4096


@pytest.fixture(scope="module")
def approximate(tmp_path_factory):
    machine = Machine(write_source(tmp_path_factory.mktemp("approximations"), "approximations.cu"), strict=False)

    def run(values):
        out = machine.empty((len(NAMES), COUNT))
        machine.launch("approximations", out, machine.array(np.resize(values, COUNT)), grid=(COUNT // 128,))
        return dict(zip(NAMES, out[:, : len(values)].copy(), strict=True))

    return run


def uniform(low, high):
    return np.random.default_rng(0).uniform(low, high, COUNT).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "function", "bound"),
    [
        ("ex2", np.exp2, 2),
        ("rcp", np.reciprocal, 1),
        ("rsqrt", lambda x: x**-0.5, 2),
        ("rsqrtf", lambda x: x**-0.5, 2),
        ("fdividef", lambda x: 3 / x, 2),
    ],
)
def test_errors_reach_their_bound_in_ulps(approximate, name, function, bound):
    x = uniform(0.01, 100)
    rounded = function(x.astype(np.float64)).astype(np.float32)
    ulps = approximate(x)[name].view(np.int32) - rounded.view(np.int32)
    assert (ulps.min(), ulps.max()) == (-bound, bound)


@pytest.mark.parametrize(
    ("name", "function", "low", "high", "bound"),
    [
        ("lg2", np.log2, 0.5, 2, 2**-22),
        ("sinf", np.sin, -np.pi, np.pi, 2**-21.41),
        ("cosf", np.cos, -np.pi, np.pi, 2**-21.19),
    ],
)
def test_absolute_errors_come_near_their_bound(approximate, name, function, low, high, bound):
    x = uniform(low, high)
    assert bound / 3 < np.abs(approximate(x)[name] - function(x.astype(np.float64))).max() <= bound


def test_a_fast_sine_loses_a_large_angle(approximate):
    x = uniform(1e5, 1e6)
    assert np.abs(approximate(x)["sinf"] - np.sin(x.astype(np.float64))).max() > 1e-2


def test_special_values_are_those_of_the_manual(approximate):
    found = approximate([0, -np.inf, np.inf, np.nan, 1, 2.0**127])
    assert_array_equal(found["ex2"], [1, 0, np.inf, np.nan, 2, np.inf])
    assert_array_equal(found["rcp"], [np.inf, 0, 0, np.nan, 1, 0])
    assert_array_equal(found["rsqrt"][:5], [np.inf, np.nan, 0, np.nan, 1])
    assert_array_equal(found["fdividef"], [np.inf, 0, 0, np.nan, 3, 0])
