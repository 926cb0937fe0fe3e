"""Products and convolutions on the micro-kernel, under schedules drawn at random."""

import random

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir.ops import Window
from mlcc.options import Options, Precision
from mlcc.targets.backend import find_backend
from tests.support import products
from tests.support.backends import lower_for
from tests.support.cpus import NARROW, WIDE, on_cpus
from tests.support.execution import load_graph, relative_error, run_model
from tests.support.products import SIDE, SIZES, Products, check_exactly, feeds_for, same, sampler

SLOW = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in (DType.FLOAT16, DType.BFLOAT16)]


@on_cpus(WIDE, races=True)
@pytest.mark.parametrize("dtype", [DType.FLOAT32, *SLOW])
def test_every_kind_of_operand(dtype):
    check_exactly(products.every_kind(dtype), sampler("gemm", 0))


@on_cpus(NARROW)
def test_convolutions_of_a_few_channels_in_half_precision():
    check_exactly(products.stems(DType.FLOAT16), sampler("gemm", 1))


def winograd_layers(dtype):
    p = Products(dtype)
    p.conv("padded", p.input(2, SIDE, 11, 24), 40, [same(3), same(3)])
    p.add_residual("padded")
    p.conv("dilated", p.input(1, 13, SIDE, 16), 19, [same(3, 1, 2), same(3, 1, 3)])
    p.conv("lopsided", p.input(3, 9, 30, 35), 72, [Window(3), Window(3, 1, 1, 2, 0)])
    p.conv("channels first", p.planar(1, SIDE, SIDE, 16), 16, [same(3), same(3)])
    p.outputs["channels first"] = p.b.move_axis(p.outputs["channels first"], -1, 1)
    return p.finish()


def each_form(seed):
    """Takes both sizes of tile and both kinds of block in turn."""
    generator = random.Random(seed)
    forms = [(outputs, blocks) for outputs in (2, 4) for blocks in ("own", "shared")]
    generator.shuffle(forms)

    def choose(problem, schedules):
        if not (own := [schedule for schedule in schedules if schedule.template == "winograd"]):
            return schedules[0]
        form = forms.pop()
        return generator.choice([x for x in own if (x.knobs["outputs"], x.knobs["blocks"]) == form])

    return choose


@on_cpus(NARROW, races=True)
@pytest.mark.parametrize(("dtype", "tolerance"), [(DType.FLOAT32, 3e-6), (DType.FLOAT16, 3e-3)])
def test_winograd_is_accurate_and_keeps_nan_to_its_windows(dtype, tolerance):
    graph = winograd_layers(dtype)
    model, program = load_graph(graph, choose=each_form(0))
    assert sum(launch.usual.schedule.template == "winograd" for launch in program.launches) == 4

    trials = [feeds_for(graph, sizes) for sizes in (*SIZES, SIZES[-1])]
    for array in trials[-1].values():
        array.flat[[array.size // 3, array.size // 2]] = np.nan, np.inf
    with model:
        for feeds in trials:
            found = run_model(model, feeds)
            for name, expected in interpret(graph, feeds).items():
                assert relative_error(found[name], expected) < tolerance, name


@pytest.mark.parametrize("level", [WIDE, NARROW, "aarch64"])
@pytest.mark.parametrize(
    ("side", "channels", "template"), [(56, 64, "winograd"), (28, 512, "winograd"), (2, 512, "gemm")]
)
def test_winograd_is_chosen_unless_its_weights_cost_more_than_it_saves(level, side, channels, template):
    p = Products(DType.FLOAT32)
    p.conv("y", p.input(1, side, side, channels), channels, [same(3), same(3)])
    (launch,) = lower_for(p.finish(), Options(Precision.FP32, level=1), find_backend(level)).launches
    assert launch.usual.schedule.template == template


@on_cpus(WIDE)
def test_a_few_rows_stream_their_weights():
    p = Products(DType.FLOAT32)
    p.matmul("one", p.input(1, 515), p.weights(515, 300))
    p.matmul("three", p.input(3, 402), p.weights(402, 330))
    program = check_exactly(p.finish(), None)
    assert all("STREAMS = true" in launch.usual.code.source("kernel") for launch in program.launches)
