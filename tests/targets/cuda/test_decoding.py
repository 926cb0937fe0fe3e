"""The GEMV and flash-decoding templates, each under schedules drawn at random."""

import random

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from mlcc.options import Options, Precision
from tests.support.backends import BACKEND, lower_for, schedules_for
from tests.support.decoders import Layers, normal_feeds
from tests.support.execution import load_graph, relative_error, run_model
from tests.support.plans import plan_of
from tests.support.products import spill_bytes

TEMPLATES = ("stream", "decode_attention")
TOLERANCES = {"fp16": 3e-3, "bf16": 3e-2, "tf32": 3e-3, "fp32": 1e-5}
ROWS, QUERIES, PAST = ix.size("rows", 0, 5, 11), ix.size("queries", 1, 2, 3), ix.size("past", 0, 150, 400)
SIZES = ({"rows": 0, "queries": 1, "past": 0}, {"rows": 9, "queries": 3, "past": 301})


def sampler(seed):
    generator = random.Random(seed)

    def choose(problem, schedules):
        own = [schedule for schedule in schedules if schedule.template in TEMPLATES]
        return generator.choice(own or schedules[:1])

    return choose


def check(graph, precision, target="sm_90", *, seed=0, feeds_for=normal_feeds):
    model, program = load_graph(graph, precision=precision, target=target, level=1, choose=sampler(seed))
    with model:
        for sizes in SIZES if graph.sizes else SIZES[:1]:
            feeds = feeds_for(graph, sizes)
            actual = run_model(model, feeds)
            for name, expected in interpret(graph, feeds).items():
                assert relative_error(actual[name], expected) < TOLERANCES[precision], (name, sizes)
    return program.launches


def templates_of(launches):
    return [launch.usual.schedule.template for launch in launches]


@pytest.mark.parametrize(
    ("precision", "target"), [("fp16", "sm_90"), ("bf16", "sm_86"), ("tf32", "sm_90"), ("fp32", "sm_90")]
)
def test_gemvs(precision, target):
    n = Layers()
    outputs = {
        "deeper than a ring": n.linear(n.rms_norm(n.input(1, 9000)), 12),
        "several rounds": n.b.call("add", n.linear(n.input(16, 40), 1100), n.weights(1100)),
        "ragged": n.b.call("add", n.gated(n.layer_norm(n.input(ROWS, 203)), 75), n.input(ROWS, 75)),
        "softmax": n.linear(n.b.softmax(n.input(3, 130)), 9),
    }
    launches = check(n.b.finish(outputs), precision, target)
    assert templates_of(launches) == ["stream"] * 4
    assert sum(launch.kernel.problem.is_plain for launch in launches) == 1  # The others absorb a norm or a softmax.


@pytest.mark.parametrize(("precision", "target", "seed"), [("fp32", "sm_90", 1), ("fp16", "sm_80", 2)])
def test_attention(precision, target, seed):
    n = Layers()

    def cache(head):
        return n.b.concat([n.input(2, 2, PAST, head), n.b.call("tanh", n.input(2, 2, QUERIES, head))], 2)

    outputs = {
        "grouped": n.attend(n.input(2, 6, QUERIES, 24), cache(24), cache(40), n.input(2, 1, QUERIES, PAST + QUERIES)),
        "perhaps no keys": n.attend(n.input(1, 2, 1, 256), n.input(1, 1, PAST, 256), n.input(1, 1, PAST, 8)),
    }
    assert templates_of(check(n.b.finish(outputs), precision, target, seed=seed)) == ["decode_attention"] * 2


def test_attention_with_masked_keys():
    n = Layers()
    inputs = n.input(1, 5, 1, 16), n.input(1, 5, 200, 16), n.input(1, 5, 200, 16), n.input(1, 5, 1, 200)

    def masked(graph, sizes):
        feeds = normal_feeds(graph, sizes)
        mask = feeds["x3"][0, :, 0]
        mask[0, :190], mask[1], mask[2, 7], mask[3, 20:] = -np.inf, -np.inf, np.nan, np.finfo(np.float32).min
        return feeds

    outputs = {str(zero): n.attend(*inputs, zero_nan_weights=zero) for zero in (False, True)}
    check(n.b.finish(outputs), "tf32", feeds_for=masked)


def test_a_decoder_with_a_growing_cache():
    graph = Layers(DType.FLOAT16).decoder(2, 64, 96, 4, 2, PAST, 50, whole_caches=True)
    assert len(check(graph, "fp16")) == 12


@pytest.mark.parametrize("batches", [1, 2])
def test_no_estimate_for_one_row_is_faster_than_memory(batches):
    n = Layers(DType.FLOAT16)
    weights = n.b.constant(np.zeros((batches, 2048, 8192 // batches), np.float16))
    graph = n.b.finish({"y": n.b.matmul(n.input(batches, 1, 2048), weights)})
    (kernel,) = plan_of(graph).kernels
    (fastest, time_us), *_ = schedules_for(kernel.problem).items()
    assert time_us > weights.type.bytes / (BACKEND.memory_gb_per_s * 1e3)
    assert (fastest.template == "stream") == (batches == 1)


def test_a_decoder_compiles_without_spills():
    graph = Layers().decoder(1, 512, 1024, 8, 2, 511, 50)
    launches = lower_for(graph, Options(precision=Precision.FP16, level=1)).launches
    own = [launch for launch in launches if launch.usual.schedule.template in TEMPLATES]
    assert spill_bytes(own, BACKEND) == [0] * 6
