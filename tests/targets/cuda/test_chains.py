"""Fusion across layers, and the templates that keep a patch on chip."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.ir.ops import Window
from mlcc.options import Options, Precision
from mlcc.problems import Chain, Gemm, RowNest
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from tests.support.backends import BACKEND, lower_for
from tests.support.execution import relative_error
from tests.support.layers import HALF, SINGLE, Layers
from tests.support.nests import sampling
from tests.support.plans import execute

BATCH, SIDE, ROWS = ix.size("batch", 0, 2, 3), ix.size("side", 3, 9, 20), ix.size("rows", 1, 70, 150)
SIZES = [{"batch": 0, "side": 3, "rows": 1}, {"batch": 2, "side": 13, "rows": 139}]


def within(bound):
    def compare(actual, expected, name):
        assert relative_error(actual, expected) < bound, name

    return compare


def choosing(template, seed=0):
    sample = sampling(seed)
    return lambda problem, schedules: sample(problem, [x for x in schedules if x.template == template] or schedules[:1])


def chains(dtype):
    b = Layers(dtype)
    x = b.x(1, 10, 11, 24)
    b.keep("residual", b.inverted_residual(x, 72, 24))
    b.keep("strided", b.inverted_residual(b.x(BATCH, SIDE, 9, 16), 40, 20, taps=5, stride=2))
    b.keep("separable", b.conv(b.relu(b.depthwise(b.x(2, 50, 24), 3, dilation=2)), 17))
    b.keep("bottleneck", b.call("add", b.conv(b.relu(b.conv(x, 40, 3)), 136), b.x(1, 10, 11, 136)))
    b.keep("mlp", b.linear(b.relu(b.linear(b.x(ROWS, 40), 100)), 48))
    stem = b.conv(b.move_axis(b.x(1, 3, 21, 20), 1, -1), 24, 3, stride=2)
    b.keep("pool", b.add(ops.Pool("maximum", (Window(3, 2, before=1, after=1),) * 2), stem))
    b.keep("mean", b.mean(b.relu(b.conv(b.x(BATCH, 5, 6, 16), 72)), (1, 2)))
    return b


@pytest.mark.parametrize(
    ("dtype", "seed"), [(HALF, 0), (SINGLE, 1), pytest.param(DType.BFLOAT16, 2, marks=pytest.mark.slow)]
)
def test_chains(dtype, seed):
    bound = 1e-2 if dtype is DType.BFLOAT16 else 1.5e-3
    program = chains(dtype).check(sampling(seed), SIZES, Precision.TF32, within(bound), level=1, fuse_layers=True)
    assert [type(kernel.problem) for kernel in program.plan.kernels] == [Chain] * 7


def test_a_chain_s_own_reference_is_that_of_its_layers():
    b = chains(SINGLE)
    graph = b.finish(b.outputs)
    plan = lower_for(graph, Options(level=1, fuse_layers=True)).plan
    feeds = b.feeds(SIZES[1])
    results = execute(plan, graph, feeds)
    for name, expected in interpret(graph, feeds).items():
        assert relative_error(results[name], expected) < 1e-5, name


def test_layers_are_apart_unless_asked_for():
    b = chains(HALF)
    kernels = lower_for(b.finish(b.outputs), Options(level=1)).plan.kernels
    assert len(kernels) > 14 and not any(isinstance(kernel.problem, Chain) for kernel in kernels)


def test_a_tensor_that_has_another_reader_ends_a_chain():
    b = Layers()
    hidden = b.relu(b.linear(b.x(64, 32), 32))
    b.keep("both", b.call("add", b.linear(hidden, 32), hidden))
    b.keep("output", shown := b.relu(b.linear(b.x(64, 32), 32)), b.linear(shown, 32))
    kernels = lower_for(b.finish(b.outputs), Options(level=1, fuse_layers=True)).plan.kernels
    assert [type(kernel.problem) for kernel in kernels] == [Gemm] * 4


def test_a_squeeze_s_mean_joins_its_depthwise_convolution():
    b = Layers()
    y = b.relu(b.depthwise(b.x(2, 9, 9, 24), 3))
    b.keep("excited", b.call("multiply", y, b.conv(b.mean(y, (1, 2)), 24)))
    program = b.check(None, compare=within(1.5e-3), level=1, fuse_layers=True)
    assert [type(kernel.problem) for kernel in program.plan.kernels[:2]] == [RowNest, Gemm]


def transformer(mean=0):
    b = Layers()
    x = b.norm(b.call("add", b.linear(b.x(ROWS, 128), 96), b.constant(mean, HALF)))
    x = b.call("add", b.linear(b.relu(b.linear(x, 1088)), 96), x)
    b.keep("y", b.linear(b.norm(x, centres=False), 40))
    return b


@pytest.mark.parametrize(("template", "seed"), [("wgmma", 0), ("wgmma", 1), ("mma", 0)])
def test_norms_fold_into_the_products_around_them(template, seed):
    program = transformer().check(choosing(template, seed), SIZES, "fp16", within(2e-3), level=1, fuse_layers=True)
    assert [bool(kernel.problem.moments) for kernel in program.plan.kernels] == [True, False, True, False]


def test_a_large_mean_costs_a_folded_norm_no_accuracy():
    errors = []
    for fuse_layers in (False, True):

        def note(actual, expected, _):
            errors.append(relative_error(actual, expected))

        transformer(mean=100).check(None, SIZES[1:], "fp16", note, level=1, fuse_layers=fuse_layers)
    assert errors[1] < 1.2 * errors[0] < 0.05


def large_windows(dtype):
    b = Layers(dtype)
    b.keep("square", b.relu(b.depthwise(b.x(BATCH, SIDE, 15, 20), 7)))
    b.keep("strided", b.move_axis(b.depthwise(b.relu(b.x(1, 17, 18, 33)), 5, stride=2, dilation=2), -1, 1))
    b.keep("huge", b.depthwise(b.move_axis(b.x(1, 16, 9, 9), 1, -1), 13))
    b.keep("line", b.depthwise(b.x(2, ROWS, 16), 31))
    return b


@pytest.mark.parametrize(("dtype", "seed"), [(HALF, 0), (SINGLE, 1)])
def test_depthwise(dtype, seed):
    program = large_windows(dtype).check(choosing("depthwise", seed), SIZES, level=1)
    assert [launch.usual.schedule.template for launch in program.launches] == ["depthwise"] * 4


def three_by_three():
    def with_infinity(shape):
        values = b.values(SINGLE, shape)
        values[0, 2, 3, 1] = -np.inf
        return values

    b = Layers(SINGLE)
    b.keep("ragged", b.relu(b.conv(b.x(BATCH, SIDE, 7, 12), 38, 3)))
    b.keep("unpadded", b.add(ops.Conv((Window(3),) * 2), b.x(1, 14, 14, 16), b.scaled(32, 3, 3, 16)))
    b.keep("infinite", b.conv(b.tensor(SINGLE, 1, 6, 6, 8, make=with_infinity), 8, 3))
    return b


def test_winograd():
    program = three_by_three().check(choosing("winograd"), SIZES, level=1)
    assert [launch.usual.schedule.template for launch in program.launches] == ["winograd"] * 3


@pytest.mark.parametrize(("fuse_layers", "template"), [(None, "fma"), (True, "winograd")])
def test_winograd_is_no_default(fuse_layers, template):
    b = Layers(SINGLE)
    b.keep("y", b.conv(b.x(8, 56, 56, 128), 128, 3))
    (launch,) = lower_for(b.finish(b.outputs), Options(Precision.FP32, 1, fuse_layers=fuse_layers)).launches
    assert launch.usual.schedule.template == template


@pytest.mark.slow
def test_nothing_spills():
    cases = (
        (chains(HALF), "chain"),
        (transformer(), "wgmma"),
        (large_windows(HALF), "depthwise"),
        (three_by_three(), "winograd"),
    )
    for b, template in cases:
        options = Options(Precision.FP32, 1, fuse_layers=True)
        program = lower_for(b.finish(b.outputs), options, choose=choosing(template))
        sources = [launch.usual.code.source("kernel") for launch in program.launches]
        assert not any(kernel.faults for kernel in compile_kernels(sources, BACKEND.architecture))
