"""Results that one wrong bit would ruin, at the precisions that take shortcuts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlcc.ir import DType, interpret
from mlcc.ir import scalar as sc
from tests.support.execution import relative_error, run_graph
from tests.support.passes import Case

F32, I64 = DType.FLOAT32, DType.INT64


def compiled_and_expected(b, outputs, **options):
    graph = b.graph(*outputs)
    actual = run_graph(graph, b.feeds, strict=False, **options)
    return [(actual[name], expected) for name, expected in interpret(graph, b.feeds).items()]


@pytest.mark.parametrize("level", [0, 1])
def test_no_step_follows_an_approximate_quotient(level):
    """At level 0 every quotient reaches its step through memory."""
    b = Case()
    divisors = np.arange(1, 201)[:, None]
    multiples = divisors * np.arange(1, 4)

    def quotient():
        return b.call("divide", b.fed(value=multiples), b.fed(value=divisors))

    steps = [
        lambda x: sc.call("floor", x),
        lambda x: sc.cast(x, I64),
        lambda x: sc.call("round", x - 0.5),
        lambda x: sc.call("remainder", x, 1),
        lambda x: x >= 3,
        lambda x: x - 3 < 0,
    ]
    outputs = [b.map(step, quotient()) for step in steps]
    outputs.append(b.map(lambda x: sc.call("ceil", x / 41), b.fed(value=41 * divisors)))
    outputs.append(b.map(lambda x: sc.call("floor", sc.call("rsqrt", x) * 12), b.fed(value=[1, 4, 9, 16, 36, 144])))
    for actual, expected in compiled_and_expected(b, outputs, level=level):
        assert_array_equal(actual, expected)


def test_a_product_is_rounded_before_the_sum_that_a_step_reads():
    b = Case()
    tens = np.arange(1, 65)
    result = b.map(lambda x, y: sc.call("ceil", x * 0.1 - y), b.fed(value=10 * tens), b.fed(value=tens))
    for actual, expected in compiled_and_expected(b, [result]):
        assert_array_equal(actual, expected)


def test_relative_positions_land_in_their_buckets():
    b = Case()
    distances = b.cast(b.fed(value=np.arange(8, 1025), dtype=I64), F32)
    buckets = b.map(lambda x: sc.cast(sc.call("log", x / 8) / np.log(16) * 8, I64), distances)
    ((actual, _),) = compiled_and_expected(b, [buckets])
    assert_array_equal(actual, (2 * np.log2(np.arange(8, 1025) / 8)).astype(np.int64))


def test_fast_division_has_the_whole_range():
    b = Case()
    tops, bottoms = [3e38, -1e38, np.inf, 1e-40, 1, 5], [2e38, 3e38, 3e38, 3e-40, np.inf, 0]
    for actual, expected in compiled_and_expected(b, [b.call("divide", b.fed(value=tops), b.fed(value=bottoms))]):
        assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_rotary_angles_at_far_positions(precision):
    b = Case()
    frequencies = b.map(lambda x: sc.call("exp", x * -0.28), b.fed(value=np.arange(32)[:, None]))
    positions = b.cast(b.fed(value=[100_001 + np.arange(32)], dtype=I64), F32)
    angles = b.move_axis(b.matmul(frequencies, positions), 0, 1)
    for actual, expected in compiled_and_expected(b, [b.call("cos", angles)], precision=precision):
        assert relative_error(actual, expected) < 5e-3
