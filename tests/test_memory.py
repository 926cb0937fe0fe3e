"""`--memory`: the same results to the bit, within the budget, by recomputing and by swapping."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

from mlcc.compiler import lower
from mlcc.errors import InputError, MemoryLimitError
from mlcc.flags import parse_options
from mlcc.importer import import_model
from mlcc.ir import Builder, DType
from mlcc.memory import fit_memory
from mlcc.memory.layout import Costs
from mlcc.options import Options, Precision
from mlcc.plan.kernels import Home, Wait
from mlcc.schedules.database import Database
from tests.support.commands import mlcc, mlcc_json, normal, parse_model
from tests.support.execution import backend_for, load_executable, run_model

LAYERS, ROWS, WIDTH = 12, 256, 32


def tower():
    layers = "".join(f"p{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(p{n}) " for n in range(LAYERS))
    weights = {f"w{n}": normal(WIDTH, WIDTH, seed=n, scale=0.2) for n in range(LAYERS)}
    text = f"m (float[{ROWS}, {WIDTH}] x0) => (float loss) {{ {layers} loss = ReduceSum<keepdims = 0>(x{LAYERS}) }}"
    return parse_model(text, **weights)


def gradients(backend):
    options = parse_options("fp32", {"gradient_of": "loss", "wrt": ["x0"], "level": 1})
    return lower(import_model(tower(), options).graph, options, Database.load(backend))


def decoder(backend):
    b = Builder()
    x = b.take(b.constant(normal(4000, 64)), b.input("ids", DType.INT64, [24]), 0)
    x = b.map(lambda x, total: x / total, x, b.reduce("add", b.call("abs", x), [1]))
    for layer in range(LAYERS):
        x = b.call("tanh", b.matmul(x, b.constant(normal(64, 64, seed=layer, scale=0.2))))
    return lower(b.finish({"y": x}), Options(Precision.FP32, level=1), Database.load(backend))


def run(executable, backend, feeds):
    with load_executable(executable, backend) as model:
        run_model(model, feeds)
        return run_model(model, feeds)


def assert_same(fitted, plain, backend, feeds):
    for (name, found), expected in zip(
        run(fitted, backend, feeds).items(), run(plain, backend, feeds).values(), strict=True
    ):
        np.testing.assert_array_equal(found, expected, name)


def weights_bytes(executable):
    return sum(buffer.most_bytes for buffer in executable.plan.weights)


def test_recomputing_keeps_the_gradients():
    backend = backend_for("cpu", emulate=True)
    plain = gradients(backend)
    fitted = fit_memory(plain, backend, weights_bytes(plain) + int(0.6 * plain.plan.arena.bytes))

    assert fitted.plan.arena.bytes <= 0.6 * plain.plan.arena.bytes
    assert not fitted.plan.transfers
    assert 0 < sum(kernel.recomputes for kernel in fitted.plan.kernels) < LAYERS
    assert_same(fitted, plain, backend, {"x0": normal(ROWS, WIDTH)})


def test_tensors_are_swapped_where_that_is_cheaper(monkeypatch):
    monkeypatch.setattr(Costs, "copy_us", lambda *_: 0.01)
    backend = backend_for()
    plain = gradients(backend)
    fitted = fit_memory(plain, backend, weights_bytes(plain) + int(0.5 * plain.plan.arena.bytes))

    assert not any(kernel.recomputes for kernel in fitted.plan.kernels)
    assert fitted.plan.host_arena.bytes >= 0.5 * plain.plan.arena.bytes
    assert_same(fitted, plain, backend, {"x0": normal(ROWS, WIDTH)})


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
def test_weights_are_streamed_ahead_of_their_kernels(target):
    backend = backend_for(target, emulate=target == "cpu")
    plain = decoder(backend)
    fitted = fit_memory(plain, backend, budget := 130_000)

    plan = fitted.plan
    assert weights_bytes(fitted) + plan.arena.bytes <= budget
    assert any(x.home is Home.HOST_WEIGHT for x in plan.kernels[0].buffers), "the table is read where it lies"
    assert 0 < len(plan.transfers) < LAYERS
    is_early = [not isinstance(plan.steps[at + 1], Wait) for at in map(plan.steps.index, plan.transfers)]
    assert backend.is_host or sum(is_early) >= 0.8 * len(is_early)
    assert_same(fitted, plain, backend, {"ids": np.arange(24) * 150})


def test_the_strict_emulator_sees_a_missing_wait():
    backend, feeds = backend_for(emulate=True), {"ids": np.arange(24)}
    fitted = fit_memory(decoder(backend), backend, 130_000)
    wait = next(step for step in fitted.plan.steps if isinstance(step, Wait))
    hasty = replace(fitted, plan=replace(fitted.plan, steps=tuple(x for x in fitted.plan.steps if x is not wait)))
    with load_executable(hasty, backend, emulate=True) as model:
        assert np.isnan(run_model(model, feeds)["y"]).all()


@pytest.mark.parametrize("build", [gradients, decoder])
def test_the_least_that_an_error_names_is_enough(build):
    backend = backend_for("cpu", emulate=True)
    plain = build(backend)
    with pytest.raises(MemoryLimitError) as refusal:
        fit_memory(plain, backend, 1000)
    least = refusal.value.least
    fitted = fit_memory(plain, backend, least)
    assert (
        weights_bytes(fitted) + fitted.plan.arena.bytes <= least < 0.5 * (weights_bytes(plain) + plain.plan.arena.bytes)
    )


def test_inspect_shows_the_cost(tmp_path):
    onnx.save(tower(), path := tmp_path / "m.onnx")
    command = "inspect", path, "-t", "cpu", "-O1", "--gradient-of", "loss", "--wrt", "x0", "--memory"
    memory = mlcc_json(*command, "0.35MB")["memory"]
    assert memory["weights_bytes"] + memory["arena_bytes"] <= 350_000
    assert re.search(
        r"Memory over time.*#.*Recomputed.*adds \d+\.\d% to the work", mlcc(*command, "350 kb").stdout, re.DOTALL
    )
    assert "needed: at least" in mlcc(*command, "1KiB", status=2).stderr


@pytest.mark.parametrize(
    "flags",
    [{"memory": "8 gigs"}, {"memory": -1}, {"devices": 65}, {"split": "rows"}, {"memory": 9, "megakernel": True}],
)
def test_bad_flags(flags):
    with pytest.raises(InputError, match=next(iter(flags))):
        parse_options(None, flags)
