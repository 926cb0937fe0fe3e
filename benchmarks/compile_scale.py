"""How the compiler's time grows with a model's nodes, and its memory with a model's weights.

    python -m benchmarks.compile_scale [time] [memory] [--folder SCRATCH]

Each case runs `mlcc compile` in a process of its own. The memory case needs about 8 GB of disk while it runs.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper

NODES_PER_LAYER = 20
GIGABYTE = 10**9
LINEAR_ENOUGH = 1.5  # How much the time for each node may grow with ten times the nodes.


class Transformer:
    """Writes a transformer with random weights, which go straight to its external data file."""

    def __init__(self, data, width):
        self.data, self.width, self.nodes, self.weights = data, width, [], []
        self.random = np.random.default_rng(0)

    def weight(self, *shape):
        values = (self.random.random(shape, np.float32) - 0.5) / np.float32(shape[0] ** 0.5)
        tensor = TensorProto(name=f"w{len(self.weights)}", data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", Path(self.data.name).name), ("offset", self.data.tell())):
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(values.data)
        self.weights.append(tensor)
        return tensor.name

    def add(self, op_type, *inputs, **attributes):
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def linear(self, x, rows, columns):
        return self.add("MatMul", x, self.weight(rows, columns))

    def layer(self, x):
        """Passes merge its first three products and fold a scale into two others, so most weights are rewritten."""
        add, width = self.add, self.width
        normal = add("LayerNormalization", x, self.weight(width))
        queries, keys, values = (self.linear(normal, width, width) for _ in range(3))
        scores = add("Softmax", add("MatMul", queries, add("Transpose", keys, perm=[0, 2, 1])))
        x = add("Add", x, add("Add", self.linear(add("MatMul", scores, values), width, width), self.weight(width)))
        hidden = self.linear(add("LayerNormalization", x, self.weight(width)), width, 4 * width)
        hidden = add("Relu", add("Add", add("Mul", hidden, "half"), self.weight(4 * width)))
        return add("Add", x, add("Mul", self.linear(hidden, 4 * width, width), "half"))


def write_model(path, layers, width, vocabulary):
    """Returns the bytes of its weights. The embedding table also serves, transposed, as the last layer."""
    with path.with_suffix(".data").open("wb") as data:
        model = Transformer(data, width)
        table = model.weight(vocabulary, width)
        x = model.add("Gather", table, "ids")
        for _ in range(layers):
            x = model.layer(x)
        logits = model.add("MatMul", x, model.add("Transpose", table))
        size = data.tell()
    graph = helper.make_graph(
        model.nodes,
        "transformer",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, (1, 16))],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, (1, 16, vocabulary))],
        [*model.weights, helper.make_tensor("half", TensorProto.FLOAT, (), [0.5])],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)
    return size


def compile_model(path, *flags):
    """The CPU seconds, nvcc's included, and the peak resident bytes, mapped pages included."""
    command = [sys.executable, "-m", "mlcc", "compile", path, "-o", path.parent / "build", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{path} did not compile")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def measure_time(path):
    """The smallest model only puts the kernels, which all three share, in the cache."""
    seconds = {}
    for nodes in (100, 2_000, 20_000):
        write_model(path, nodes // NODES_PER_LAYER, width=64, vocabulary=256)
        seconds[nodes], _ = compile_model(path)
    for nodes in (2_000, 20_000):
        print(f"{nodes:,} nodes: {seconds[nodes]:.1f} CPU seconds, {1000 * seconds[nodes] / nodes:.2f} ms each")
    return seconds[20_000] <= 10 * LINEAR_ENOUGH * seconds[2_000]


def measure_memory(path):
    size = write_model(path, layers=10, width=2048, vocabulary=32_000)
    allowed, peaks = 1.5 * size + GIGABYTE, []
    for precision in ("tf32", "fp16"):
        seconds, peak = compile_model(path, "--precision", precision)
        files = json.loads((path.parent / "build" / "manifest.json").read_text())["files"]
        print(
            f"{size / GIGABYTE:.2f} GB of weights at {precision}: a peak of {peak / GIGABYTE:.2f} GB where "
            f"{allowed / GIGABYTE:.2f} are allowed, {seconds:.0f} CPU seconds, weights "
            f"{'beside' if f'{path.stem}.weights' in files else 'inside'} the library"
        )
        peaks.append(peak)
    return max(peaks) <= allowed


if __name__ == "__main__":
    measures = {"time": measure_time, "memory": measure_memory}
    parser = argparse.ArgumentParser(description="Measure how compiling scales with nodes and with weights.")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="time or memory; both by default")
    parser.add_argument("--folder", type=Path, help="where to write the models, which are deleted afterwards")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.cases) - set(measures)):
        parser.error(f"unknown case {unknown[0]}")
    with TemporaryDirectory(dir=arguments.folder) as scratch:
        results = [measures[case](Path(scratch) / "model.onnx") for case in arguments.cases or measures]
    sys.exit(not all(results))
