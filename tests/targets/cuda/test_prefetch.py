from dataclasses import replace

import numpy as np

from mlcc.ir import Builder, DType, interpret
from mlcc.ir import scalar as sc
from mlcc.targets import gpus
from mlcc.targets.cuda.host.prefetch import LAUNCHES_AHEAD, plan_prefetches
from tests.support.execution import relative_error, run_graph
from tests.support.plans import plan_of

SMALL_CACHE = replace(gpus.DEFAULT_TARGET, l2_bytes=2 << 20)


def layers(rows):
    b, generator = Builder(), np.random.default_rng(0)
    x = b.input("x", DType.FLOAT16, (rows, 256))
    for _ in range(6):
        weights = b.constant(generator.standard_normal((256, 256)) / 16, DType.FLOAT16)
        x = b.map(lambda value: sc.call("maximum", value, 0), b.matmul(x, weights))
    return b.finish({"y": x})


def test_each_gemm_is_prefetched_by_an_earlier_launch():
    prefetches = plan_prefetches(plan_of(layers(32)).kernels, SMALL_CACHE)
    assert prefetches == {early: (early + LAUNCHES_AHEAD, 1) for early in range(6 - LAUNCHES_AHEAD)}


def test_nothing_is_prefetched_that_is_in_the_cache_anyway_or_would_not_stay_there():
    assert plan_prefetches(plan_of(layers(32)).kernels, gpus.DEFAULT_TARGET) == {}
    assert plan_prefetches(plan_of(layers(4096)).kernels, SMALL_CACHE) == {}


def test_prefetches_stay_inside_the_weights(monkeypatch):
    """The strict emulator checks their bounds."""
    monkeypatch.setitem(gpus.TARGETS, "sm_90", SMALL_CACHE)
    graph, feeds = layers(32), {"x": np.ones((32, 256), np.float16)}
    assert relative_error(run_graph(graph, feeds)["y"], interpret(graph, feeds)["y"]) < 3e-3
