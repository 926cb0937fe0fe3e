"""Awkward models, names and arrays, from the file to the answer."""

import re
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from mlcc import backend
from mlcc.building import analyse
from mlcc.files import read_arrays, write_arrays
from mlcc.options import DimensionRange, Options, Precision
from tests.support import execution
from tests.support.backends import BACKEND
from tests.support.commands import mlcc, normal, parse_model

pytestmark = pytest.mark.numerical

INDEXING = """g (float[5, 8] x, int64[8] ids, int32[8] narrow, float[8, 8] rows, float[2, 8] pair)
    => (float[8, 8] taken, float[8, 16] embedded, float[1, 8] along, float[4] points, float[5, 8] summed,
        float[5, 8] placed, float[8, 5] hot, float[5, 8] reversed)
    <int64[2] row = {1, 8}, int64[2] column = {8, 1}, int64[2] pairs = {4, 2},
     int64 five = {5}, float[2] bits = {0, 1}> {
    taken = Gather(x, narrow)
    looked_up = Gather(table, ids)  embedded = MatMul(looked_up, weights)
    as_row = Reshape(ids, row)  along = GatherElements(x, as_row)
    as_pairs = Reshape(ids, pairs)  points = GatherND(x, as_pairs)
    as_column = Reshape(ids, column)  summed = ScatterND<reduction = "add">(x, as_column, rows)
    placed = ScatterElements(x, as_row, along)
    hot = OneHot(ids, five, bits)
    reversed = ReverseSequence(x, ids)
}"""


def test_indices_out_of_range_stay_inside_their_tensors():
    """The strict emulator fails any access outside a tensor."""
    x, table, weights, rows = normal(5, 8), normal(5, 16), normal(16, 16), normal(8, 8)
    ids = np.array([5, -6, 2**31, -(2**31) - 1, 2**32 + 1, 2**63 - 1, -(2**63), -1])
    narrow = np.int32([5, -6, 2**31 - 1, -(2**31), 6, 1000, -1000, -1])
    model = parse_model(INDEXING, table=table, weights=weights)
    found = backend.prepare(model, strict=True).run([x, ids, narrow, rows, normal(2, 8)])
    places = [4, 0, 4, 0, 4, 4, 0, 4]
    np.testing.assert_array_equal(found["taken"], x[places])
    np.testing.assert_allclose(found["embedded"], table[places] @ weights, atol=1e-5)
    np.testing.assert_array_equal(found["along"][0], x[places, range(8)])
    np.testing.assert_array_equal(found["points"], x[[4, 4, 4, 0], [2, 0, 7, 7]])
    np.testing.assert_array_equal(found["placed"], x)
    np.testing.assert_array_equal(found["hot"].sum(1), [0] * 7 + [1])
    assert np.isin(found["reversed"], x).all()
    np.add.at(x, places, rows)
    np.testing.assert_allclose(found["summed"], x, atol=1e-5)


def test_names_and_paths_stay_text_through_every_command(tmp_path):
    names = ['in"); */ \\', "[bold red]out\x1b[2J\n#error", "../rows ??/\\", "</script>$(oops) %s é"]
    source, result, size, node = names
    folder = tmp_path / "mes modèles #1 $HOME"
    folder.mkdir()
    graph = helper.make_graph(
        [helper.make_node("Add", [source, node], [result], "\n".join(names))],
        node,
        [helper.make_tensor_value_info(source, TensorProto.FLOAT, (size, 8))],
        [helper.make_tensor_value_info(result, TensorProto.FLOAT, (size, 8))],
        [onnx.numpy_helper.from_array(normal(8), node)],
    )
    model, build = folder / "réseau final.onnx", folder / "sortie: é"
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10, producer_name=result)
    onnx.save(proto, model, save_as_external_data=True, location="poids é.data", size_threshold=0)
    x = np.asfortranarray(normal(3, 8))
    write_arrays(folder / "entrée.npz", {source: x})

    flags = ["-t", execution.backend_for().target.upper(), "--dim", f"{size}=1:2:4"]
    results = [
        mlcc("compile", model, "-o", build, "--depfile", folder / "rules.d", *flags),
        mlcc("run", build, "--inputs", folder / "entrée.npz", "--outputs", folder / "out.npz"),
        mlcc("verify", model, build, "--per-kernel"),
        mlcc("inspect", build, "--html", folder / "page.html"),
        mlcc("inspect", model, "--ir", *flags),
        mlcc("compile", model, "-o", build, "--dim", f"{result}=1", status=2),
    ]
    np.testing.assert_array_equal(read_arrays(folder / "out.npz")[result], x + normal(8))
    assert not any("\x1b" in outcome.output for outcome in results)
    assert "[bold red]" in results[2].output
    assert node not in (folder / "page.html").read_text(encoding="utf-8")
    assert r"\#1\ $$HOME/poids\ é.data" in (folder / "rules.d").read_text(encoding="utf-8")
    assert list(tmp_path.iterdir()) == [folder]
    assert all(re.fullmatch(r"[\w.]+", path.name, re.ASCII) for path in build.rglob("*"))


CHAINS = {
    "elementwise": ["Sin({})", "Add({}, x)"],
    "views": ["Transpose({})", "Reshape({}, shape)"],
    "views between arithmetic": ["Transpose({})", "Reshape({}, shape)", "Tanh({})"],
    "rows": ["Softmax({})"],
    "concatenations": ["Concat<axis = 0>({}, x)", "Slice({}, one, five)"],
    "gathers": ["Gather({}, order)"],
    "gathered indices": ["Cast<to = 7>({})", "Gather(order, {})", "Cast<to = 1>({})"],
}


def chain(steps, length, start="x"):
    """Text for nodes that each read the one before, ending in `end`."""
    names = [start, *(f"v{place}" for place in range(length - 1)), "end"]
    return " ".join(f"{names[at + 1]} = {steps[at % len(steps)].format(names[at])}" for at in range(length))


@pytest.fixture
def shallow_stack():
    """The length of a chain that would pass a lowered recursion limit, at two calls for each node."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(500)
    yield 252
    sys.setrecursionlimit(limit)


@pytest.mark.parametrize("kind", [*CHAINS, "constants", "sizes"])
def test_no_chain_is_too_deep(kind, shallow_stack, tmp_path):
    if kind == "constants":
        body = chain(["Sin({})", "Transpose({})"], shallow_stack, "weights") + " y = Add(x, end)"
    elif kind == "sizes":
        steps = ["Add({}, one)", "Sub({}, one)"]
        body = f"size = Shape(open) {chain(steps, shallow_stack, 'size')} y = Reshape(open, end)"
    else:
        body = chain(CHAINS[kind], shallow_stack) + " y = Identity(end)"
    constants = {"shape": [4, 6], "one": [1], "five": [5], "order": [2, 0, 3, 1]}
    text = f"g (float[4, 6] x, float[n, 6] open) => (float[a, b] y) {{ {body} }}"
    arrays = {name: np.array(values) for name, values in constants.items()}
    onnx.save(parse_model(text, weights=normal(4, 6), **arrays), tmp_path / "m.onnx")
    options = Options(Precision.FP16, dims={"n": DimensionRange(1, 2, 8)})
    assert analyse(tmp_path / "m.onnx", "m", options, BACKEND).program.launches
