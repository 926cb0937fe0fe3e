"""Gradients against central differences in float64, on the interpreter, and then as compiled kernels."""

import numpy as np
import onnx
import pytest

import mlcc as package
from mlcc.autodiff.scalars import DERIVATIVES
from mlcc.compiler import lower
from mlcc.flags import parse_options
from mlcc.importer import import_model
from mlcc.importer.gradients import with_gradients
from mlcc.ir import Builder, DType, Graph, interpret, ops
from mlcc.ir.primitives import FIXED_RESULTS, PREDICATES, REFERENCES
from mlcc.options import Options
from mlcc.schedules.database import Database
from tests.support import random_graphs, uneven_models
from tests.support.commands import mlcc, normal, parse_model, save_model
from tests.support.execution import backend_for, load_executable, relative_error, run_model
from tests.support.suites import first_quick

IMAGE = 2, 4, 7, 6
INTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "last": [-1],
    "far": [100],
    "back": [-2],
    "least": [-100],
    "axes": [2, 3],
    "pads": [0, 0, 1, 2, 0, 0, 2, -1],
    "margins": [0, 0, 1, 2, 0, 0, 2, 1],
    "repeats": [1, 2, 1, 3],
    "picks": [[2, 0], [2, -1]],
    "larger": [2, 4, 14, 12],
    "places": [[1], [0], [1]],
    "trips": 3,
    "axis": 1,
    "lengths": np.array([4, 2], np.int32),
}
# Each is some nodes that end in y, and the shapes of their float inputs.
CASES = {
    "broadcasts": ("p = Mul(a, b) y = Div(p, c)", {"a": (3, 1, 4), "b": (5, 1), "c": (4,)}),
    "twice": ("y = Mul(a, a)", {"a": (3,)}),
    "extremes": ("m = Max(a, b) r = Relu(m) y = Min(r, b)", {"a": (4, 5), "b": (5,)}),
    "activations": ("p = Softplus(a) q = Mish(p) r = HardSwish(a) s = Elu(r) y = PRelu(s, q)", {"a": (4, 5)}),
    "softmax": ("y = Softmax<axis = 1>(a)", {"a": (2, 5, 3)}),
    "log softmax": ("y = LogSoftmax(a)", {"a": (2, 5)}),
    "layer norm": ("y = LayerNormalization(a, b, c)", {"a": (3, 8), "b": (8,), "c": (8,)}),
    "batch norm": ("v = Exp(e) y = BatchNormalization(a, b, c, d, v)", {"a": IMAGE, **dict.fromkeys("bcde", (4,))}),
    "batch statistics": (
        "y, m, v = BatchNormalization<training_mode = 1>(a, b, c, b, c)",
        {"a": IMAGE, "b": (4,), "c": (4,)},
    ),
    "reductions": (
        "p = ReduceMax(a, axes) q = ReduceProd(a, last) r = ReduceL2(a, one) y = Sum(p, q, r)",
        {"a": IMAGE},
    ),
    "running sum": ("y = CumSum<reverse = 1, exclusive = 1>(a, axis)", {"a": (2, 5)}),
    "slices": ("s = Slice(a, back, least, two, back) y = Slice(s, one, far, last, two)", {"a": IMAGE}),
    "pad and crop": ("y = Pad(a, pads)", {"a": IMAGE}),
    "reflection": ('y = Pad<mode = "reflect">(a, margins)', {"a": IMAGE}),
    "tile": ("y = Tile(a, repeats)", {"a": IMAGE}),
    "nearest": ("y = Resize(a, , , larger)", {"a": IMAGE}),
    "bilinear": ('y = Resize<mode = "linear">(a, , , larger)', {"a": IMAGE}),
    "shuffles": ("d = DepthToSpace<blocksize = 2>(a) t = Transpose(d) y = Flatten(t)", {"a": IMAGE}),
    "concat": ("y = Concat<axis = 1>(a, b, a)", {"a": (2, 3), "b": (2, 1)}),
    "gather": ("y = Gather<axis = 1>(a, picks)", {"a": (2, 3, 4)}),
    "embedding": ("y = Gather(a, picks)", {"a": (9, 4)}),
    "small embedding": ("y = Gather(a, picks)", {"a": (3, 4)}),
    "top": ("y, where = TopK(a, two)", {"a": (3, 6)}),
    "scatter": ("y = ScatterND(a, places, b)", {"a": (4, 2), "b": (3, 2)}),
    "scatter maximum": ('y = ScatterND<reduction = "max">(a, places, b)', {"a": (4, 2), "b": (3, 2)}),
    "products": ("p = MatMul(a, b) y = MatMul(p, c)", {"a": (2, 1, 3, 4), "b": (5, 4, 2), "c": (2, 3)}),
    "many rows": ("y = MatMul(a, b)", {"a": (1200, 3), "b": (3, 2)}),
    "conv": ("y = Conv<pads = [1, 0, 1, 2]>(a, b, c)", {"a": IMAGE, "b": (3, 4, 3, 2), "c": (3,)}),
    "strided conv": (
        "y = Conv<strides = [2, 3], dilations = [2, 1], pads = [1, 3, 0, 0], group = 2>(a, b)",
        {"a": IMAGE, "b": (6, 2, 3, 2)},
    ),
    "skipping conv": ("y = Conv<strides = [2, 2]>(a, b)", {"a": IMAGE, "b": (3, 4, 1, 1)}),
    "depthwise": ("y = Conv<group = 4, strides = [2, 1], pads = [1, 1, 1, 1]>(a, b)", {"a": IMAGE, "b": (8, 1, 3, 3)}),
    "transposed conv": ("y = ConvTranspose<strides = [2, 2]>(a, b, c)", {"a": IMAGE, "b": (4, 3, 3, 3), "c": (3,)}),
    "max pool": (
        "y = MaxPool<kernel_shape = [3, 2], strides = [2, 1], dilations = [1, 2], pads = [1, 1, 1, 0]>(a)",
        {"a": IMAGE},
    ),
    "mean pool": ("y = AveragePool<kernel_shape = [3, 2], strides = [2, 3], pads = [1, 1, 1, 0]>(a)", {"a": IMAGE}),
    "lstm": (
        'y = LSTM<hidden_size = 3, direction = "bidirectional">(a, b, c, d, lengths)',
        {"a": (4, 2, 5), "b": (2, 12, 5), "c": (2, 12, 3), "d": (2, 24)},
    ),
    "gru": ("all, y = GRU<hidden_size = 3>(a, b, c)", {"a": (4, 2, 5), "b": (1, 9, 5), "c": (1, 9, 3)}),
    "loop": (
        (
            "y = Loop<body = f (int64 i, bool go, double[3] x) => (bool on, double[3] z) "
            "{ on = Identity(go) s = Sin(x) z = Mul(s, b) }>(trips, , a)"
        ),
        {"a": (3,), "b": (3,)},
    ),
    "branch": (
        (
            "s = ReduceSum<keepdims = 0>(a) n = Neg(s) c = Less(s, n) "
            "y = If<then_branch = f () => (double[3, 3] p) { p = MatMul(a, a) }, "
            "else_branch = g () => (double[3, 3] q) { q = Softmax(a) }>(c)"
        ),
        {"a": (3, 3)},
    ),
}


def model_of(name, element="double"):
    nodes, shapes = CASES[name]
    inputs = ", ".join(f"double{list(shape)} {name}" for name, shape in shapes.items())
    model = parse_model(
        f"m ({inputs}) => (double y) {{ {nodes} }}".replace("double", element),
        **{k: np.array(v) for k, v in INTS.items()},
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def check_differences(graph, feeds):
    """Along a random direction for each input."""
    random = np.random.default_rng(1)
    seed = random.standard_normal([int(x) for x in graph.outputs["y"].shape]) if "y.grad" in graph.inputs else 1
    feeds = feeds | ({"y.grad": seed} if "y.grad" in graph.inputs else {})
    found = interpret(graph, feeds)
    for name in (name for name in feeds if f"{name}.grad" in found):
        step = 1e-6 * random.standard_normal(feeds[name].shape)
        up, down = (interpret(graph, feeds | {name: feeds[name] + sign * step})["y"] for sign in (1, -1))
        assert np.sum(found[f"{name}.grad"] * step) == pytest.approx(
            np.sum((up - down) * seed) / 2, rel=1e-5, abs=1e-13
        )


@pytest.mark.parametrize("name", CASES)
def test_operators(name):
    graph = import_model(model_of(name), Options(gradient_of="y", wrt=("?",))).graph
    check_differences(graph, {x: normal(*shape, seed=ord(x)).astype(np.float64) for x, shape in CASES[name][1].items()})


@pytest.mark.parametrize(
    "name", [x for x in DERIVATIVES if not x.startswith("round_to") and x not in ("where", "cast", "random")]
)
def test_primitives(name):
    b, count = (
        Builder(),
        2
        if name
        in ("add", "subtract", "multiply", "unfused_multiply", "divide", "remainder", "power", "maximum", "minimum")
        else 1,
    )
    inputs = [b.input(x, DType.FLOAT64, (20,)) for x in "ab"[:count]]
    graph = b.finish({"y": b.call("add", b.call(name, *inputs), inputs[0])})
    values = np.random.default_rng(0).uniform(0.1, 0.9, (count, 20)) + (name == "acosh")
    check_differences(
        with_gradients(graph, "y", dict.fromkeys(graph.inputs)), dict(zip(graph.inputs, values, strict=True))
    )


def test_every_primitive_of_floats_has_a_derivative():
    of_bits = {name for name in REFERENCES if name.startswith(("bit_", "shift_")) or name.endswith("_bits")}
    assert REFERENCES.keys() - of_bits - PREDICATES - FIXED_RESULTS.keys() <= DERIVATIVES.keys()


def test_a_running_product_with_zeros():
    b = Builder()
    graph = b.finish({"y": b.add(ops.Scan("multiply", 1), b.input("a", DType.FLOAT64, (3, 4)))})
    feeds = {"a": np.array([[2.0, 3, 5, 7], [2, 0, 5, 7], [2, 0, 0, 7]])}
    check_differences(with_gradients(graph, "y", {"a": None}), feeds)


def test_a_product_with_a_zero():
    graph = import_model(
        parse_model("m (float[3] a) => (float[1] y) { y = ReduceProd(a) }"), Options(gradient_of="y", wrt=("a",))
    ).graph
    assert interpret(graph, {"a": np.float32([2, 0, 3])})["a.grad"].tolist() == [0, 6, 0]


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *(
            (x, "cpu")
            for x in ("strided conv", "depthwise", "max pool", "reflection", "layer norm", "many rows", "embedding")
        ),
        ("conv", "sm_90"),
    ],
)
def test_compiled(tmp_path, name, target):
    onnx.save(model_of(name, "float"), tmp_path / "m.onnx")
    mlcc("compile", tmp_path / "m.onnx", "-t", target, "-O1", "--gradient-of", "y", "--wrt", "?", "-o", tmp_path / "b")
    said = mlcc("verify", tmp_path / "m.onnx", tmp_path / "b").stdout
    assert "a.grad" in said
    assert "onnxruntime and NumPy" in said


def test_weights_by_default_and_sizes_that_vary(tmp_path):
    text = """m (float[rows, 4] x) => (float loss) {
        p = MatMul(x, w)
        n = BatchNormalization(p, gain, shift, mean, variance)
        s = Pow(n, two)
        loss = ReduceSum<keepdims = 0>(s)
    }"""
    w, ones, x = normal(4, 3), np.ones(3, np.float32), normal(7, 4)
    model = save_model(
        tmp_path / "m.onnx", text, w=w, gain=ones, shift=0 * ones, mean=0 * ones, variance=ones, two=np.float32([2])
    )
    loaded = package.load(package.compile(model, "cpu", tmp_path / "b", dims={"rows": (1, 4, 9)}, gradient_of="loss"))
    assert [port.name for port in loaded.get_outputs()] == ["loss", "w.grad", "gain.grad", "shift.grad"]
    np.testing.assert_allclose(loaded.run(["w.grad"], {"x": x})[0], 2 * x.T @ x @ w, rtol=1e-3)


@pytest.mark.parametrize(
    ("nodes", "flags", "message"),
    [
        ("f = Floor(a) y = Exp(f)", ("--wrt", "a"), "the path 'f' -> 'y', which rounds"),
        ('s = ScatterND<reduction = "mul">(a, places, a) y = Exp(s)', ("--wrt", "a"), "the path 's' -> 'y'"),
        ("y = Exp(a)", ("--wrt", "b*"), "--wrt 'b*' matches no input"),
        ("y = Exp(a)", (), "no weights to differentiate by"),
    ],
)
def test_refusals(tmp_path, nodes, flags, message):
    model = save_model(
        tmp_path / "m.onnx", f"m (float[3] a) => (float[3] y) {{ {nodes} }}", places=np.array(INTS["places"])
    )
    assert (
        message
        in mlcc("compile", model, "-t", "cpu", "--gradient-of", "y", *flags, "-o", tmp_path / "b", status=2).stderr
    )


@pytest.mark.parametrize("seed", first_quick(range(400), 25))
def test_random_graphs(seed, monkeypatch):
    monkeypatch.setattr(random_graphs, "F32", DType.FLOAT64)
    monkeypatch.setattr(
        random_graphs._Generator, "normal", lambda g, shape, scale=1: np.asarray(g.rng.normal(0, scale, shape))
    )
    monkeypatch.delattr(random_graphs._Generator, "step_suppress")  # These two take only float32.
    monkeypatch.setattr(random_graphs._Generator, "packed_linear", random_graphs._Generator.linear)
    graph, feeds = random_graphs.random_graph(seed, variable=False)
    floats = [name for name, array in feeds.items() if array.dtype.kind == "f"]
    b = Builder()
    y = b.call("add", graph.outputs["y0"], b.reshape(b.reduce("add", x := graph.inputs["x0"], range(x.rank)), ()))
    whole = Graph(graph.inputs, {"y": y}, (*graph.nodes, *b.nodes))  # So that some gradient is never 0.
    check_differences(with_gradients(whole, "y", dict.fromkeys(floats)), feeds)


def test_long_attention_keeps_no_scores_for_the_backward_pass():
    def arena(layers):
        options = parse_options("fp32", {"gradient_of": f"x_{layers}", "level": 1})
        graph = import_model(uneven_models.transformer(layers, 2, 8, 16, batch=1, tokens=512), options).graph
        return graph, lower(graph, options, Database.load(backend))

    backend, scores_bytes = backend_for("cpu", emulate=True), 2 * 512 * 512 * 4
    (graph, shallow), (_, deep) = arena(3), arena(5)
    assert deep.plan.arena.bytes - shallow.plan.arena.bytes < scores_bytes
    feeds = {name: normal(*node.shape) for name, node in graph.inputs.items()}
    with load_executable(shallow, backend) as model:
        found = run_model(model, feeds)
    assert all(relative_error(found[name], array) < 1e-4 for name, array in interpret(graph, feeds).items())


def test_merged_heads_are_stored_once_for_both_gradients():
    options = parse_options("fp32", {"gradient_of": "x_1", "level": 1})
    graph = import_model(uneven_models.transformer(1, 4, 16, 64, batch=2, tokens=32), options).graph
    backend = backend_for("cpu", emulate=True)
    executable = lower(graph, options, Database.load(backend))
    for kernel in executable.plan.kernels:
        assert len({store.value for store in kernel.problem.stores}) == len(kernel.problem.stores)
    feeds = {name: normal(*node.shape) for name, node in graph.inputs.items()}
    with load_executable(executable, backend) as model:
        found = run_model(model, feeds)
    assert all(relative_error(found[name], array) < 1e-4 for name, array in interpret(graph, feeds).items())
