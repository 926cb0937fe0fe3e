"""Writes the small model that docs/walkthrough.md follows: a convolution with its batch norm, then a softmax.

python samples/make_block.py block.onnx
"""

from __future__ import annotations

import sys

import numpy as np
import onnx
from onnx import numpy_helper

GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
block (float[1, 64, 16, 16] image) => (float[1, 256, 64] shares) {
    conv = Conv <pads = [1, 1, 1, 1]> (image, filters)
    norm = BatchNormalization(conv, gain, shift, mean, variance)
    relu = Relu(norm)
    flatten = Reshape(relu, shape)
    tokens = Transpose <perm = [0, 2, 1]> (flatten)
    shares = Softmax(tokens)
}
"""


def make_model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    weights = {name: random.uniform(0.5, 1.5, 64).astype(np.float32) for name in ("gain", "shift", "mean", "variance")}
    weights["filters"] = random.normal(0, 0.04, (64, 64, 3, 3)).astype(np.float32)

    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    model.graph.initializer.append(numpy_helper.from_array(np.array([1, 64, 256]), "shape"))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


if __name__ == "__main__":
    onnx.save(make_model(), sys.argv[1])
