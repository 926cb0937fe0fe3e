"""Every template works as a part, and says truly what its tiles cover."""

import random
import re

import pytest

from mlcc.ir import DType, ops
from mlcc.ir.ops import Window
from mlcc.options import Precision
from mlcc.targets.cuda.megakernel.tasks import MOST_WAITS
from mlcc.targets.cuda.toolchain.nvcc import INCLUDE_FOLDER
from tests.support.decoders import Layers, normal_feeds
from tests.support.megakernels import (
    encoder,
    load_megakernel,
    lower_megakernel,
    most_eager,
    small_backend,
    worst_error,
)
from tests.support.random_graphs import random_graph

SETTINGS = [(Precision.FP16, 1, "sm_90"), (Precision.FP32, 0, "sm_90"), (Precision.TF32, 1, "sm_80")]


def seeds(quick, count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(count)]


def check(graph, feeds, precision, level=1, name="sm_90", seed=None):
    """In the planned order and the most eager one. With a `seed`, the schedules are random."""
    generator, backend = random.Random(seed), small_backend(name)
    choose = None if seed is None else lambda _, schedules: generator.choice(schedules)
    program = lower_megakernel(graph, backend, precision, level, choose)
    for megakernel in (program.megakernel, most_eager(program.megakernel, backwards=bool((seed or 0) % 2))):
        with load_megakernel(program, backend, megakernel) as model:
            assert worst_error(model, graph, feeds) < (1e-4 if precision is Precision.FP32 else 1e-2)
    return program


@pytest.mark.parametrize("seed", seeds(3, 60))
def test_random_graphs(seed):
    check(*random_graph(seed, variable=False), *SETTINGS[seed % len(SETTINGS)], seed=seed)


@pytest.mark.parametrize("seed", seeds(1, 9))
def test_encoder(seed):
    graph = encoder(tokens=150, layers=1)
    check(graph, normal_feeds(graph), *SETTINGS[seed % len(SETTINGS)], seed=seed)


@pytest.mark.parametrize("seed", seeds(1, 9))
def test_decoder(seed):
    graph = Layers().decoder(layers=2, width=128, hidden=192, heads=4, kv_heads=2, past=20, vocabulary=100)
    check(graph, normal_feeds(graph), *SETTINGS[seed % len(SETTINGS)], seed=seed)


@pytest.mark.parametrize("seed", seeds(0, 12))
def test_convolutions(seed):
    m = Layers()
    x = m.input(1, 36, 34, 3)
    for filters, stride, groups in ((48, 1, 1), (48, 1, 3), (64, 1, 1), (64, 2, 64), (24, 1, 1)):
        shape = filters, 3, 3, x.shape[-1] // groups
        weights = m.b.constant(m.random.normal(0, (9 * shape[-1]) ** -0.5, shape), DType.FLOAT32)
        x = m.b.add(ops.Conv((Window(3, stride, 1, 1, 1),) * 2, groups), x, weights)
    graph = m.b.finish({"y": x})
    check(graph, normal_feeds(graph), *SETTINGS[seed % len(SETTINGS)], seed=seed)


def test_scans_sorts_and_scatters_beside_larger_blocks():
    m = Layers()
    b, x = m.b, m.input(3, 1100)
    top = b.add(ops.Sort(1, 10, True), x)
    scattered = b.add(ops.Scatter((None, 1), "add"), m.input(1100, 10), b.take_along(x, top, 1), top)
    outputs = {"sums": b.add(ops.Scan("add", 0), scattered), "long": b.softmax(m.input(2, 2304))}
    graph = b.finish({**outputs, "order": b.add(ops.Sort(1, 60, False), m.input(2, 60))})
    program = check(graph, normal_feeds(graph), Precision.FP32)
    assert {"scan", "select", "sort"} <= {launch.usual.schedule.template for launch in program.launches}


def test_a_task_with_more_inputs_than_lanes():
    m = Layers()
    graph = m.b.finish({"y": m.b.concat([m.b.call("abs", m.input(2, 8)) for _ in range(34)], 1)})
    program = check(graph, normal_feeds(graph), Precision.FP32, level=0)
    assert sum(len(task.waits) for task in program.megakernel.tasks) > MOST_WAITS


def test_templates_leave_barriers_to_the_frame():
    """A template that fails this would hang in a megakernel's larger block."""
    frame = {"kernel.cuh", "megakernel.cuh", "persistent.cuh"}  # A part never has the form that reads its grid.
    for path in INCLUDE_FOLDER.rglob("*.cuh"):
        if path.parent.name != "ptx" and path.name not in frame:
            code = re.sub("//.*", "", path.read_text())
            assert not re.search(r"__syncthreads|\b(blockIdx|blockDim|gridDim)\b", code), path
