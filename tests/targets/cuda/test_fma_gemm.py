"""The strict float32 GEMM template."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.options import Precision
from tests.support.execution import relative_error, run_graph
from tests.support.products import Products, best_of, check_exactly, every_kind, large, same, sampler, spills_of


def test_every_kind_of_operand():
    check_exactly(every_kind(DType.FLOAT32), sampler("fma", 0), precision=Precision.FP32)


def test_large_tiles():
    program = check_exactly(large(DType.FLOAT32), best_of("fma"), precision=Precision.FP32)
    assert any(launch.usual.schedule.knobs.get("thread_n") == 8 for launch in program.launches)


def test_operands_keep_all_their_bits():
    p, random = Products(DType.FLOAT32), np.random.default_rng(0)
    p.matmul("y", p.input(70, 300), p.b.constant(random.standard_normal((300, 50), np.float32)))
    graph, feeds = p.finish(), {"x0": random.standard_normal((70, 300), np.float32)}
    outputs = run_graph(graph, feeds, precision=Precision.FP32)
    assert relative_error(outputs["y"], interpret(graph, feeds)["y"]) < 1e-6


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
def test_a_large_convolution_does_not_spill(target):
    p = Products(DType.FLOAT32)
    p.conv("y", p.input(31, 28, 28, 128), 256, [same(3), same(3)])
    p.add_residual("y")
    assert spills_of(p.finish(), "fma", target, Precision.FP32) == [0]
