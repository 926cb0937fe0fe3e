"""Writes a small residual image classifier, with seeded weights and its batch norms still in place.

python samples/make_cnn.py cnn.onnx [--seed N]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

CLASSES = 10


class Network:
    """A graph under construction. Each node's result has the node's name."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def node(self, operator: str, name: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weight(self, name: str, values: ArrayLike) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def conv_norm(self, name: str, x: str, channels: int, filters: int, taps: int = 3, stride: int = 1) -> str:
        spread = (2 / (channels * taps * taps)) ** 0.5
        weights = self.weight(f"{name}.weight", self.random.normal(0, spread, (filters, channels, taps, taps)))
        x = self.node("Conv", f"{name}/conv", x, weights, pads=[taps // 2] * 4, strides=[stride] * 2)
        ranges = {"scale": (0.5, 1.0), "shift": (-0.2, 0.4), "mean": (-0.3, 0.3), "variance": (0.5, 1.5)}
        vectors = [self.weight(f"{name}.{key}", self.random.uniform(*span, filters)) for key, span in ranges.items()]
        return self.node("BatchNormalization", f"{name}/norm", x, *vectors)

    def block(self, name: str, x: str, channels: int, filters: int) -> str:
        """A residual block, which halves the image when it widens it."""
        stride = filters // channels
        y = self.node("Relu", f"{name}/a/relu", self.conv_norm(f"{name}/a", x, channels, filters, stride=stride))
        y = self.conv_norm(f"{name}/b", y, filters, filters)
        if stride > 1:
            x = self.conv_norm(f"{name}/shortcut", x, channels, filters, taps=1, stride=stride)
        return self.node("Relu", f"{name}/relu", self.node("Add", f"{name}/add", x, y))


def make_cnn(seed: int = 0) -> onnx.ModelProto:
    """From `image` [batch, 3, 32, 32] to `probabilities` [batch, 10]."""
    net = Network(seed)
    x = net.node("Relu", "stem/relu", net.conv_norm("stem", "image", 3, 64))
    x = net.node("MaxPool", "stem/pool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.block("block2", net.block("block1", x, 64, 64), 64, 128)
    x = net.node("Flatten", "head/flatten", net.node("GlobalAveragePool", "head/pool", x))
    weights = net.weight("head.weight", net.random.normal(0, 0.1, (CLASSES, 128)))
    bias = net.weight("head.bias", net.random.normal(0, 0.1, CLASSES))
    net.node("Softmax", "probabilities", net.node("Gemm", "head/linear", x, weights, bias, transB=1))
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 32, 32])
    probabilities = helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", CLASSES])
    graph = helper.make_graph(net.nodes, "cnn", [image], [probabilities], net.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a small residual image classifier.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    arguments.path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(make_cnn(arguments.seed), arguments.path)
