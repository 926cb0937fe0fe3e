"""Long rows in chunks, and tokens sorted by expert: the rewrites on the interpreter, and then their kernels."""

import re

import numpy as np
import pytest

from mlcc.description.cliffs import describe_cliffs
from mlcc.ir import DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.options import Options, Precision
from mlcc.passes.mutation.products import cut
from mlcc.passes.pipeline import canonicalise
from mlcc.passes.spreading import experts, rows
from mlcc.plan.constants import picked_weights
from mlcc.problems import Gemm
from tests.support.backends import lower_for
from tests.support.commands import mlcc, mlcc_json, save_model
from tests.support.cpus import use_cpu
from tests.support.execution import backend_for
from tests.support.layers import HALF, SINGLE, Layers
from tests.support.nests import assert_close, sampling
from tests.support.plans import execute, plan_of

LENGTH = ix.size("length", 5, 100, 300)
TOKENS = ix.size("tokens", 0, 40, 64)


def with_specials(b):
    values = [np.nan, np.inf, -np.inf, 0.0, -0.0, *range(-4, 5)]
    return lambda shape: b.random.choice(values, shape)


def templates_of(program):
    return [launch.usual.schedule.template for launch in program.launches]


@pytest.mark.parametrize("chunk", [16, 50])
def test_chunks_change_no_result(chunk):
    b = Layers(SINGLE)
    for descending in (False, True):
        b.keep("few", b.add(ops.Sort(1, 3, descending), b.tensor(SINGLE, 2, LENGTH, make=with_specials(b))))
        b.keep("all", b.add(ops.Sort(0, LENGTH, descending), b.tensor(SINGLE, LENGTH, 2, make=with_specials(b))))
        b.keep("most", b.add(ops.Sort(0, 90, descending), b.tensor(DType.INT8, 131)))
    b.keep("scan", *(b.add(ops.Scan(combine, 1), b.x(2, LENGTH, 3)) for combine in ("add", "maximum")))
    b.keep("softmax", b.softmax(b.x(2, LENGTH)))
    b.keep(
        "norm", b.norm(b.x(2, 12, 8, 5), (1, 2)), b.norm(b.x(2, 96, 3, 4), (1, 3)), b.norm(b.x(2, 97), centres=False)
    )
    graph = b.finish(b.outputs)

    spread = rows._in_pieces(graph, lambda _: chunk)
    assert sum(isinstance(node.op, ops.Merge) for node in spread.nodes) >= 10
    plan = plan_of(spread, Precision.FP32)
    for length in (5, 100, 257):
        feeds = b.feeds({"length": length})
        for results in (interpret(spread, feeds), execute(plan, spread, feeds)):
            for name, expected in interpret(graph, feeds).items():
                assert_close(results[name], expected, f"{name} at {length}")


def test_long_rows_spread_over_the_gpu():
    b = Layers(SINGLE)
    b.keep(
        "best", b.add(ops.Sort(0, 70, True), b.tensor(SINGLE, 90001, make=lambda n: b.random.integers(-999, 999, n)))
    )
    x = b.tensor(SINGLE, 9001, make=with_specials(b))
    b.keep("sorted", order := b.add(ops.Sort(0, 9001, False), x), b.take(x, order, 0))
    b.keep("scan", b.add(ops.Scan("add", 0), b.tensor(DType.INT32, 70001)))
    program = b.check()
    if not backend_for().is_host:
        assert "select" in templates_of(program) and any("merge" in x.name for x in program.plan.kernels)
        assert sum(launch.usual.time_us for launch in program.launches) < 45


def test_a_large_mean_does_not_cancel_a_spread_variance():
    b = Layers(SINGLE)
    b.keep("norm", b.norm(b.tensor(SINGLE, 1, 4096, 4, make=lambda shape: 1000 + b.values(SINGLE, shape)), (1,)))
    graph, feeds = b.finish(b.outputs), b.feeds({})
    spread = rows._in_pieces(graph, lambda _: 256)
    plan = plan_of(spread, Precision.FP32)
    assert len(plan.kernels) == 3

    exact = interpret(graph, feeds)["norm_0"]
    assert np.abs(execute(plan, spread, feeds)["norm_0"] - exact).max() < 2e-2  # Squares of 1000 would leave nothing.


@pytest.mark.parametrize("dtype", [SINGLE, DType.INT64])
def test_selection_breaks_ties_by_position(dtype):
    b = Layers()
    b.keep("ties", b.add(ops.Sort(1, 37, True), b.tensor(dtype, 2, 1500, make=lambda n: b.random.integers(-1, 2, n))))
    b.keep("short", b.add(ops.Sort(0, 5, False), b.tensor(dtype, LENGTH)))
    b.keep("specials", b.add(ops.Sort(0, 150, False), b.tensor(SINGLE, 400, make=with_specials(b))))

    def selecting(_, schedules):
        return next((schedule for schedule in schedules if schedule.template == "select"), schedules[0])

    program = b.check(selecting, [{"length": 5}, {"length": 300}])
    assert backend_for().is_host or set(templates_of(program)) == {"select"}


@pytest.mark.parametrize("height", [4, 16])
def test_sorting_tokens_by_expert_changes_no_result(height):
    b = Layers(SINGLE)
    b.keep("mixture", b.mixture(TOKENS, 12, 10, experts=5, chosen=2))
    graph = b.finish(b.outputs)
    grouped = experts._in_tiles(canonicalise(graph), lambda _: height)
    assert [node.shape[1] for node in grouped.nodes if picked_weights(node)] == [height] * 2
    assert sum(isinstance(node.op, ops.Scatter) for node in grouped.nodes) == 1

    for tokens in (0, 1, 64):
        feeds = b.feeds({"tokens": tokens})
        assert_close(interpret(grouped, feeds)["mixture_0"], interpret(graph, feeds)["mixture_0"], str(tokens))


def grouped_gemms(program):
    return [x.problem for x in program.plan.kernels if isinstance(x.problem, Gemm) and x.problem.is_grouped]


def check_mixtures(dtype, precision, choose):
    b = Layers(dtype)
    b.keep("many", b.mixture(ix.size("tokens", 0, 900, 900), 64, 40, experts=4, chosen=2))
    b.keep("one", b.mixture(1, 24, 16, experts=6, chosen=1))
    program = b.check(choose, [{"tokens": 0}, {"tokens": 70}], precision, level=1)
    assert len(grouped_gemms(program)) == 4


@pytest.mark.parametrize(("dtype", "precision", "seed"), [(HALF, "fp16", 0), (HALF, "fp16", 3), (SINGLE, "fp32", 0)])
def test_grouped_gemms(dtype, precision, seed):
    check_mixtures(dtype, precision, sampling(seed) if seed else None)


def test_grouped_gemms_on_a_cpu(monkeypatch):
    use_cpu("cpu", monkeypatch)
    check_mixtures(SINGLE, "fp32", None)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda b, x, w: b.matmul(w, b.unsqueeze(x, [1, 3])),  # The weights on the left.
        lambda b, x, w: b.matmul(b.unsqueeze(x, [1]), b.reshape(b.move_axis(w, 1, 2), (200, 256, 512))),  # An einsum.
        lambda b, x, w: b.matmul(b.x(200, 1, 512), b.reshape(w, (200, 512, 256))),  # One that sums over the picks too.
    ],
)
def test_no_spelling_copies_an_expert_for_each_token(multiply):
    b = Layers()
    b.keep("y", multiply(b, b.x(200, 256), b.take(b.scaled(4, 256, 256, depth=256), b.picks(4, 200, 2), 0)))
    graph, feeds = b.finish(b.outputs), b.feeds({})
    program = lower_for(graph, Options(level=1))
    assert len(grouped_gemms(program)) == 1 and program.plan.arena.bytes < 1e6
    assert_close(interpret(program.graph, feeds)["y_0"], interpret(graph, feeds)["y_0"], "y")


def test_the_search_leaves_picked_products_whole():
    b = Layers(SINGLE)
    b.keep("mixture", b.mixture(512, 256, 512, experts=4, chosen=2))
    graph = canonicalise(b.finish(b.outputs))
    assert sum(picked_weights(node) is not None for node in graph.nodes) == 2
    assert not [node for node, _ in cut(graph) if picked_weights(node)]


def test_a_slow_kernel_is_named(tmp_path):
    text = "slow (float[1, 60000] x) => (float[1, 60000] y) { y, places = TopK(x, k) }"
    model = save_model(tmp_path / "model.onnx", text, k=np.array([60000]))
    warnings = mlcc("compile", model, "-t", "cpu", "-o", tmp_path / "build").stderr
    assert re.search(r"the kernel sort\w* is slow: .* of a run, .* It computes 'y'", warnings)
    assert not list(describe_cliffs(mlcc_json("inspect", model, "-t", "sm_90")))
