"""What the search for a plan finds, unaided."""

import numpy as np
import pytest

from mlcc.compiler import shard
from mlcc.flags import parse_options
from mlcc.importer import import_model
from mlcc.ir import Node, interpret, ops
from mlcc.ir.control import Cut, Exchange
from mlcc.ir.mesh import Mesh
from mlcc.passes.sharding import exchanges, procedure_of
from mlcc.passes.sharding.choosing import Planner
from mlcc.passes.sharding.integer_program import IntegerProgram
from mlcc.targets.backend import find_backend
from tests.support import uneven_models
from tests.support.commands import normal, parse_model
from tests.support.ranks import interpret_ranks


def planned(model, target="sm_90", **flags):
    options = parse_options(None, flags)
    graph = import_model(model, options).graph
    return graph, shard(graph, options, find_backend(target))


def collectives(plan, rank=0):
    return [step for step in procedure_of(plan, rank).steps if isinstance(step, Exchange)]


def is_product(step):
    return isinstance(step, Node) and isinstance(step.op, ops.MatMul)


def assert_right(graph, plan):
    feeds = {name: normal(*node.shape) for name, node in graph.inputs.items()}
    for outputs in interpret_ranks(graph, plan, feeds):
        for name, expected in interpret(graph, feeds).items():
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("target", ["sm_90", "cpu"])
@pytest.mark.parametrize(("heads", "tokens"), [(4, 1), (7, 6), (16, 300)])
def test_megatrons_plan_has_two_all_reduces_a_layer(heads, tokens, target):
    graph, plan = planned(
        uneven_models.transformer(1, heads, 16, 256, tokens=tokens), target, devices=2, split="tensor"
    )
    assert [step.title for step in collectives(plan)] == ["all-reduce"] * 2
    assert plan.held_bytes[0] <= 0.6 * sum(node.array.nbytes for node in graph.nodes if node.array is not None)
    assert_right(graph, plan)


def test_fewer_heads_of_keys_than_of_queries_in_one_product():
    text = """m (float[6, 32] x) => (float[6, 32] y) <int64[3] widths = {32, 16, 16}, int64[4] apart = {6, 2, -1, 8},
            int64[2] joined = {6, 32}> {
        p = MatMul(x, w)  all = Add(p, b)  q, k, v = Split<axis = 1>(all, widths)
        q1 = Reshape(q, apart)  k1 = Reshape(k, apart)  v1 = Reshape(v, apart)
        s = Einsum<equation = "tghd,ugod->ghtu">(q1, k1)  a = Softmax(s)
        m = Einsum<equation = "ghtu,ugod->tghd">(a, v1)  m1 = Reshape(m, joined)  y = MatMul(m1, wo) }"""
    graph, plan = planned(
        parse_model(text, **uneven_models.weights(w=(32, 64), b=(64,), wo=(32, 32))), devices=2, split="tensor"
    )
    assert [step.title for step in collectives(plan)] == ["all-reduce"]
    assert_right(graph, plan)


def test_equal_layers_share_their_variables(monkeypatch):
    sizes, solve = [], IntegerProgram.solve
    monkeypatch.setattr(IntegerProgram, "solve", lambda program: sizes.append(len(program._costs)) or solve(program))
    for layers in (4, 12):
        _, plan = planned(uneven_models.transformer(layers), devices=3, split="tensor")
        assert len(collectives(plan)) == 2 * layers
    assert sizes[0] == sizes[1]


def test_stages_are_balanced():
    _, plan = planned(uneven_models.transformer(8, 8, 64, 2048, batch=16, tokens=512), devices=4, split="pipeline")
    assert max(plan.stage_us) < 1.1 * min(plan.stage_us)
    assert plan.mesh.micro_batches > 1
    assert plan.time_us < plan.one_device_us / 2


def test_auto_takes_the_batch_unless_the_weights_do_not_fit():
    model = uneven_models.transformer(2, 8, 64, 2048, batch=8, tokens=64)
    assert planned(model, devices=2)[1].mesh == Mesh(replicas=2)
    assert planned(model, devices=2, memory="16MB")[1].mesh.replicas == 1


def training(mesh):
    options = parse_options(None, {"gradient_of": "x_4"})
    graph = import_model(uneven_models.transformer(4, batch=8), options).graph
    return graph, Planner(graph, options, find_backend("sm_90")).plan(mesh)


def test_gradients_are_summed_in_buckets_during_the_backward_pass(monkeypatch):
    monkeypatch.setattr(exchanges, "_BUCKET_BYTES", 20_000)
    graph, plan = training(Mesh(replicas=2))
    steps = procedure_of(plan, 0).steps
    buckets = [at for at, step in enumerate(steps) if isinstance(step, Exchange) and step.title == "all-reduce"]
    assert 3 <= len(buckets) <= 5
    assert any(map(is_product, steps[buckets[0] : buckets[1]]))
    assert_right(graph, plan)


def test_a_pipeline_takes_one_forward_and_one_backward_in_turn():
    graph, plan = training(Mesh(2, micro_batches=4))
    steps = procedure_of(plan, 0).steps
    tasks = "".join("|" if isinstance(step, Cut) else "p" if is_product(step) else "" for step in steps)
    forward, backward = sorted({len(task) for task in tasks.split("|") if task})
    assert tasks.replace("p" * backward, "B").replace("p" * forward, "F").replace("|", "") == "FFBFBFBB"
    assert_right(graph, plan)
