"""A megakernel gives the right answer in any order, and never hangs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from mlcc.errors import DeviceError
from mlcc.ir import interpret, ops
from mlcc.options import Precision
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.megakernel.host import name_megakernel
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from tests.support.decoders import Layers, normal_feeds
from tests.support.execution import relative_error
from tests.support.megakernels import (
    encoder,
    load_megakernel,
    lower_megakernel,
    most_eager,
    shuffle,
    small_backend,
    with_multiprocessors,
    worst_error,
)
from tests.support.nests import preferring

GRAPH, TOLERANCE = encoder(), 1e-2


def feeds_number(number):
    """Each run has other inputs, so that what an earlier one left in memory is wrong."""
    return {name: np.roll(array, number) for name, array in normal_feeds(GRAPH).items()}


@pytest.fixture(scope="module")
def program():
    return lower_megakernel(GRAPH, small_backend(), Precision.TF32)


def test_repeated_runs_in_shuffled_orders(program):
    with load_megakernel(program, small_backend()) as model:
        for seed in range(4):
            shuffle(model, seed)
            assert worst_error(model, GRAPH, feeds_number(seed)) < TOLERANCE
        assert not model.is_emulated or model.counters()["launches"] == 1


def test_two_contexts_at_once(program):
    def errors(first, count):
        with model.context() as context:
            for feeds in map(feeds_number, range(first, first + count)):
                yield relative_error(context.run(["logits"], feeds)[0], interpret(GRAPH, feeds)["logits"])

    with load_megakernel(program, small_backend()) as model, ThreadPoolExecutor(2) as pool:
        assert max(pool.map(max, [errors(0, 2), errors(10, 3)])) < TOLERANCE


def test_enqueued_runs_keep_their_own_pointers(program):
    with load_megakernel(program, small_backend()) as model, model.context() as context:
        runs = []
        for feeds in map(feeds_number, range(2)):
            expected = interpret(GRAPH, feeds)
            inputs = {name: context.to_device(array) for name, array in feeds.items()}
            runs.append((inputs, {name: context.to_device(0 * array) for name, array in expected.items()}, expected))
        for inputs, outputs, _ in runs:
            context.enqueue(inputs, outputs)
        for _, outputs, expected in runs:
            assert relative_error(outputs["logits"].get(), expected["logits"]) < TOLERANCE


def test_a_card_with_fewer_multiprocessors(program):
    with load_megakernel(program, with_multiprocessors(small_backend(), 5), emulate=True) as model:
        assert worst_error(model, GRAPH, feeds_number(0)) < TOLERANCE


@pytest.mark.parametrize("backwards", [False, True])
def test_the_waits_alone_order_the_tasks(program, backwards):
    with load_megakernel(program, small_backend(), most_eager(program.megakernel, backwards=backwards)) as model:
        assert worst_error(model, GRAPH, feeds_number(0)) < TOLERANCE


def test_one_dependency_removed_makes_the_result_wrong(program):
    """The task has a queue to itself, so nothing but its wait holds it back."""
    tasks, spare = list(program.megakernel.tasks), program.megakernel.queues - 1
    victim = next(number for number, task in enumerate(tasks) if task.launch == 3 and len(task.waits) == 1)
    tasks = [replace(task, queue=task.queue % spare) for task in tasks]
    for waits in (tasks[victim].waits, ()):
        tasks[victim] = replace(tasks[victim], queue=spare, waits=waits)
        megakernel = replace(program.megakernel, tasks=tuple(tasks))
        with load_megakernel(program, small_backend(), megakernel, emulate=True) as model:
            assert (worst_error(model, GRAPH, feeds_number(0)) < TOLERANCE) == bool(waits)


def test_a_wait_that_cannot_end_is_an_error(program):
    first, *rest = program.megakernel.tasks
    stuck = replace(program.megakernel, tasks=(replace(first, waits=(first.signal,)), *rest), patience=3000)
    with load_megakernel(program, small_backend(), stuck) as model:
        for _ in range(2):
            with pytest.raises(DeviceError, match="gave up waiting"):
                model.run(None, feeds_number(0))


def test_a_run_that_gave_up_does_not_spoil_the_next():
    """A top-k sorts its buffer far more often for rising values than for falling ones, and is waited for so long."""
    m, backend = Layers(), small_backend()
    top = m.b.add(ops.Sort(0, 10, True), m.input(4096))
    graph = m.b.finish({"y": m.b.call("negate", top)})
    program = lower_megakernel(graph, backend, Precision.FP32, 0, preferring(capacity=64, threads=128))
    rising = np.arange(4096, dtype=np.float32)
    with load_megakernel(program, backend, replace(program.megakernel, patience=20), emulate=True) as model:
        for shift in (1, 2):
            with pytest.raises(DeviceError, match="gave up waiting"):
                model.run(None, {"x0": rising})
            assert worst_error(model, graph, {"x0": np.roll(-rising, shift)}) == 0


@pytest.mark.parametrize("name", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_it_neither_spills_nor_serialises_wgmma(name):
    backend = find_backend(name)
    program = lower_megakernel(encoder(layers=1), backend)
    source = name_megakernel(program.plan, program.launches).source
    [kernel] = compile_kernels([source], backend.architecture)
    assert (kernel.spill_bytes, kernel.remarks) == (0, ())
