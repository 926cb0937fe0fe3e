"""Runs the command line inside the test's process, on small models written in ONNX's text syntax."""

import json
from pathlib import Path

import numpy as np
import onnx
from click.testing import CliRunner
from onnx import numpy_helper

from mlcc.cli import main

ROOT = Path(__file__).resolve().parents[2]


def mlcc(*arguments, status=0):
    """The result of a command, which must end with `status` (any, if None) and show no traceback."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert status in (None, result.exit_code), f"exit status {result.exit_code}\n{result.stdout}{result.stderr}"
    assert "--debug" in arguments or "Traceback" not in result.stderr
    return result


def mlcc_json(*arguments):
    return json.loads(mlcc(*arguments, "--json").stdout)


def parse_model(text, **weights):
    """A model whose nodes are named after their first outputs."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18, "vendor": 1]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def save_model(path, text, **weights):
    onnx.save(parse_model(text, **weights), path)
    return path


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def save_embedder(path, seed=0):
    """Token numbers and a mask to one score each: the smallest model with an index input and a variable size."""
    text = """embedder (int64[batch, seq] ids, float[batch, seq] mask) => (float[batch, seq] scores) {
        picked = Gather(table, ids)
        squashed = Tanh(picked)
        scores = Mul(squashed, mask)
    }"""
    return save_model(path, text, table=normal(50, seed=seed))
