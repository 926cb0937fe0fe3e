import numpy as np
import pytest

from mlcc.ir import interpret
from mlcc.options import Precision
from mlcc.plan.kernels import Home
from mlcc.problems import Access
from tests.support.execution import relative_error
from tests.support.plans import execute, plan_of
from tests.support.random_graphs import random_graph

SETTINGS = [(Precision.FP32, 1, 1e-4), (Precision.TF32, 1, 1e-4), (Precision.FP16, 1, 3e-2), (Precision.TF32, 0, 1e-4)]


def check_seed(seed):
    precision, level, tolerance = SETTINGS[seed % len(SETTINGS)]
    graph, feeds = random_graph(seed)
    plan = plan_of(graph, precision, level)
    actual = execute(plan, graph, feeds)
    for name, expected in interpret(graph, feeds).items():
        assert relative_error(actual[name], expected) <= tolerance, (seed, name)
    for previous, kernel in zip(plan.kernels, plan.kernels[1:], strict=False):
        if kernel.overlaps_previous:
            assert not previous.overlaps_previous
            assert_independent(plan, previous, kernel)
            assert_independent(plan, kernel, previous)


def assert_independent(plan, writer, other):
    def occupied(buffers):
        used = np.zeros(plan.arena.bytes, bool)
        for buffer in buffers:
            if buffer.home is Home.ARENA:
                used[plan.arena.offsets[buffer] :][: buffer.most_bytes] = True
        return used

    assert not (occupied(writer.accessed(Access.WRITE)) & occupied(other.buffers)).any()


@pytest.mark.parametrize("first", range(1000, 1200, 50))
def test_plans_of_random_graphs_compute_them(first):
    for seed in range(first, first + 50):
        check_seed(seed)
