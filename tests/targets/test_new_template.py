"""A template that is written here, and nowhere else, gets to shape fusion and to run."""

from dataclasses import replace

import numpy as np

from mlcc.ir import Builder, DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from mlcc.plan.absorption import Absorption, Prologue
from mlcc.problems import Gemm, LoopNest, extent_of
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.loop_nest import LoopNestTemplate
from tests.support.backends import lower_for
from tests.support.execution import backend_for, load_executable, relative_error, run_model


class ToyGemm(CudaTemplate):
    """One thread for each result. It offers to take a whole norm, and up to three products of it."""

    name = "toy"
    solves = Gemm

    def absorbs(self, node, format):
        if isinstance(node.op, ops.MatMul):
            return Absorption(format, (Prologue(reduces_rows=True), Prologue()), alignment=16, most_products=3)
        return None

    def candidates(self, problem, sizes):
        return [{"threads": 64}]

    def estimate(self, problem, knobs, sizes):
        return 1000.0

    def generate(self, problem, knobs):
        def dot(right):
            term = problem.left.element * right.element
            at = lambda index: sc.substitute(term, ix.bind([problem.depth], index))  # noqa: E731
            return sc.reduction("add", [extent_of(problem.depth)], at)

        sums = [dot(right) for right in problem.rights]
        stores = tuple(replace(store, value=sc.apply(store.value, sums)) for store in problem.stores)
        nest = LoopNest(problem.slots, stores, problem.exact, problem.variables())
        return LoopNestTemplate(self.target).generate(nest, knobs)


def softmax_into_three_products(rows=40):
    b, random = Builder(), np.random.default_rng(0)
    normed = b.softmax(b.input("x", DType.FLOAT32, (rows, 24)))
    gate, up, skip = (b.matmul(normed, b.constant(random.standard_normal((24, 16), np.float32))) for _ in range(3))
    return b.finish({"y": b.call("add", b.call("multiply", gate, up), skip)})


def templates_of(program):
    return [launch.usual.schedule.template for launch in program.launches]


def test_fusion_takes_a_new_templates_offer():
    graph, options = softmax_into_three_products(), Options(Precision.FP32, level=1)
    plain = backend_for()
    assert len(lower_for(graph, options, plain).launches) > 1

    extended = replace(plain, template_types=(*plain.template_types, ToyGemm))
    program = lower_for(graph, options, extended)
    assert templates_of(program) == ["toy"]

    feeds = {"x": np.random.default_rng(1).standard_normal((40, 24), np.float32)}
    with load_executable(program, extended) as model:
        assert relative_error(run_model(model, feeds)["y"], interpret(graph, feeds)["y"]) < 1e-5


def test_fusion_pulls_in_no_norm_without_a_template_that_offers_to():
    graph, options = softmax_into_three_products(rows=2), Options(Precision.FP32, level=1)
    plain = backend_for()
    assert "row_nest" not in templates_of(lower_for(graph, options, plain))

    without_gemv = replace(plain, template_types=tuple(kind for kind in plain.template_types if kind.name != "stream"))
    assert templates_of(lower_for(graph, options, without_gemv))[0] == "row_nest"
