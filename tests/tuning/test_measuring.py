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
from mlcc.runtime import has_gpu
from mlcc.schedules.ranking import estimates, generate
from mlcc.schedules.records import Status
from mlcc.targets.cuda.catalogue import all_templates
from mlcc.targets.gpus import find_target
from mlcc.tuning.measuring.builder import Builder, EmulatedBuilder, symbol_of
from mlcc.tuning.measuring.rig import LocalRig
from mlcc.tuning.measuring.trials import Trials
from mlcc.tuning.workload import Workload
from tests.support import execution
from tests.support.nests import Bench
from tests.support.products import same
from tests.support.tuning import TARGET, layers, program_of, tuned, workload_of

HALF, SINGLE = DType.FLOAT16, DType.FLOAT32


def trials_of(step, codes, build):
    return Trials(step, TARGET, True, tuple(codes), (1.0,) * len(codes), build)


def sabotaged(code, statement):
    """The kernel runs `statement` first."""
    assert "mlcc::launch_tile<" in code.source
    return replace(code, source=code.source.replace("mlcc::launch_tile<", f"{statement}\n  mlcc::launch_tile<"))


def scaling(factor):
    b = Bench()
    b.keep("y", b.map(lambda x: x * factor, b.tensor(SINGLE, 70, 333)))
    step = workload_of(b.finish(b.outputs)).steps[0]
    return step, generate(step.task.problem, next(iter(estimates(step.task, TARGET))), TARGET)


def test_a_wrong_crashing_or_hanging_candidate_costs_only_itself():
    (step, right), (_, wrong) = scaling(3.0), scaling(3.3)
    statements = ["if (blockIdx.x == 1) return;", "__builtin_trap();", "for (volatile int spin = 1; spin;) {}"]
    codes = [wrong, *(sabotaged(right, statement) for statement in statements), right]
    with closing(LocalRig(TARGET, emulated=True, candidate_seconds=2)) as rig:
        outcomes = list(rig.measure(trials_of(step, codes, EmulatedBuilder(TARGET).build(codes))))
    assert [one.status for one in outcomes] == ["wrong", "wrong", "failed", "failed", "predicted"]
    for outcome, cause in zip(outcomes, ["are off", "not written", "ended", "did not finish", ""], strict=True):
        assert cause in outcome.detail


def ragged_steps():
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
    steps = workload_of(b.finish(b.outputs)).steps
    strict = Workload.of("strict", program_of(layers(37, (45, 29), dtype=SINGLE), precision="fp32")).steps
    return [*steps, *strict]


def test_a_sample_of_every_templates_schedules_is_right():
    """Each template is tried on the first task that it applies to, and each task on some template."""
    generator, cases, seen = random.Random(0), [], set()
    for step in ragged_steps():
        schedules = list(estimates(step.task, TARGET))
        for name in sorted({one.template for one in schedules} - seen) or [schedules[0].template]:
            cases.append((step, generator.choice([one for one in schedules if one.template == name])))
            seen.add(name)
    assert seen == all_templates().keys()
    codes = [generate(step.task.problem, schedule, TARGET) for step, schedule in cases]
    build = EmulatedBuilder(TARGET).build(codes)
    for (step, schedule), code in zip(cases, codes, strict=True):
        _, outcome = trials_of(step, [code], build).run()
        assert (outcome.status, outcome.detail) == ("predicted", ""), f"{step.task.description}: {schedule}"


def test_of_one_batch_only_the_kernel_that_spills_or_does_not_compile_is_pruned():
    _, right = scaling(3.0)
    hoard = """float a[300];
  _Pragma("unroll") for (int i = 0; i < 300; ++i) a[i] = ((volatile float*)p.b1)[i];
  _Pragma("unroll") for (int i = 0; i < 300; ++i) ((volatile float*)p.b1)[i] = a[299 - i];"""
    spilling, broken, builder = sabotaged(right, hoard), sabotaged(right, "nonsense;"), Builder(TARGET)
    build = builder.build([spilling, right])
    assert len(set(build.images.values())) == 1 and list(build.faults) == [symbol_of(spilling)]
    assert build.faults[symbol_of(spilling)][0] is Status.SPILLS
    status, detail = builder.build([right, broken]).faults[symbol_of(broken)]
    assert status is Status.FAILED and "nonsense" in detail


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_the_library_for_hardware_loads_and_says_that_there_is_no_gpu():
    with closing(LocalRig(TARGET)) as rig, pytest.raises(DeviceError, match=r"no (NVIDIA driver|usable GPU)"):
        rig.card()


@pytest.mark.gpu
def test_tuning_on_hardware_measures_every_trial(tmp_path):
    if find_target(execution.gpu_target) != TARGET:
        pytest.skip(f"needs {TARGET.name}")
    with closing(LocalRig(TARGET)) as rig:
        session = tuned([workload_of(layers())], tmp_path / "r.jsonl", rig, Builder(TARGET), trials=5)
    statuses = {record.status for space in session.spaces.values() for record in space.results.values()}
    assert Status.MEASURED in statuses and statuses <= {Status.MEASURED, Status.SPILLS}
    assert session.results[0].measured and np.isfinite(session.results[0].tuned_us)
