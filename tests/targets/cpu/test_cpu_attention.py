"""Both attention kernels, against the interpreter."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from tests.support.attention_cases import KINDS, AttentionGraph
from tests.support.cpus import NARROW, WIDE, on_cpus
from tests.support.execution import load_graph, run_model
from tests.support.products import best_of

USUAL_KINDS = ["padding_nan", "padding_zeros", "causal_padded", "window", "bias"]
EVERY_KIND = pytest.param(list(KINDS), marks=pytest.mark.slow)
TOLERANCES = {DType.FLOAT32: 1e-3, DType.FLOAT16: 4e-3}  # A sharp softmax magnifies the rounding of its scores.


def check(cases, template, sizes=({},)):
    graph = cases.finish()
    model, program = load_graph(graph, choose=best_of(template))
    assert sum(launch.usual.schedule.template == template for launch in program.launches) == len(cases.outputs)
    with model:
        for given in sizes:
            feeds, tolerance = cases.feeds(given), TOLERANCES[cases.dtype]
            found = run_model(model, feeds)
            for name, expected in interpret(graph, feeds).items():
                pair = (values.astype(np.float32) for values in (found[name], expected))
                np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, err_msg=f"{name} at {given}")


@on_cpus(WIDE)
@pytest.mark.parametrize("kinds", [USUAL_KINDS, EVERY_KIND])
def test_every_kind_of_score(kinds):
    cases = AttentionGraph(DType.FLOAT32)
    for kind in kinds:
        cases.add(kind, kind, queries=131, keys=197, head=32)
    check(cases, "flash_attention")


@on_cpus(NARROW)
@pytest.mark.parametrize("template", ["flash_attention", "decode_attention"])
@pytest.mark.parametrize("dtype", [DType.FLOAT16, pytest.param(DType.FLOAT32, marks=pytest.mark.slow)])
def test_odd_heads_grouped_keys_and_variable_lengths(template, dtype):
    cases, queries, keys = AttentionGraph(dtype), ix.size("m", 1, 40, 90), ix.size("n", 1, 100, 300)
    cases.add("grouped", "causal_padded_zeros", queries=queries, keys=keys, head=22, value_head=7, heads=4, key_heads=2)
    cases.add("one query", "padding", queries=1, keys=keys, head=80, heads=6, key_heads=2)
    check(cases, template, [{"m": 1, "n": 1}, {"m": 3, "n": 129}, {"m": 77, "n": 290}])
