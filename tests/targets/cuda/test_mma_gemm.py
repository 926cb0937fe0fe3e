"""The mma.sync GEMM template and the stem template, which shares its instructions."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from mlcc.options import Options
from mlcc.problems import Format, Gemm
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.templates.gemm.mma_operands import addressing
from mlcc.targets.cuda.templates.gemm.tiled import round_weights
from mlcc.targets.gpus import TARGETS
from tests.support.backends import BACKEND, lower_for, schedules_for
from tests.support.execution import run_graph
from tests.support.products import Products, check_exactly, every_kind, large, same, sampler, spills_of, stems
from tests.support.suites import first_quick


def gemms_of(program):
    return [kernel.problem for kernel in program.plan.kernels if isinstance(kernel.problem, Gemm)]


def only_gemm(graph, backend=BACKEND):
    (problem,) = gemms_of(lower_for(graph, Options(), backend))
    return problem


def routes_of(gemm):
    for operand, axis in ((gemm.left, gemm.row), (gemm.right, gemm.column)):
        copied = addressing(gemm, operand, axis)
        yield "prologue" if copied is None else "transposed copy" if copied.transposed else "copy"


def least_estimate(graph):
    problem, template = only_gemm(graph), BACKEND.templates["mma"]
    return min(template.estimate(problem, knobs, {}) for knobs in template.candidates(problem, {}))


@pytest.mark.parametrize(
    ("dtype", "target", "seed"),
    [(DType.FLOAT16, "sm_90", 0), (DType.BFLOAT16, "sm_80", 1), (DType.FLOAT32, "sm_86", 2)],
)
def test_every_kind_of_operand(dtype, target, seed):
    program = check_exactly(every_kind(dtype), sampler("mma", seed), target=target)
    assert {route for gemm in gemms_of(program) for route in routes_of(gemm)} == {"copy", "transposed copy", "prologue"}


def test_large_tiles():
    def tile_area(schedule):
        return schedule.knobs["tile_m"] * schedule.knobs["tile_n"] if schedule.template == "mma" else 0

    program = check_exactly(large(DType.FLOAT16), lambda _, schedules: max(schedules, key=tile_area), target="sm_80")
    assert max(tile_area(launch.usual.schedule) for launch in program.launches) >= 128 * 128


@pytest.mark.parametrize(("dtype", "target"), [(DType.FLOAT16, "sm_90"), (DType.FLOAT32, "sm_86")])
def test_stems(dtype, target):
    program = check_exactly(stems(dtype), sampler("stem", 0), target=target)
    grids = [launch.usual.code.grid for launch in program.launches if launch.usual.schedule.template == "stem"]
    assert any(ix.concrete(grid.tiles) > grid.stride(grid.multiprocessors) for grid in grids)  # Some blocks loop.


def test_tf32_operands_are_rounded_to_nearest_on_every_route():
    p = Products(DType.FLOAT32)
    almost = np.float32(1 - 2.0**-13)  # Truncation would make it 1 - 2^-11.

    def weights(*shape):
        return p.b.constant(np.full(shape, almost))

    p.matmul("copied", p.input(16, 32), weights(32, 16))
    p.matmul("transposed", p.turned(2, 16, 32), p.input(2, 32, 16))
    p.conv("gathered", p.planar(1, 4, 4, 3), 16, [same(3), same(3)], weights=weights)
    graph = p.finish()
    feeds = {name: np.full(node.shape, almost) for name, node in graph.inputs.items()}
    outputs = run_graph(graph, feeds, choose=sampler("mma", 0))
    for name, expected in interpret(graph, feeds).items():
        np.testing.assert_array_equal(outputs[name], np.round(expected), name)


def test_rounding_weights_keeps_what_is_not_finite():
    nan = np.array([0x7FFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    rounded = round_weights(np.array([1 + 2.0**-11, -1 - 2.0**-12, np.inf, *nan], np.float32), Format.TFLOAT32)
    np.testing.assert_array_equal(rounded, [1 + 2.0**-10, -1, np.inf, np.nan, np.nan])


def test_an_infinite_input_reaches_only_the_outputs_over_it():
    p = Products(DType.FLOAT16)
    p.conv("y", p.planar(1, 9, 9, 3), 16, [same(3), same(3)], weights=lambda *shape: p.b.constant(np.ones(shape, "f2")))
    graph, x = p.finish(), np.ones((1, 3, 9, 9), np.float32)
    x[0, 1, 4, 4] = np.inf
    outputs = run_graph(graph, {"x0": x}, choose=sampler("stem", 0))
    np.testing.assert_array_equal(outputs["y"], interpret(graph, {"x0": x})["y"])


@pytest.mark.parametrize("target", first_quick(TARGETS, 2))
def test_a_large_convolution_does_not_spill(target):
    p = Products(DType.FLOAT32 if target in ("sm_86", "sm_100") else DType.FLOAT16)
    p.conv("y", p.input(31, 28, 28, 128), 256, [same(3), same(3)])
    p.add_residual("y")
    assert spills_of(p.finish(), "mma", target) == [0]


@pytest.mark.slow
def test_a_large_stem_takes_its_own_template_and_does_not_spill():
    p = Products(DType.FLOAT16)
    p.conv("y", p.planar(32, 224, 224, 3), 64, [same(7, 2), same(7, 2)])
    fastest, *_ = schedules_for(only_gemm(p.finish()))
    assert fastest.template == "stem"
    assert spills_of(p.finish(), "stem", "sm_90") == [0]


def test_schedules_fit_a_small_shared_memory_and_share_their_packed_weights():
    backend, p = find_backend("sm_120"), Products(DType.FLOAT16)
    p.matmul("y", p.input(512, 2048), p.weights(2048, 512))
    problem = only_gemm(p.finish(), backend)
    codes = [backend.generate(problem, schedule) for schedule in schedules_for(problem, backend)]
    assert len(codes) >= 8
    assert max(code.shared_bytes for code in codes) <= backend.architecture.shared_bytes_per_block
    assert len({packing for code in codes for packing in code.packing.values()}) == 1


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "measured_us"),
    [(4096, 4096, 4096, 352.5), (4096, 3072, 768, 67.0), (4096, 768, 3072, 56.0)],
)
def test_estimates_are_near_a_hand_written_kernel_on_an_h100(rows, columns, depth, measured_us):
    p = Products(DType.FLOAT16)
    p.matmul("y", p.input(rows, depth), p.b.transpose(p.input(columns, depth), [1, 0]))
    assert least_estimate(p.finish()) == pytest.approx(measured_us, rel=0.2)


def test_estimates_of_small_gemms_are_near_the_tuners_measurements_on_average():
    """The template's own best times on an H200. At these sizes it is far ahead of the hand-written kernel."""
    measured = {(512, 768, 768): 4.56, (128, 768, 3072): 6.18, (128, 768, 768): 2.29, (196, 64, 384): 1.35}
    ratios = []
    for (rows, columns, depth), time_us in measured.items():
        p = Products(DType.FLOAT16)
        p.matmul("y", p.input(rows, depth), p.weights(depth, columns))
        ratios.append(least_estimate(p.finish()) / time_us)
    assert np.mean(np.abs(np.log(ratios))) < 0.2
