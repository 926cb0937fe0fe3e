"""Times BERT-base with variable batch and sequence against static builds of the same file, on checked results.

python -m benchmarks.variable_shapes [FOLDER]
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import mlcc
from benchmarks.peers import MOST_ERROR

RANGES = {"batch": (1, 1, 32), "seq": (1, 128, 512)}
SHAPES = [(1, 128), (8, 128)]  # The usual one first.


def export(path: Path) -> None:
    import torch

    from benchmarks import zoo

    model, inputs = zoo.build("bert_b32")
    axes = {name: dict(enumerate(RANGES)) for name in inputs}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)


def main() -> None:
    folder = Path(sys.argv[1] if sys.argv[1:] else "build/zoo/bert_variable")
    if not (path := folder / "model.onnx").exists():
        export(path)
    variable = mlcc.compile(path, output=folder / "variable", precision="fp16", dims=RANGES)
    builds = {
        shape: mlcc.compile(
            path, output=folder / f"{shape[0]}", precision="fp16", dims=dict(zip(RANGES, shape, strict=True))
        )
        for shape in SHAPES
    }
    reference = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape, static in builds.items():
        feeds = {
            "input_ids": np.random.default_rng(0).integers(30000, size=shape),
            "attention_mask": np.ones(shape, int),
        }
        (expected,) = reference.run(None, feeds)
        for label, build in (("static", static), ("variable", variable)):
            with mlcc.load(build) as model:
                error = np.linalg.norm(model.run(None, feeds)[0] - expected) / np.linalg.norm(expected)
                if not error <= MOST_ERROR:
                    sys.exit(f"the {label} build is wrong at {shape}: {error:.1e}")
                print(f"{shape} {label:8} {statistics.median(model.benchmark(feeds)):7.1f} us, error {error:.1e}")


if __name__ == "__main__":
    main()
