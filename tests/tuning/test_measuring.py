"""The measuring process and its library, on the emulator, with right candidates and with sabotaged ones."""

import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mlcc.errors import DeviceError
from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.options import Options, Precision
from mlcc.problems import AttentionProblem, Gemm, RecurrenceProblem, RowNest, ScanProblem, ScatterProblem, SortProblem
from mlcc.runtime import has_gpu
from mlcc.schedules.ranking import estimates
from mlcc.targets.measuring import Status
from mlcc.tuning.measuring.runner import LocalRunner
from mlcc.tuning.measuring.trials import Trials
from mlcc.tuning.workload import Workload
from tests.support import execution
from tests.support.backends import BACKEND, lower_for
from tests.support.layers import Layers
from tests.support.nests import Bench
from tests.support.products import same
from tests.support.recurrences import one_stage
from tests.support.tuning import Sabotaged, layers, tuned, workload_of

HALF, SINGLE = DType.FLOAT16, DType.FLOAT32


def trials_of(launch, codes, build):
    return Trials(launch, BACKEND, True, tuple(codes), (1.0,) * len(codes), build)


def scaling(factor):
    b = Bench()
    b.keep("y", b.map(lambda x: x * factor, b.tensor(SINGLE, 70, 333)))
    launch = workload_of(b.finish(b.outputs)).launches[0]
    return launch, BACKEND.generate(launch.task.problem, next(iter(estimates(launch.task, BACKEND))))


@pytest.mark.slow
def test_a_wrong_crashing_or_hanging_candidate_costs_only_itself():
    (launch, right), (_, wrong) = scaling(3.0), scaling(3.3)
    statements = ["if (blockIdx.x == 1) return;", "__builtin_trap();", "for (volatile int spin = 1; spin;) {}"]
    codes = [wrong, *(Sabotaged.of(right, statement) for statement in statements), right]
    with closing(LocalRunner(BACKEND, emulated=True, candidate_seconds=2)) as runner:
        measurements = list(runner.measure(trials_of(launch, codes, BACKEND.builder(emulated=True).build(codes))))
    assert [measurement.status for measurement in measurements] == ["wrong", "wrong", "failed", "failed", "predicted"]
    for measurement, cause in zip(measurements, ["are off", "not written", "ended", "did not finish", ""], strict=True):
        assert cause in measurement.detail


@pytest.fixture(scope="module")
def ragged_launches():
    """Something for every template."""
    b, length = Bench(), ix.size("length", 1, 37, 90)
    b.keep("product", b.call("tanh", b.matmul(b.tensor(HALF, length + 40, 200), b.weights(HALF, 200, 72))))
    b.keep("double", b.matmul(b.tensor(SINGLE, 2, 19, 33), b.tensor(SINGLE, 2, 33, 21)))
    stem = ops.Conv((same(3, 2), same(3, 2)), 1)
    b.keep("stem", b.add(stem, b.tensor(HALF, 1, 19, 21, 3), b.weights(HALF, 24, 3, 3, 3), b.weights(HALF, 24)))
    row = b.tensor(HALF, 3, 136)
    row = b.map(lambda x, total: x * sc.call("rsqrt", total), row, b.reduce("add", b.call("multiply", row, row), [1]))
    gate, value = (b.matmul(row, b.weights(HALF, 136, 40)) for _ in range(2))
    b.keep("gated", b.call("multiply", b.call("sigmoid", gate), value))
    b.keep("vector", b.matmul(b.tensor(HALF, 1, 136), b.weights(HALF, 136, 44)))
    attention = ops.Attention(sc.argument(0, SINGLE) * 0.25)
    for queries in (length + 33, 1):
        b.keep(
            "attention", b.add(attention, b.tensor(HALF, 2, queries, 24), *(b.tensor(HALF, 2, 75, 24) for _ in "kv"))
        )
    b.keep("softmax", b.softmax(b.tensor(SINGLE, 5, 301)))
    b.keep("gather", b.call("exp", b.take(b.weights(SINGLE, 50, 13), b.tensor(DType.INT64, length), 0)))
    b.keep("scan", b.add(ops.Scan("add", 1), b.tensor(SINGLE, 3, 1100)))
    b.keep("sort", b.add(ops.Sort(1, 10, True), b.tensor(SINGLE, 2, 3000)))
    operands = b.tensor(SINGLE, 300, 10), b.tensor(SINGLE, 900, 10), b.tensor(DType.INT64, 900, 1)
    b.keep("scatter", b.add(ops.Scatter((None, 1), "add"), *operands))
    b.keep("search", b.add(ops.Search(), b.tensor(SINGLE, 2, 90), b.tensor(SINGLE, 2, 301)))
    settings = b.constant(0.1, SINGLE), b.constant(40, DType.INT64)
    b.keep("suppress", b.add(ops.Suppress(40), b.tensor(SINGLE, 1, 90, 4), b.tensor(SINGLE, 1, 3, 90), *settings))
    operands = b.weights(HALF, 2, 2, 19, 19), b.tensor(DType.INT32, 5), *(b.tensor(SINGLE, 5, 2, 19) for _ in "hc")
    terms = b.tensor(HALF, length, 5, 2, 19), b.weights(SINGLE, 1, 1, 2, 19)
    b.keep("recurrence", b.add(ops.Recurrence(one_stage(SINGLE), (False, True)), *operands, *terms))
    launches = workload_of(b.finish(b.outputs)).launches
    strict = workload_of(layers(37, (45, 29), dtype=SINGLE), precision="fp32").launches
    return [*launches, *strict, *across_layers()]


def across_layers():
    b = Layers()
    b.keep("depthwise", b.depthwise(b.x(1, 9, 10, 20), 5))
    b.keep("chain", b.inverted_residual(b.x(1, 9, 10, 16), 40, 16))
    b.keep("norm", b.linear(b.norm(b.linear(b.x(37, 24), 64)), 40))
    b.keep("experts", b.expert(b.x(5, 1, 24), b.picks(3, 5, 2), 3, 16))
    b.dtype = SINGLE
    b.keep("winograd", b.conv(b.x(1, 7, 9, 8), 12, 3))
    program = lower_for(b.finish(b.outputs), Options(Precision.FP32, 1, fuse_layers=True))
    return Workload.of("layers", program, BACKEND).launches


@pytest.mark.slow
def test_a_sample_of_every_templates_schedules_is_right(ragged_launches):
    """Each template is tried on the first task that it applies to, and each task on some template."""
    generator, cases, seen = random.Random(0), [], set()
    for launch in ragged_launches:
        schedules = list(estimates(launch.task, BACKEND))
        for name in sorted({schedule.template for schedule in schedules} - seen) or [schedules[0].template]:
            cases.append((launch, generator.choice([schedule for schedule in schedules if schedule.template == name])))
            seen.add(name)
    assert seen == BACKEND.templates.keys() - {"custom"}
    codes = [BACKEND.generate(launch.task.problem, schedule) for launch, schedule in cases]
    build = BACKEND.builder(emulated=True).build(codes)
    for (launch, schedule), code in zip(cases, codes, strict=True):
        _, measurement = trials_of(launch, [code], build).run()
        assert (measurement.status, measurement.detail) == ("predicted", ""), f"{launch.task.description}: {schedule}"


def doubled_scores(problem):
    return replace(problem, score=problem.score * 2.0)


def scaled_stores(problem):
    return replace(problem, stores=tuple(replace(store, value=store.value * 1.1) for store in problem.stores))


# For each kind of problem, how to recognise it, and a mistake that a kernel for it could make.
MISTAKES = {
    "two products": (
        lambda problem: isinstance(problem, Gemm) and len(problem.rights) == 2,
        lambda problem: replace(problem, rights=problem.rights[::-1]),
    ),
    "attention": (lambda problem: isinstance(problem, AttentionProblem) and problem.layouts, doubled_scores),
    "decoding": (lambda problem: isinstance(problem, AttentionProblem) and not problem.layouts, doubled_scores),
    "row nest": (lambda problem: isinstance(problem, RowNest), scaled_stores),
    "scan": (lambda problem: isinstance(problem, ScanProblem), lambda problem: replace(problem, combine="maximum")),
    "sort": (lambda problem: isinstance(problem, SortProblem), lambda problem: replace(problem, descending=False)),
    "scatter": (
        lambda problem: isinstance(problem, ScatterProblem),
        lambda problem: replace(problem, combine="maximum"),
    ),
    "recurrence": (
        lambda problem: isinstance(problem, RecurrenceProblem),
        lambda problem: replace(problem, op=replace(problem.op, backward=(False, False))),
    ),
}


def test_the_check_tells_right_from_wrong_for_each_kind_of_problem(ragged_launches):
    cases = {}
    for kind, (is_of_kind, mistaken) in MISTAKES.items():
        launch = next(launch for launch in ragged_launches if is_of_kind(launch.task.problem))
        problem, schedule = launch.task.problem, next(iter(estimates(launch.task, BACKEND)))
        cases[kind] = launch, [BACKEND.generate(mistaken(problem), schedule), BACKEND.generate(problem, schedule)]
    build = BACKEND.builder(emulated=True).build([code for _, codes in cases.values() for code in codes])

    for kind, (launch, codes) in cases.items():
        _, wrong, right = trials_of(launch, codes, build).run()
        assert (wrong.status, right.status) == (Status.WRONG, Status.PREDICTED), f"{kind}: {right.detail}"
        assert "are off" in wrong.detail, kind


def test_of_one_batch_only_the_kernel_that_spills_or_does_not_compile_is_pruned():
    _, right = scaling(3.0)
    hoard = """float a[300];
  _Pragma("unroll") for (int i = 0; i < 300; ++i) a[i] = ((volatile float*)p.b1)[i];
  _Pragma("unroll") for (int i = 0; i < 300; ++i) ((volatile float*)p.b1)[i] = a[299 - i];"""
    spilling, broken, builder = Sabotaged.of(right, hoard), Sabotaged.of(right, "nonsense;"), BACKEND.builder()
    build = builder.build([spilling, right])
    assert len(set(build.images.values())) == 1 and list(build.faults) == [spilling.digest]
    assert build.faults[spilling.digest][0] is Status.SPILLS
    status, detail = builder.build([right, broken]).faults[broken.digest]
    assert status is Status.FAILED and "nonsense" in detail


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_the_library_for_hardware_loads_and_says_that_there_is_no_gpu():
    with closing(LocalRunner(BACKEND)) as runner, pytest.raises(DeviceError, match=r"no (NVIDIA driver|usable GPU)"):
        runner.card()


@pytest.mark.gpu
def test_tuning_on_hardware_measures_every_trial(tmp_path):
    if execution.gpu_target != BACKEND.target:
        pytest.skip(f"needs {BACKEND.target}")
    with closing(LocalRunner(BACKEND)) as runner:
        session = tuned([workload_of(layers())], tmp_path / "r.jsonl", runner, BACKEND.builder(), trials=5)
    statuses = {record.status for space in session.spaces.values() for record in space.results.values()}
    assert Status.MEASURED in statuses and statuses <= {Status.MEASURED, Status.SPILLS}
    assert session.results[0].measured and np.isfinite(session.results[0].tuned_us)
