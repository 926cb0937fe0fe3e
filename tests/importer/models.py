"""Small models written in ONNX's text form, and their comparison with onnxruntime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlcc.importer import import_model
from mlcc.ir import interpret, verify
from mlcc.options import DimensionRange, Options
from tests.support.tricky_models import assert_same, run_onnxruntime, value_info


def normal(*shape, dtype=np.float32):
    """Seeded by the shape and by nothing else."""
    return np.random.default_rng([7, *shape]).standard_normal(shape).astype(dtype)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def parse(text, opset=17, **initializers):
    """`text` is a graph, and then any functions of the domain `local`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in initializers.items())
    return model


def ranges(**dims):
    """Options with each dimension variable, from its low to its high."""
    return Options(dims={name: DimensionRange(low, high, high) for name, (low, high) in dims.items()})


def imported(model, options=None):
    graph = import_model(model, options or Options()).graph
    verify(graph)
    return graph


def agrees(model, *all_feeds, options=None):
    """Imports the model once and compares it with onnxruntime on each of the feeds. Returns the graph."""
    graph = imported(model, options)
    for feeds in all_feeds:
        actual = interpret(graph, feeds)
        for name, expected in run_onnxruntime(model, feeds).items():
            assert_same(actual[name], expected, name)
    return graph


def one_node(op_type, *operands, fed=1, outputs=1, opset=17, **attributes):
    """A model and its feeds. The first `fed` operands are inputs, and the rest constants or left out (None)."""
    domain, _, op_type = op_type.rpartition(".")
    arrays = {f"in{place}": operand for place, operand in enumerate(operands) if operand is not None}
    names = [f"in{place}" if operand is not None else "" for place, operand in enumerate(operands)]
    feeds = {name: arrays[name] for name in names[:fed] if name}
    results = [f"out{place}" for place in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "main",
        [value_info(name, array) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    if domain == "ai.onnx.ml":
        opsets.append(helper.make_opsetid(domain, {"TreeEnsemble": 5, "LabelEncoder": 4}.get(op_type, 3)))
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def node_agrees(op_type, *operands, **keywords):
    return agrees(*one_node(op_type, *operands, **keywords))
