"""Writes a small model that uses the plugin's two operators: python make_model.py model.onnx"""

import sys

import numpy as np
import onnx

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18, "com.example": 1]>
    denoiser (float[batch, 64] signal) => (float[batch, 16] features) {
        widened = MatMul(signal, first)
        periodic = com.example.Snake<frequency = 2.0>(widened)
        smooth = com.example.MedianFilter<window = 5>(periodic)
        features = MatMul(smooth, second)
    }
""")
random = np.random.default_rng(0)
for name, shape in {"first": (64, 200), "second": (200, 16)}.items():
    weights = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
onnx.save(model, sys.argv[1])
