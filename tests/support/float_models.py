"""Small float models with samples, for quantising."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Sketch:
    def __init__(self, dtype=np.float32):
        self.nodes, self.weights, self.dtype, self.random = [], [], np.dtype(dtype), np.random.default_rng(0)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, fan_in=1):
        return self.constant((self.random.standard_normal(shape) / fan_in**0.5).astype(self.dtype))

    def op(self, operator, *inputs, name=None, **attributes):
        name = name or f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def conv(self, x, channels, filters, taps, **attributes):
        weights = self.normal(filters, channels, taps, taps, fan_in=channels * taps**2 / 2)
        return self.op("Conv", x, weights, self.normal(filters, fan_in=25), pads=[taps // 2] * 4, **attributes)

    def save(self, path, inputs, output, rank, opset=17):
        ports = [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in inputs.items()]
        result = helper.make_tensor_value_info(output, helper.np_dtype_to_tensor_dtype(self.dtype), [None] * rank)
        graph = helper.make_graph(self.nodes, "g", ports, [result], self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8), path)
        return path


def residual_cnn(path, opset=17):
    """A stem, a max pool, a residual, a concatenation and a classifier. Returns 8 samples."""
    g = Sketch()
    stem = g.op("Relu", g.conv("image", 3, 16, 3, name="stem"))
    pooled = g.op("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = g.conv(g.op("Relu", g.conv(pooled, 16, 16, 3)), 16, 16, 3)
    block = g.op("Relu", g.op("Add", inner, pooled))
    joined = g.op("Concat", g.op("Relu", g.conv(block, 16, 16, 1)), g.conv(block, 16, 32, 3), axis=1)
    features = g.op("Flatten", g.op("GlobalAveragePool", g.op("Relu", g.conv(joined, 48, 32, 3))))
    logits = g.op("Gemm", features, g.normal(10, 32, fan_in=32), g.normal(10), transB=1, name="classifier")
    g.save(path, {"image": (onnx.TensorProto.FLOAT, [1, 3, 16, 16])}, logits, 2, opset)
    return {"image": g.random.standard_normal((8, 1, 3, 16, 16), np.float32)}


def token_mlp(path, dtype=np.float32, outlier=1):
    """Embeddings that vary in few directions, with one channel `outlier` times the others. Returns 8 samples."""
    g = Sketch(dtype)
    table = g.random.standard_normal((256, 12)) @ g.random.standard_normal((12, 96)) / 4 + g.random.normal(
        0, 0.1, (256, 96)
    )
    gains = np.where(np.arange(96) == 5, outlier, 1)
    x = g.op(
        "Mul", g.op("Gather", g.constant(table.astype(dtype)), "ids", name="table"), g.constant(gains.astype(dtype))
    )
    first = g.constant((g.random.standard_normal((96, 128)) / 10 / gains[:, None]).astype(dtype))
    hidden = g.op("Tanh", g.op("MatMul", x, first, name="first"))
    hidden = g.op("Add", hidden, g.op("MatMul", hidden, g.normal(128, 128, fan_in=128_000), name="slight"))
    logits = g.op("MatMul", hidden, g.normal(128, 40, fan_in=128), name="last")
    g.save(path, {"ids": (onnx.TensorProto.INT64, [1, "length"])}, logits, 3)
    return {"ids": g.random.integers(256, size=(8, 1, 64))}
