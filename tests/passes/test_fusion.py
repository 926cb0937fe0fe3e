import pytest

from mlcc.ir import index as ix
from mlcc.ir import interpret, ops
from mlcc.ir import scalar as sc
from mlcc.options import Precision
from mlcc.problems import Access, AttentionProblem, Gemm, LoopNest, RowNest, Strided
from tests.support.decoders import Layers, normal_feeds
from tests.support.execution import relative_error
from tests.support.plans import execute, plan_of

GEMM, FUSED_GEMM = "plain GEMM", "GEMM with a norm as its prologue, or several right operands"
ATTENTION, DECODING = "attention on operands in memory", "attention with prologues"


@pytest.fixture
def n():
    return Layers()


def kernels_of(graph, precision=Precision.TF32, level=1):
    """The plan's kernels, once they are seen to compute the graph."""
    plan, feeds = plan_of(graph, precision, level), normal_feeds(graph)
    actual = execute(plan, graph, feeds)
    for name, expected in interpret(graph, feeds).items():
        assert relative_error(actual[name], expected) < (1e-2 if precision is Precision.FP16 else 1e-5), name
    return plan.kernels


def kind_of(problem):
    if isinstance(problem, Gemm):
        return GEMM if problem.is_plain else FUSED_GEMM
    if isinstance(problem, AttentionProblem):
        return ATTENTION if problem.layouts else DECODING
    return type(problem)


def kinds(kernels):
    return [kind_of(kernel.problem) for kernel in kernels]


def relu(n, x):
    return n.b.map(lambda value: sc.call("maximum", value, 0), x)


def test_bias_activation_residual_and_transpose_are_an_epilogue(n):
    y = n.b.map(
        lambda a, b, c: sc.call("tanh", a + b) + c, n.linear(n.input(40, 32), 24), n.weights(24), n.input(40, 24)
    )
    assert kinds(kernels_of(n.b.finish({"y": n.b.transpose(y, [1, 0])}))) == [GEMM]


def test_without_fusion_every_node_is_a_kernel(n):
    graph = n.b.finish({"y": n.gated(n.rms_norm(n.input(1, 32)), 24)})
    assert len(kernels_of(graph, level=0)) == graph.operation_count


@pytest.mark.parametrize("norm", [Layers.rms_norm, Layers.layer_norm, lambda n, x: n.b.softmax(x)])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (1, [FUSED_GEMM]),
        (16, [FUSED_GEMM]),
        (17, [RowNest, GEMM]),
        (ix.size("rows", 1, 1, 17), [RowNest, GEMM]),
    ],
)
def test_a_norm_is_one_kernel_or_the_prologue_of_a_few_rows(n, norm, rows, expected):
    x = relu(n, n.input(rows, 48))
    assert kinds(kernels_of(n.b.finish({"y": n.linear(norm(n, x), 24)}))) == expected


def test_a_norm_that_others_read_is_computed_once(n):
    normed = n.layer_norm(n.input(1, 32))
    assert kinds(kernels_of(n.b.finish({"y": n.b.call("add", n.linear(normed, 32), normed)}))) == [RowNest, GEMM]


@pytest.mark.parametrize("keeps_shape", [False, True])
def test_reductions_across_rows_are_no_prologue(n, keeps_shape):
    x = n.input(8, 8)
    reduced = n.b.softmax(x, [0]) if keeps_shape else n.b.reduce("maximum", x, [0])
    assert kinds(kernels_of(n.b.finish({"y": n.linear(reduced, 24)}))) == [RowNest, GEMM]


@pytest.mark.parametrize(("rows", "expected"), [(2, [GEMM]), (40, [LoopNest, GEMM])])
def test_a_formula_is_the_prologue_of_a_few_rows(n, rows, expected):
    x = n.b.map(lambda a, b: sc.call("tanh", a) * b, n.input(rows, 32), n.input(rows, 32))
    assert kinds(kernels_of(n.b.finish({"y": n.linear(x, 24)}))) == expected


@pytest.mark.parametrize(("rows", "expected"), [(3, [FUSED_GEMM]), (40, [GEMM, GEMM])])
def test_gated_products_of_a_few_rows_are_one_kernel(n, rows, expected):
    assert kinds(kernels_of(n.b.finish({"y": n.gated(n.input(rows, 32), 24)}))) == expected


def test_parts_of_a_concatenation_are_written_in_place(n):
    parts = [n.linear(n.input(40, 32), columns) for columns in (16, 24)]
    first, second, last = kernels_of(n.b.finish({"y": n.linear(n.b.concat(parts, -1), 8)}))
    assert first.accessed(Access.WRITE) == second.accessed(Access.WRITE) == last.accessed(Access.READ)


def test_an_unaligned_operand_gets_a_padded_pitch(n):
    _, last = kernels_of(n.b.finish({"y": n.linear(relu(n, n.linear(n.input(40, 32), 21)), 8)}))
    assert last.problem.left.layout == Strided(0, 0, 24, 1)


@pytest.mark.parametrize(("rows", "expected"), [(40, [False, True, False]), (1, [False] * 3)])
def test_branches_overlap_in_pairs_unless_they_release_on_entry(n, rows, expected):
    kernels = kernels_of(n.b.finish({name: n.linear(n.input(rows, 32), 16) for name in "abc"}))
    assert [kernel.overlaps_previous for kernel in kernels] == expected


def test_a_window_is_a_loop_with_its_neighbours(n):
    pooled = n.b.add(ops.Pool("maximum", (ops.Window(2, 2),)), relu(n, n.input(1, 12, 8)))
    assert kinds(kernels_of(n.b.finish({"y": n.b.call("tanh", pooled)}))) == [LoopNest]


def test_attention_for_many_queries_reads_its_operands_from_memory(n):
    keys = n.b.concat([n.input(1, 2, 9, 16), n.input(1, 2, 5, 16)], 2)
    y = n.attend(n.input(1, 2, 5, 16), keys, n.input(1, 2, 14, 16))
    assert kinds(kernels_of(n.b.finish({"y": y}))) == [LoopNest, ATTENTION]


def test_angles_that_many_layers_share_are_computed_once(n):
    kernels = kernels_of(n.decoder(9, 16, 24, 2, 1, 3, 50))
    loops = [len(kernel.problem.stores) for kernel in kernels if isinstance(kernel.problem, LoopNest)]
    assert (len(kernels), loops) == (9 * 5 + 4, [2, 16, 2])


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.FP32])
@pytest.mark.parametrize(("past", "whole_caches"), [(9, False), (ix.size("past", 0, 9, 99), True)])
def test_a_decoder_takes_five_launches_a_layer(n, precision, past, whole_caches):
    kernels = kernels_of(n.decoder(2, 64, 96, 8, 2, past, 50, whole_caches=whole_caches), precision)
    layer = [FUSED_GEMM, DECODING, GEMM, FUSED_GEMM, GEMM]
    assert kinds(kernels) == [*layer, *layer, FUSED_GEMM, LoopNest]
    assert len(kernels[-1].problem.stores) == 4
