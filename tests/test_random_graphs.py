"""The interpreter, the optimised graph and the compiled library agree on graphs that nobody wrote by hand."""

import pytest

from mlcc.ir import interpret
from mlcc.options import Precision
from tests.support.execution import load_graph, relative_error, run_model
from tests.support.random_graphs import random_graph

pytestmark = pytest.mark.numerical
SETTINGS = [
    (Precision.FP32, 2, 1e-4),
    (Precision.FP16, 2, 1e-2),
    (Precision.TF32, 2, 1e-2),
    (Precision.FP32, 0, 1e-4),
]


@pytest.mark.parametrize("seed", range(24))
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
