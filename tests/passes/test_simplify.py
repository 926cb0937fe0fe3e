import math

import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops
from mlcc.ir import scalar as sc
from mlcc.passes.pipeline import canonicalise
from tests.support.passes import SEQUENCE, assert_same_outputs, counts, formula, only

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -2.5, 3.0, 1e20, -1e-20]


def power(exponent):
    return lambda x: sc.call("power", x, exponent)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (lambda x: sc.call("exp", -(-x * 1 + 0)), "exp(x0)"),
        (lambda x: x / 4, "(x0 * 0.25)"),
        (lambda x: 2 * x * 3, "(x0 * 6)"),
        (lambda x: 1 / sc.call("sqrt", x), "rsqrt(x0)"),
        (power(2), "(x0 * x0)"),
        (power(3), "((x0 * x0) * x0)"),
        (power(-1), "(1 / x0)"),
        (lambda x: sc.where(~(x < 0), x, 1), "where((x0 < 0), 1, x0)"),
        (lambda x: x * 0, "(x0 * 0)"),
        (lambda x: x - x, "(x0 - x0)"),
        (lambda x: x / x, "(x0 / x0)"),
        (lambda x: sc.call("equal", x, x), "(x0 == x0)"),
        (lambda x: x * 2.0**100 * 2.0**-100, "((x0 * 1.2676506e+30) * 7.88860905e-31)"),
        (lambda x: x / 0, "(x0 / 0)"),
    ],
)
def test_float_identities_hold_for_special_values(b, written, expected):
    assert formula(only(b.check(b.map(written, b.fed(value=SPECIAL))), ops.Elementwise)) == expected


@pytest.mark.parametrize("exponent", [0.5, -0.5, -2, 4])
def test_powers_agree_with_the_general_function(b, exponent):
    x = b.fed(value=SPECIAL[:6])
    exponents = b.fed(value=[exponent] * 6)
    graph = canonicalise(b.graph(b.map(power(exponent), x)))
    assert "power" not in formula(only(graph, ops.Elementwise))
    expected = interpret(b.graph(b.call("power", x, exponents)), b.feeds)
    assert_same_outputs(interpret(graph, b.feeds), expected, 1e-6)


def test_integer_arithmetic_is_not_treated_as_real(b):
    x = b.fed(value=[-7, -1, 0, 5, 2**53 + 1], dtype=DType.INT64)
    written = (lambda x: x / 3 * 3, lambda x: x & 1, lambda x: x | 1, lambda x: x * 0, power(-1))
    through = [b.cast(b.cast(x, dtype), DType.INT64) for dtype in (DType.INT8, DType.FLOAT32, DType.BOOL)]
    b.check(*(b.map(function, x) for function in written), *through)


def test_a_division_before_a_step_stays_exact(b):
    x = b.fed(value=np.arange(41, 41 * 30, 41))
    graph = b.check(b.call("floor", b.reshape(b.map(lambda x: x / 41, x), [1, 29])), tolerance=0)
    assert formula(only(graph, ops.Elementwise)) == "floor((x0 / 41))"


def test_a_known_condition_picks_its_branch(b):
    x, y = b.fed(3), b.fed(3)
    assert b.check(b.call("where", b.constant([False] * 3), x, y)).outputs["y0"] is y


def test_a_norm_multiplies_by_an_inverse_root(b):
    graph = b.check(b.norm(b.fed(3, 8)))
    result = graph.outputs["y0"]
    assert formula(result) == "(x0 * x1)"
    assert formula(result.inputs[1]).startswith("rsqrt(")


def test_arithmetic_reads_half_tensors_directly(b):
    x = b.fed(2, 3, dtype=DType.FLOAT16)
    wide = b.cast(x, DType.FLOAT32)
    graph = b.check(b.call("exp", wide), b.reduce("add", wide, [1]), b.cast(b.fed(2), DType.FLOAT16))
    assert graph.outputs["y0"].inputs == graph.outputs["y1"].inputs == (x,)
    assert counts(graph) == {"Elementwise": 2, "Reduce": 1}


def test_views_that_cancel_leave_nothing(b):
    x = b.fed(2, SEQUENCE, 6)
    heads = b.transpose(b.reshape(x, [2, SEQUENCE, 2, 3]), [0, 2, 1, 3])
    assert b.check(b.reshape(b.transpose(heads, [0, 2, 1, 3]), x.shape)).outputs["y0"] is x


def test_pads_with_different_fills_stay_apart(b):
    assert counts(b.check(b.pad(b.pad(b.fed(3), [(1, 0)], 1), [(1, 1)], 2))) == {"View": 2}


def test_work_is_done_before_a_broadcast(b):
    graph = b.check(b.call("exp", b.broadcast(b.fed(1, 4), [5, 4])))
    assert only(graph, ops.Elementwise).shape == (1, 4)


def test_concatenations_flatten_and_slices_see_through_them(b):
    x, y, z = b.fed(2, 3), b.fed(2, 4), b.fed(2, 1)
    whole = b.concat([b.concat([x, y], 1), z], 1)
    graph = b.check(whole, b.slice(whole, 1, 3, 4), b.slice(whole, 1, 2, 2))
    assert only(graph, ops.Concat).inputs == (x, y, z)
    assert graph.outputs["y1"] is y


def test_a_reduction_of_one_element_is_that_element(b):
    x = b.fed(3, 1)
    assert b.check(b.reduce("maximum", x, [1])).outputs["y0"] is x


@pytest.mark.parametrize("height", [5, SEQUENCE])
def test_zero_padding_joins_a_convolution(b, height):
    graph = b.check(b.conv(b.pad(b.fed(1, 2, height, 6), [(0, 0), (0, 0), (0, 1), (2, 0)]), 4))
    conv = only(graph, ops.Conv)
    assert [(window.before, window.after) for window in conv.op.windows] == [(1, 2), (3, 1)]
    assert not conv.inputs[0].op.conditions


@pytest.mark.parametrize(("fill", "pooled"), [(0, True), (1, False), (-math.inf, False)])
def test_other_padding_stays(b, fill, pooled):
    padded = b.pad(b.fed(value=-np.ones((1, 2, 4, 4))), [(0, 0), (0, 0), (1, 1), (1, 1)], fill)
    result = b.channels_last(ops.Pool("maximum", (ops.Window(2),) * 2), padded) if pooled else b.conv(padded, 2, 1)
    assert b.check(result).outputs["y0"].inputs[0].inputs[0].op.conditions
