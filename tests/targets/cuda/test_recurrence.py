"""The persistent recurrent kernel, against the interpreter and against onnxruntime."""

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir import index as ix
from mlcc.options import DimensionRange, Options, Precision
from mlcc.problems import RecurrenceProblem
from mlcc.targets.cuda.templates.recurrence.persistent import RecurrenceTiling
from tests.importer.models import imported, ints, normal, one_node
from tests.support import megakernels, recurrences
from tests.support.backends import lower_for
from tests.support.execution import backend_for, load_graph, relative_error, run_model
from tests.support.nests import assert_close, preferring
from tests.support.recurrences import one_stage, two_stages
from tests.support.tricky_models import run_onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Layers(recurrences.Layers):
    def choose(self, problem, schedules):
        if not isinstance(problem, RecurrenceProblem):
            return schedules[0]
        wanted = self.knobs[ix.upper(problem.unit) + 1]
        chosen = preferring(**wanted)(problem, schedules)
        assert wanted.items() <= chosen.knobs.items() or not backend_for().architecture.has_clusters
        return chosen


def test_every_way_to_divide_the_work():
    b = Layers()
    b.layer(one_stage, DType.FLOAT32, 61, (False, True), split_n=8, team=8, rows=2, held=1)
    b.layer(two_stages, DType.FLOAT16, 42, (True,), split_n=4, team=16, rows=4, held=0)
    b.layer(two_stages, DType.FLOAT64, 35, (False, True), fed_weights=True, split_n=2, team=4, rows=4)
    b.layer(one_stage, DType.BFLOAT16, 3, (True,), split_n=1, team=1, rows=1)
    b.layer(one_stage, DType.FLOAT32, 50, (False,), split_n=2, team=1, rows=1)
    b.layer(two_stages, DType.FLOAT32, 18, (False,), split_n=1, team=8, rows=8)
    b.check(b.choose, [{"steps": steps, "rows": rows} for steps, rows in ((6, 5), (1, 1), (0, 2), (3, 0))])


def onnx_layer(op_type, units, steps=5, rows=2, *, lengths=None, **attributes):
    """A two-way layer with every optional input, and its feeds."""
    gates, states = GATES[op_type], 1 + (op_type == "LSTM")
    weights = normal(2, gates * units, 8) / 3, normal(2, gates * units, units) / np.float32(np.sqrt(units))
    more = [normal(2, rows, units), -normal(2, rows, units), normal(2, 3 * units)][: 3 if states == 2 else 1]
    operands = normal(steps, rows, 8), *weights, normal(2, 2 * gates * units), lengths, *more
    return one_node(op_type, *operands, outputs=1 + states, hidden_size=units, direction="bidirectional", **attributes)


def worst_error(model, source, feeds):
    found = run_model(model, feeds)
    return max(relative_error(found[name], expected) for name, expected in run_onnxruntime(source, feeds).items())


def recurrence_in(program):
    (launch,) = (launch for launch in program.launches if isinstance(launch.kernel.problem, RecurrenceProblem))
    return launch


def test_weights_in_registers_in_shared_memory_and_streamed_on_a_target_without_clusters():
    source, feeds = onnx_layer("LSTM", 130, 3, 1, clip=2.0)
    choose = preferring(split_n=1, team=2, held=lambda held: 0 < held < 4)
    model, program = load_graph(imported(source), precision="fp32", target="sm_86", choose=choose)
    launch = recurrence_in(program)
    tiling = RecurrenceTiling(launch.kernel.problem, launch.usual.schedule.knobs, backend_for("sm_86").architecture)
    assert tiling.held and tiling.cached and tiling.streamed
    with model:
        assert worst_error(model, source, feeds) < 1e-5


def test_one_build_at_any_length_with_half_weights():
    source, _ = onnx_layer("LSTM", 96, rows=1)
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    graph = imported(source, Options(dims={"steps": DimensionRange(0, 100, 100_000)}))
    model, program = load_graph(graph, precision="fp16", level=1)
    assert recurrence_in(program).kernel.problem.weight_dtype is DType.FLOAT16
    assert len(program.launches) <= 6
    with model:
        for steps in (1, 12):
            assert worst_error(model, source, {"in0": normal(steps, 1, 8)}) < 3e-3

        empty = {"in0": normal(0, 1, 8)}
        for name, found in run_model(model, empty).items():
            assert_close(found, interpret(graph, empty)[name], name)


def test_weights_that_no_cluster_holds_get_a_loop_of_launches():
    source, _ = onnx_layer("LSTM", 520, lengths=ints(2, 1, dtype=np.int32))
    source.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    graph = imported(source, Options(dims={"steps": DimensionRange(2, 100, 5000)}))
    model, program = load_graph(graph, precision="fp32", level=1, strict=False)
    assert len(program.launches) <= 12
    assert not any(isinstance(launch.kernel.problem, RecurrenceProblem) for launch in program.launches)
    with model:
        assert worst_error(model, source, {"in0": normal(3, 2, 8)}) < 1e-5


def test_in_a_megakernel():
    activations = ["Sigmoid", "Tanh", "Sigmoid", "Softsign"]
    source, feeds = onnx_layer(
        "GRU", 40, rows=9, lengths=ints(*range(6), 5, 2, 3, dtype=np.int32), activations=activations
    )
    backend = megakernels.small_backend()
    program = megakernels.lower_megakernel(imported(source), backend, Precision.FP32)
    assert program.megakernel and recurrence_in(program).usual.code.cluster == 1
    with megakernels.load_megakernel(program, backend) as model:
        assert worst_error(model, source, feeds) < 1e-5


def test_the_schedule_follows_the_rows_and_not_the_length():
    source, _ = one_node("LSTM", normal(5, 2, 8), normal(1, 1024, 8), normal(1, 1024, 256), hidden_size=256)
    for dim, name in zip(source.graph.input[0].type.tensor_type.shape.dim, ("steps", "rows"), strict=False):
        dim.dim_param = name
    dims = {"steps": DimensionRange(1, 10, 1000), "rows": DimensionRange(1, 1, 512)}
    launch = recurrence_in(lower_for(imported(source, Options(dims=dims)), Options()))
    assert str(launch.work) == "rows"
    assert launch.variants[0].schedule.knobs["rows"] == 1 < launch.variants[-1].schedule.knobs["rows"]


@pytest.mark.parametrize("target", ["sm_90", "sm_120"])
@pytest.mark.parametrize("precision", [Precision.FP32, Precision.FP16])
def test_a_layer_of_256_units_stays_on_chip(target, precision):
    backend = backend_for(target, emulate=True)
    launch = recurrence_in(lower_for(imported(onnx_layer("LSTM", 256, 100, 1)[0]), Options(precision, 1), backend))
    assert not RecurrenceTiling(launch.kernel.problem, launch.usual.schedule.knobs, backend.architecture).streamed
