"""The interpreter, the optimised graph and the compiled library agree on graphs that nobody wrote by hand."""

import numpy as np
import pytest

from mlcc.ir import interpret
from mlcc.options import Precision
from tests.support.execution import load_graph, relative_error, run_model
from tests.support.random_graphs import random_graph, sprinkled, varying_graph
from tests.support.suites import first_quick

pytestmark = pytest.mark.numerical
SETTINGS = [
    (Precision.FP32, 2, 1e-4),
    (Precision.FP16, 2, 1e-2),
    (Precision.TF32, 2, 1e-2),
    (Precision.FP32, 0, 1e-4),
]


@pytest.mark.parametrize("seed", first_quick(range(24), 10))
def test_three_ways_agree(seed):
    precision, level, tolerance = SETTINGS[seed % len(SETTINGS)]
    graph, feeds = random_graph(seed)
    expected = interpret(graph, feeds)
    model, program = load_graph(graph, precision=precision, level=level)
    with model:
        compiled = run_model(model, feeds)
    optimised = interpret(program.graph, feeds)
    for name in expected:
        assert relative_error(optimised[name], expected[name]) <= tolerance, name
        assert relative_error(compiled[name], expected[name]) <= tolerance, name


# A sum of squares must stay finite, so the largest are far from the end of float32.
EXTREMES = (0.0, -0.0, 1e-42, -1e-30, 6e-8, 89.0, -104.0, 7e4, -7e4, 1e9)
QUICK_SEEDS, SLOW_SEEDS = range(6), range(6, 160)


def sensitivity(graph, feeds, expected):
    """How far each output moves when the inputs are off by a few roundings, as a sine of a huge value does."""
    rng = np.random.default_rng(0)
    moved = dict.fromkeys(expected, 0.0)
    for _ in range(3):
        nudged = {
            name: (array * rng.uniform(1 - 1e-6, 1 + 1e-6, array.shape)).astype(array.dtype)
            for name, array in feeds.items()
            if array.dtype.kind == "f"
        }
        for name, result in interpret(graph, feeds | nudged).items():
            moved[name] = max(moved[name], relative_error(result, expected[name]))
    return moved


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_variable_sizes_nan_and_extreme_values(seed):
    precision, level, tolerance = SETTINGS[seed % len(SETTINGS)]
    graph, tame = varying_graph(seed)
    trials = {f"size {number}": feeds for number, feeds in enumerate(tame)}
    trials |= {f"NaN {number}": sprinkled(feeds, [np.nan], seed) for number, feeds in enumerate(tame)}
    if precision is Precision.FP32:  # The others promise neither the range nor the digits.
        trials |= {f"extremes {number}": sprinkled(feeds, EXTREMES, seed) for number, feeds in enumerate(tame)}

    model, program = load_graph(graph, precision=precision, level=level)
    with model:
        for trial, feeds in trials.items():
            expected = interpret(graph, feeds)
            slack = sensitivity(graph, feeds, expected) if "extremes" in trial else dict.fromkeys(expected, 0.0)
            found = {"optimised": interpret(program.graph, feeds), "compiled": run_model(model, feeds)}
            for way, outputs in found.items():
                for name in expected:
                    error = relative_error(outputs[name], expected[name])
                    assert error <= tolerance + 10 * slack[name], f"{way} {name} at {trial}"
