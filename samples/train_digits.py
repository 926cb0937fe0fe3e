"""Trains a small CNN on scikit-learn's handwritten digits, and has onnxruntime score the file that comes out.

python samples/train_digits.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import mlcc

NETWORK = """
<ir_version: 10, opset_import: ["": 18]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] scores) {
    first = Conv<pads = [1, 1, 1, 1]>(image, filters1, bias1)
    active = Relu(first)
    second = Conv<pads = [1, 1, 1, 1]>(active, filters2, bias2)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(second)
    features = Relu(pooled)
    flat = Flatten(features)
    scores = Gemm<transB = 1>(flat, weights3, bias3)
}
"""
SHAPES = {"filters1": (16, 1, 3, 3), "filters2": (32, 16, 3, 3), "weights3": (10, 512)}


def untrained() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5
        for title, array in {name: weights, f"bias{name[-1]}": np.zeros(shape[0])}.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), title))
    return model


def main(folder: Path) -> float:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, unseen, labels, answers = train_test_split(images, digits.target, random_state=0)

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(untrained(), folder / "untrained.onnx")
    data = {"image": seen, "labels": labels}
    losses = mlcc.train(folder / "untrained.onnx", data, folder / "digits.onnx", epochs=20, rate=3e-3)

    (scores,) = onnxruntime.InferenceSession(folder / "digits.onnx").run(None, {"image": unseen})
    accuracy = float((scores.argmax(1) == answers).mean())
    print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.4f}; {accuracy:.1%} of unseen digits are right")
    return accuracy


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/digits"))
