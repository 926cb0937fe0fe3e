"""Which products and tensors keep every bit, and which keep their speed."""

import numpy as np
import pytest

from mlcc.costing import Costing
from mlcc.ir import DType, ops
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import canonicalise, group_kernels
from mlcc.plan.lowering import make_plan
from mlcc.problems import Access, AttentionProblem, Format, Gemm
from mlcc.schedules.database import Database
from tests.support.backends import BACKEND
from tests.support.passes import only
from tests.support.plans import optimise

F16, F32, I64 = DType.FLOAT16, DType.FLOAT32, DType.INT64
HALF, TF32, STRICT = Format.FLOAT16, Format.TFLOAT32, Format.FLOAT32
FREQUENCIES = 1e4 ** -np.linspace(0, 1, 16)


def planned(b, *outputs, precision=Precision.FP16, level=1, **options):
    """The plan, after checking that its storage types keep the result."""
    options = Options(precision, level, **options)
    graph = b.check(*outputs, run=lambda graph: optimise(graph, options)[0], tolerance=2e-2)
    return make_plan(group_kernels(graph, options, BACKEND), BACKEND)


def formats(plan):
    return [kernel.problem.format for kernel in plan.kernels if isinstance(kernel.problem, Gemm | AttentionProblem)]


def written(plan):
    return [buffer.dtype for kernel in plan.kernels for buffer in kernel.accessed(Access.WRITE)]


def positions(b, *shape):
    return b.cast(b.fed(value=4001 + np.arange(np.prod(shape)).reshape(shape), dtype=I64), F32)


def layer(b, x, width=32, gain=1):
    return b.matmul(x, b.weight(x.shape[-1], width, scale=gain / np.sqrt(x.shape[-1])))


def rotary(b):
    return b.matmul(positions(b, 32, 1), b.constant(FREQUENCIES[None], F32))


def time_step(b):
    return b.matmul(b.fed(value=[[981.3]] * 32), b.constant(FREQUENCIES[None], F32))


def convolved(b):
    image = b.fed(value=1000.1 * np.arange(32).reshape(1, 1, 4, 8))
    return b.reshape(b.conv(image, 16, taps=1), [32, 16])


def many_coordinates(b):
    return b.matmul(b.fed(32, 16), b.weight(16, 16, scale=60))


@pytest.mark.parametrize("angles", [rotary, time_step, convolved, many_coordinates])
@pytest.mark.parametrize(("precision", "usual"), [(Precision.TF32, TF32), (Precision.FP16, HALF)])
@pytest.mark.parametrize("level", [0, 1])
def test_angles_are_strict_and_the_layer_after_them_is_not(b, angles, precision, usual, level):
    features = b.call("sin", b.concat([angles(b)] * 2, 1))
    assert formats(planned(b, layer(b, features), precision=precision, level=level)) == [STRICT, usual]


def test_a_learned_phase_does_not_hide_an_angle(b):
    angles = b.call("add", time_step(b), layer(b, b.relu(layer(b, b.fed(32, 32))), 16))
    plan = planned(b, b.call("cos", b.concat([angles, angles], 1)))
    assert sorted(formats(plan), key=str) == [HALF, HALF, STRICT]


@pytest.mark.parametrize("level", [0, 1])
def test_positions_times_slopes_are_strict_before_a_softmax(b, level):
    bias = b.matmul(b.weight(32, 1), b.fed(value=[4001 + np.arange(32)]))
    weights = b.softmax(b.call("add", b.matmul(b.fed(32, 16), b.fed(16, 32)), bias))
    assert formats(planned(b, b.matmul(weights, b.fed(32, 16)), level=level)).count(STRICT) == 1


def test_a_table_of_angles_is_not_narrowed(b):
    table = b.constant(np.arange(1 << 16)[:, None] * FREQUENCIES, F32)
    angles = b.take(table, b.fed(value=[4001, 60001], dtype=I64), 0)
    result = layer(b, b.call("sin", angles))
    graph = b.check(result, run=lambda graph: optimise(graph, Options(Precision.FP16))[0], tolerance=1e-2)
    assert only(graph, ops.Gather).inputs[0].dtype is F32


def test_a_siren_multiplies_halves_after_its_coordinates(b):
    x = b.fed(32, 2)
    for _ in range(4):
        x = b.map(lambda value: sc.call("sin", value * 30), layer(b, x, gain=1 / 30))
    plan = planned(b, layer(b, x))
    assert formats(plan) == [STRICT, HALF, HALF, HALF, HALF]
    assert written(plan)[-5:] == [F16] * 4 + [F32]


def test_a_snake_network_stays_half(b):
    x = b.fed(1, 8, 6, 6)
    for _ in range(3):
        alpha = b.constant(b.rng.uniform(0.5, 2, (1, 8, 1, 1)), F32)
        snake = b.map(lambda x, a: x + sc.call("sin", a * x) * sc.call("sin", a * x) / a, b.conv(x, 8), alpha)
        x = b.call("add", x, snake)
    plan = planned(b, b.conv(x, 8))
    assert formats(plan) == [HALF] * 4
    assert written(plan).count(F32) == 1
    assert not any(kernel.problem.exact for kernel in plan.kernels)


def test_a_network_that_makes_huge_angles_is_strict_throughout(b):
    angles = b.map(lambda value: value * 1000, layer(b, b.relu(layer(b, b.fed(32, 32)))))
    assert formats(planned(b, layer(b, b.call("sin", angles)))) == [STRICT, STRICT, HALF]


@pytest.mark.parametrize("source", ["input", "range", "running_sum"])
def test_a_product_of_integers_is_strict(b, source):
    if source == "input":
        counts = positions(b, 32, 32)
    elif source == "range":
        counts = b.call("add", b.generate((32, 1), lambda row, _: sc.index_value(row, F32)), b.fed(32, 32))
    else:
        counts = b.add(ops.Scan("add", 1), b.cast(b.fed(value=np.ones((32, 32)), dtype=DType.BOOL), F32))
    result = layer(b, b.call("tanh", layer(b, counts)))
    assert formats(planned(b, result)) == [STRICT, HALF]


@pytest.mark.parametrize("combine", ["add", "multiply"])
def test_activations_joined_by_integers_do_not_overflow(b, combine):
    counts = b.cast(b.fed(value=[[100_001]] * 32, dtype=I64), F32)
    joined = b.call(combine, layer(b, b.fed(32, 32)), counts)
    assert formats(planned(b, layer(b, b.norm(layer(b, joined))))) == [HALF, TF32, HALF]


def test_an_integer_mask_slows_no_product(b):
    b.feeds["attention_mask"] = np.array([[1] * 24 + [0] * 8])
    mask = b.cast(b.input("attention_mask", I64, (1, 32)), F32)
    x = b.call("multiply", layer(b, b.fed(32, 32)), b.reshape(mask, [32, 1]))
    scores = b.matmul(layer(b, x), b.move_axis(x, 0, 1))
    weights = b.softmax(b.map(lambda score, keep: score / 8 + (1 - keep) * -1e4, scores, mask))
    assert set(formats(planned(b, b.matmul(mask, b.matmul(weights, x))))) == {HALF}


def test_a_divisor_before_a_step_stays_out_of_the_weights(b):
    multiples = b.matmul(b.fed(value=41 * np.arange(1, 65)[:, None]), b.constant([np.arange(1, 33)], F32))
    b.check(b.map(lambda value: sc.call("floor", value / 41), multiples), tolerance=0)


def test_interpolation_weights_are_not_positions(b):
    def weight(position):
        place = position / 3 - 0.5
        return sc.call("floor", place) + 1 - place

    blended = b.call("multiply", b.fed(32, 32), b.map(weight, positions(b, 32, 1)))
    assert formats(planned(b, layer(b, blended))) == [HALF]


def test_bytes_are_ordinary_inputs(b):
    pixels = b.cast(b.fed(value=np.full((32, 32), 201), dtype=DType.UINT8), F32)
    assert formats(planned(b, layer(b, b.map(lambda value: value / 255, pixels)))) == [HALF]


def test_leaky_relu_decides_nothing(b):
    x = b.call("divide", b.fed(32, 4), b.fed(value=[[3]]))
    for _ in range(3):
        x = layer(b, b.map(lambda value: sc.where(value < 0, value * 0.1, value), x))
    plan = planned(b, x)
    assert formats(plan) == [HALF] * 3
    assert not any(kernel.problem.exact for kernel in plan.kernels)


@pytest.mark.parametrize(("precision", "usual"), [(Precision.TF32, TF32), (Precision.FP16, HALF)])
def test_only_the_last_layer_before_a_choice_is_strict(b, precision, usual):
    chosen = b.add(ops.Sort(1, 1, True), layer(b, b.relu(layer(b, b.fed(32, 32))), 4))
    assert formats(planned(b, chosen, precision=precision)) == [usual, STRICT]


def test_only_the_last_layer_before_suppression_is_strict(b):
    head = b.unsqueeze(layer(b, b.relu(layer(b, b.fed(32, 32))), 6), [0])
    boxes, scores = b.slice(head, 2, 0, 4), b.move_axis(b.slice(head, 2, 4, 2), 2, 1)
    kept = b.add(ops.Suppress(5), boxes, scores, b.constant(0.5, F32), b.constant(5, DType.INT64))
    assert formats(planned(b, kept)) == [HALF, STRICT]


def test_a_quantised_layer_stays_on_tensor_cores_but_divides_exactly(b):
    steps = b.call("divide", layer(b, b.fed(32, 32)), b.fed(value=[[0.1]]))
    quantised = b.map(lambda value: sc.cast(sc.call("round", value), DType.INT8), steps)
    plan = planned(b, quantised, precision=Precision.TF32)
    assert [(kernel.problem.format, kernel.problem.exact) for kernel in plan.kernels] == [(TF32, True)]


def test_strict_attention_is_split(b):
    attended = b.add(ops.Attention(sc.argument(0, F32)), b.fed(1, 32, 16), b.fed(1, 32, 16), positions(b, 1, 32, 16))
    assert formats(planned(b, attended, precision=Precision.TF32))[-1] is STRICT


def test_the_search_costs_the_strict_product(b):
    graph = canonicalise(b.graph(layer(b, b.call("sin", rotary(b)))))
    costing = Costing(Options(Precision.FP16), Database.load(BACKEND))
    assert formats(costing.plan(graph)) == [STRICT, HALF]
