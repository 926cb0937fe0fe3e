"""How far apart two right answers can be, for a model that quantises its activations.

Quantising is a step function. A value within rounding error of a step may land on either side, the whole step then
moves other values across theirs, and a deep model ends as far from the reference as its quantisation noise. So the
bound is measured: it is how far onnxruntime's own outputs move when what it quantises is changed by rounding noise.
Where the file only permits quantising, as MatMulNBits' `accuracy_level` does, it is how far they move without it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from mlcc.importer.files import read_model
from mlcc.ir import Array
from mlcc.verify.comparison import compare
from mlcc.verify.reference import Reference

USUAL_SHARE = 0.1  # A right build's rounding error is usually under this share of its precision's bound.
MARGIN = 2  # A build is one more trial, and may be the worst.
_TRIALS = 8
_QUANTISERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"})
_FIRST_OPSET_WITH_HALF_QUANTISERS = 19


def quantisation_spread(
    path: Path,
    feeds: Mapping[str, Array],
    expected: Mapping[str, Array],
    noise: float,
    part: onnx.ModelProto | None = None,
) -> dict[str, float]:
    """The most that each output moves, in relative L2, under relative `noise`. Empty if nothing is quantised.

    `part` is a cut of the file, to edit and run in its place.
    """
    model = part or read_model(path)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    numbers = itertools.count()  # Of the quantisers that get noise.
    _add_noise(model.graph, set(), noise, opset, numbers)
    if next(numbers) == 0:
        return {}

    noisy = Reference(path, model.SerializeToString())
    spread = dict.fromkeys(expected, 0.0)
    for _ in range(_TRIALS):  # Each run draws afresh, and the sequence is seeded.
        for name, found in noisy.run(feeds).items():
            moved = compare(found.astype(np.float64), expected[name].astype(np.float64), np.inf)
            spread[name] = max(spread[name], moved.error or 0)
    return spread


def _add_noise(graph: onnx.GraphProto, outer: set[str], noise: float, opset: int, numbers: Iterator[int]) -> None:
    """Inputs and weights get none, since every build sees the same bits of them."""
    given = outer | {tensor.name for tensor in itertools.chain(graph.input, graph.initializer)}
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _add_noise(attribute.g, given, noise, opset, numbers)
        for attribute in node.attribute if node.op_type == "MatMulNBits" else ():
            if attribute.name == "accuracy_level" and attribute.i > 1:  # A build may take that leave, or not.
                attribute.i = 1
                next(numbers)
        if node.op_type in _QUANTISERS and node.input[0] not in given:
            added = _noisy_copy(node.input[0], noise, opset, next(numbers))
            node.input[0] = added[-1].output[0]
            for added_node in reversed(added):
                graph.node.insert(position, added_node)


def _noisy_copy(x: str, noise: float, opset: int, number: int) -> list[onnx.NodeProto]:
    wide, gain, noisy, narrow = (f"mlcc.noise.{number}.{step}" for step in range(4))
    nodes = [
        helper.make_node("Cast", [x], [wide], to=onnx.TensorProto.FLOAT),
        helper.make_node("RandomUniformLike", [wide], [gain], low=1 - noise, high=1 + noise, seed=number + 1.0),
        helper.make_node("Mul", [wide, gain], [noisy]),
        helper.make_node("CastLike", [noisy, x], [narrow]),
    ]
    return nodes if opset >= _FIRST_OPSET_WITH_HALF_QUANTISERS else nodes[:-1]
