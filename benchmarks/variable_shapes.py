"""The models with a variable batch and sequence, which `make hardware` times against static builds of the same file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mlcc.files import write_arrays

RANGES = {"batch": (1, 1, 32), "seq": (1, 128, 512)}
USUAL_SHAPE = "1x128"
SHAPES = [USUAL_SHAPE, "8x128"]
VOCABULARY = 30000


def sizes(shape: str) -> dict[str, int]:
    return dict(zip(RANGES, map(int, shape.split("x")), strict=True))


def write_inputs(folder: Path, shape: str) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=tuple(sizes(shape).values()))
    write_arrays(folder / "inputs.npz", {"input_ids": tokens, "attention_mask": np.ones_like(tokens)})


def export(path: Path) -> None:
    """BERT-base."""
    import torch

    from benchmarks import zoo

    model, inputs = zoo.build("bert_b32")
    axes = {name: dict(enumerate(RANGES)) for name in inputs}
    torch.onnx.export(model, tuple(inputs.values()), path, input_names=list(inputs), dynamic_axes=axes, dynamo=False)


def export_tiny(path: Path, axes: str) -> None:
    """A model of one kernel that has BERT's inputs, with these axes. It stands in for the others in a rehearsal."""
    import onnx

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        tiny (int64[{axes}] input_ids, int64[{axes}] attention_mask) => (float[{axes}] scores) {{
            masked = Mul(input_ids, attention_mask)
            picked = Gather(table, masked)
            scores = Tanh(picked)
        }}""")
    table = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, path)
