"""Both attention templates on the strict emulator, against the interpreter."""

import itertools
import random

import numpy as np
import pytest

from mlcc.ir import Builder, DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import AttentionProblem
from tests.support.attention_cases import KINDS, AttentionGraph
from tests.support.execution import backend_for, load_graph, run_graph, run_model

TEMPLATES = ["wgmma_attention", "mma_attention"]
# Weights and results are each rounded once: to 11 bits, or to bfloat16's 8.
TOLERANCES = {DType.FLOAT16: 2e-3, DType.FLOAT32: 1e-3, DType.BFLOAT16: 1.6e-2}


def choosing(template, *wishes):
    """Gives each attention, in turn, the next of the wishes for knobs, and otherwise any schedule of the template."""
    if template == "wgmma_attention" and not backend_for().architecture.has_wgmma:
        pytest.skip("this GPU has no wgmma")
    generator, coming = random.Random(0), itertools.cycle(wishes or [{}])

    def choose(problem, schedules):
        if not isinstance(problem, AttentionProblem):
            return schedules[0]
        own = [schedule for schedule in schedules if schedule.template == template]
        wish = next(coming).items()
        return generator.choice([schedule for schedule in own if wish <= schedule.knobs.items()] or own)

    return choose


def check(cases, choose, sizes=({},), target="sm_90"):
    graph = cases.finish()
    model, program = load_graph(graph, choose=choose, target=target)
    assert sum(isinstance(kernel.problem, AttentionProblem) for kernel in program.plan.kernels) == len(cases.outputs)
    with model:
        for given in sizes:
            feeds = cases.feeds(given)
            actual, tolerance = run_model(model, feeds), TOLERANCES[cases.dtype]
            for name, expected in interpret(graph, feeds).items():
                pair = (values.astype(np.float32) for values in (actual[name], expected))
                np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, err_msg=f"{name} at {given}")


@pytest.mark.parametrize(("template", "dtype"), [("wgmma_attention", DType.FLOAT16), ("mma_attention", DType.FLOAT32)])
def test_every_kind_of_score(template, dtype):
    cases = AttentionGraph(dtype)
    for kind in KINDS:
        cases.add(kind, kind, queries=131, keys=197, head=32)
    check(cases, choosing(template, {"tile_n": 64, "depth_groups": 1}, {"tile_n": 64, "depth_groups": 2}, {}))


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16])
def test_wgmma_head_sizes_and_grouped_keys(dtype):
    cases = AttentionGraph(dtype)
    cases.add("wide", "causal_padded", head=128, heads=4, key_heads=2)
    cases.add("uneven", "bias", head=72, value_head=40, heads=3, key_heads=1, queries=5)
    cases.add("one_key", "plain", head=8, value_head=88, keys=1)
    check(cases, choosing("wgmma_attention"))


@pytest.mark.parametrize(
    ("dtype", "target"), [(DType.FLOAT16, "sm_80"), (DType.BFLOAT16, "sm_120"), (DType.FLOAT32, "sm_86")]
)
def test_mma_head_sizes_and_grouped_keys(dtype, target):
    cases = AttentionGraph(dtype)
    cases.add("wide", "causal_padded", head=256, heads=4, key_heads=2, queries=40, keys=50)
    cases.add("uneven", "bias", head=24, value_head=40, heads=3, key_heads=1, queries=5)
    check(cases, choosing("mma_attention"), target=target)


@pytest.mark.parametrize("template", TEMPLATES)
def test_variable_lengths(template):
    queries, keys = ix.size("queries", 1, 200, 700), ix.size("keys", 0, 300, 700)
    cases = AttentionGraph(DType.FLOAT16)
    for kind in ("causal_padded", "window_padded", "causal_bias", "padding_nan"):
        cases.add(kind, kind, queries=queries, keys=keys, head=16)
    lengths = (3, 0), (1, 1), (1, 257), (130, 64), (200, 661)
    sizes = [{"queries": rows, "keys": columns} for rows, columns in lengths]
    wishes = (
        {"depth_groups": 2, "stages": 2},
        {"tile_m": 128, "stages": 2},
        {"depth_groups": 1, "stages": 4},
        {"depth_groups": 2},
    )
    check(cases, choosing(template, *wishes), sizes)


@pytest.mark.parametrize("template", TEMPLATES)
def test_masked_blocks_are_skipped_unless_a_row_needs_them(template):
    cases = AttentionGraph(DType.FLOAT16)
    cases.add("result", "causal_unpadded", queries=256, keys=256)
    feeds = cases.feeds()
    mask = next(values for values in feeds.values() if values.dtype == np.int64)
    model, _ = load_graph(cases.finish(), choose=choosing(template, {"tile_m": 64, "tile_n": 64}), emulate=True)

    def visited_blocks():
        run_model(model, feeds)
        return model.counters()["tensor_core_macs"] / (2 * 64**3)

    with model:
        assert visited_blocks() == 2 * (1 + 2 + 3 + 4)
        mask[0, ..., :5] = 0  # The first five queries have no key, so their tile attends to all four blocks.
        assert visited_blocks() == 2 * (1 + 2 + 3 + 4) + 3


def test_tf32_operands_are_rounded_to_nearest():
    builder = Builder()
    q, k, v = (builder.input(name, DType.FLOAT32, (1, 8 if name == "q" else 2, 8)) for name in "qkv")
    graph = builder.finish({"y": builder.add(ops.Attention(sc.argument(0, DType.FLOAT32)), q, k, v)})
    almost_one, first = np.float32(1 - 2**-13), np.eye(2, 8, dtype=np.float32)[:1]  # Truncated, it is 1 - 2**-11.
    queries = np.array([[[almost_one, 1] + [0] * 6] * 8], np.float32) * 32
    keys = (np.stack([first * almost_one, np.roll(first, 1)], axis=1) * 32).astype(np.float32)
    values = np.array([[[almost_one] * 8, [3] * 8]], np.float32)
    np.testing.assert_allclose(run_graph(graph, {"q": queries, "k": keys, "v": values})["y"], 2, rtol=1e-4)
