"""What the graph search gains: -O1 against -O3, and against the few mutants that the estimates like best.

    python -m benchmarks.rewrites [NAME ...] [--precision fp16] [--mutants 2] [--folder build/zoo] [--json FILE]

With a GPU, every build is checked against onnxruntime and timed. Without one, the times are predictions, and it is
the optimised graph that is checked, on the interpreter.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import mlcc
from mlcc.building import analyse, analyse_mutants, describe_build, write_build
from mlcc.ir import interpret
from mlcc.options import Options, Precision
from mlcc.runtime import has_gpu
from mlcc.runtime.gpu import find_gpu
from mlcc.targets.backend import find_backend

ZOO = ["csrnet_b1", "bert_b1"]
MOST_ERROR = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1}
Row = dict[str, Any]


class Network:
    """Writes a small ONNX model with seeded weights. A value is its name and its number of channels."""

    def __init__(self, *shape: int) -> None:
        self.shape, self.input = shape, ("x", shape[1])
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.rng = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weight(self, *shape: int, terms: int) -> str:
        array = self.rng.standard_normal(shape, np.float32) * np.float32((2 / terms) ** 0.5)
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def conv(
        self, x: tuple[str, int], filters: int, *taps: int, dilation: int = 1, groups: int = 1, relu: bool = True
    ) -> tuple[str, int]:
        name, channels = x
        terms = channels // groups * taps[0] * taps[1]
        operands = self.weight(filters, channels // groups, *taps, terms=terms), self.weight(filters, terms=200)
        pads = [extent // 2 * dilation for extent in taps] * 2
        result = self.node("Conv", name, *operands, pads=pads, dilations=[dilation] * 2, group=groups)
        return self.node("Relu", result) if relu else result, filters

    def save(self, outputs: list[str], folder: Path) -> None:
        def port(name: str, shape: Any) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        ports = [port("x", self.shape)], [port(name, [None] * len(self.shape)) for name in outputs]
        graph = helper.make_graph(self.nodes, folder.name, *ports, self.weights)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        folder.mkdir(parents=True)
        onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
        np.savez(folder / "inputs.npz", x=self.rng.standard_normal(self.shape, np.float32))


def inception(folder: Path) -> None:
    """Inception-v3's last kind of block, in which the branches fork again."""
    net = Network(1, 1280, 8, 8)

    def forked(x: tuple[str, int]) -> list[tuple[str, int]]:
        return [net.conv(x, 384, 1, 3), net.conv(x, 384, 3, 1)]

    pooled = net.node("AveragePool", "x", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), 1280
    branches = [net.conv(net.input, 320, 1, 1), *forked(net.conv(net.input, 384, 1, 1))]
    branches += [*forked(net.conv(net.conv(net.input, 448, 1, 1), 384, 3, 3)), net.conv(pooled, 192, 1, 1)]
    net.save([net.node("Concat", *(name for name, _ in branches), axis=1)], folder)


def resnext(folder: Path) -> None:
    """A block of ResNeXt-50's third stage."""
    net = Network(1, 1024, 14, 14)
    grouped = net.conv(net.conv(net.input, 512, 1, 1), 512, 3, 3, groups=32)
    net.save([net.node("Relu", net.node("Add", net.conv(grouped, 1024, 1, 1, relu=False)[0], "x"))], folder)


def shortcut(folder: Path) -> None:
    """ResNet-50's first block, whose shortcut is a convolution, at batch 32."""
    net = Network(32, 64, 56, 56)
    x = net.conv(net.input, 64, 1, 1)
    branches = (
        net.conv(net.conv(net.conv(x, 64, 1, 1), 64, 3, 3), 256, 1, 1, relu=False),
        net.conv(x, 256, 1, 1, relu=False),
    )
    net.save([net.conv((net.node("Relu", net.node("Add", *(name for name, _ in branches))), 256), 64, 1, 1)[0]], folder)


def repvgg(folder: Path) -> None:
    """Three blocks of RepVGG as it is trained, with a 1 x 1 branch beside each 3 x 3."""
    net = Network(1, 96, 28, 28)
    x = net.input
    for _ in range(3):
        x = net.node("Relu", net.node("Add", *(net.conv(x, 96, taps, taps, relu=False)[0] for taps in (3, 1)))), 96
    net.save([x[0]], folder)


def convolutions(shape: tuple[int, ...], widths: list[int], taps: int, dilation: int, folder: Path) -> None:
    net = Network(*shape)
    net.save([net.conv(net.input, width, taps, taps, dilation=dilation, relu=False)[0] for width in widths], folder)


def projections(folder: Path) -> None:
    net = Network(512, 768)
    net.save([net.node("MatMul", "x", net.weight(768, 768, terms=768)) for _ in range(3)], folder)


BUILT_HERE: dict[str, Callable[[Path], None]] = {
    "inception": inception,
    "resnext": resnext,
    # Picked because substitutions are known to apply to them.
    "shortcut": shortcut,
    "repvgg": repvgg,
    # The operators that PET's paper shows off.
    "dilated_conv": partial(convolutions, (1, 512, 14, 14), [256], 3, 2),
    "tiled_conv": partial(convolutions, (1, 48, 38, 38), [64], 5, 1),
    "batched_conv": partial(convolutions, (2, 512, 7, 7), [512], 3, 1),
    "sibling_convs": partial(convolutions, (1, 768, 18, 18), [192, 160], 1, 1),
    "sibling_matmuls": projections,
}


@dataclass(frozen=True)
class RewriteCase:
    name: str
    source: Path  # Has model.onnx and inputs.npz.
    scratch: Path
    precision: str
    on_gpu: bool

    @property
    def model(self) -> Path:
        return self.source / "model.onnx"

    @property
    def target(self) -> str:
        return "native" if self.on_gpu else "sm_90"

    def feeds(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.source / "inputs.npz"))

    def error(self, outputs: list[np.ndarray]) -> float:
        expected = np.load(self.scratch / "expected.npz").values()
        pairs = zip(outputs, expected, strict=True)
        return float(np.max([np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in pairs]))


def prepare(case: RewriteCase) -> RewriteCase:
    """Writes or exports the model unless it is there, and runs onnxruntime on it."""
    if case.name in BUILT_HERE:
        BUILT_HERE[case.name](case.source)
    elif not (case.source / "inputs.npz").exists():
        from benchmarks import zoo

        zoo.export(case.name, case.source)
    session = onnxruntime.InferenceSession(case.model, providers=["CPUExecutionProvider"])
    case.scratch.mkdir(parents=True, exist_ok=True)
    np.savez(case.scratch / "expected.npz", *session.run(None, case.feeds()))
    return case


def best_mutants(case: RewriteCase, count: int) -> list[str]:
    """Those of the greatest predicted gain that change a kernel, each of another kind."""
    options = Options(Precision(case.precision), level=1)
    mutants = analyse_mutants(case.model, options, find_backend(case.target))["mutants"]
    by_kind: dict[str, str] = {}
    for mutant in sorted(mutants, key=lambda mutant: -mutant["gain_us"]):
        if mutant["original_us"]:
            by_kind.setdefault(mutant["name"].partition("@")[0], mutant["name"])
    return list(by_kind.values())[:count]


def build(case: RewriteCase, level: int, mutant: str | None = None) -> Row:
    options = Options(Precision(case.precision), level, force_mutant=mutant)
    analysis = analyse(case.model, "model", options, find_backend(case.target))
    label = mutant or f"-O{level}"
    manifest = write_build(analysis, case.scratch / label) if case.on_gpu else describe_build(analysis)
    row = {
        "model": case.name,
        "build": label,
        "predicted_us": round(sum(kernel["time_us"] for kernel in manifest["kernels"]), 2),
        "launches": manifest["launches"],
        "rewrites": [rewrite["name"].partition("@")[0] for rewrite in manifest["rewrites"]],
    }
    if not case.on_gpu:
        row["error"] = case.error(list(interpret(analysis.program.graph, case.feeds()).values()))
    return row


def measure(case: RewriteCase, rows: list[Row]) -> None:
    """The builds take turns, so that a drifting clock treats all alike."""
    feeds, models = case.feeds(), [mlcc.load(case.scratch / row["build"]) for row in rows]
    turns = [[model.benchmark(feeds, rounds=5, replays=20) for model in models] for _ in range(3)]
    for row, model, times in zip(rows, models, zip(*turns, strict=True), strict=True):
        with model:
            row["error"] = case.error(model.run(None, feeds))
        row["measured_us"] = round(statistics.median(time_us for turn in times for time_us in turn), 2)


def build_all(cases: list[RewriteCase], mutant_count: int, jobs: int) -> dict[RewriteCase, list[Row]]:
    builds: dict[RewriteCase, list[Future[Row]]] = {case: [] for case in cases}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        listings = {}
        for case in (done.result() for done in as_completed([pool.submit(prepare, case) for case in cases])):
            if mutant_count:
                listings[pool.submit(best_mutants, case, mutant_count)] = case
            builds[case] += reversed([pool.submit(build, case, level) for level in (3, 1)])
        for listing in as_completed(listings):
            builds[listings[listing]] += [pool.submit(build, listings[listing], 1, name) for name in listing.result()]
    return {case: [future.result() for future in futures] for case, futures in builds.items()}


def print_table(results: dict[RewriteCase, list[Row]], on_gpu: bool) -> None:
    source = "measured" if on_gpu else "predicted"
    headings = [
        "Model",
        "Build",
        "Predicted, µs",
        *(["Measured, µs"] if on_gpu else []),
        f"Speed-up, {source}",
        "Launches",
    ]
    print(f"| {' | '.join(headings)} | Error | Rewrites beyond -O1 |\n|---|---|{'--:|' * (len(headings) - 1)}---|")
    for case, rows in results.items():
        for row in rows:
            times = [row["predicted_us"], *([row["measured_us"]] if on_gpu else [])]
            speed_up = f"{rows[0][f'{source}_us'] / times[-1]:.2f}" if row["right"] else "WRONG RESULT"
            added = Counter(row["rewrites"]) - Counter(rows[0]["rewrites"])
            rewrites = ", ".join(name if count == 1 else f"{count} x {name}" for name, count in added.items())
            cells = [case.name, row["build"], *times, speed_up, row["launches"], f"{row['error']:.1e}", rewrites]
            print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*ZOO, *BUILT_HERE])
    parser.add_argument("--precision", default="fp16", choices=list(MOST_ERROR))
    parser.add_argument("--mutants", type=int, default=2, help="how many to force on each model")
    parser.add_argument("--folder", type=Path, default=Path("build/zoo"), help="where the zoo's models are, or go")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    on_gpu = has_gpu()

    with TemporaryDirectory(prefix="mlcc-") as scratch:
        cases = []
        for name in dict.fromkeys(options.names):
            source = Path(scratch if name in BUILT_HERE else options.folder, name)
            cases.append(RewriteCase(name, source, Path(scratch, name), options.precision, on_gpu))

        results = build_all(cases, options.mutants, options.jobs)
        if on_gpu:
            for case, rows in results.items():
                measure(case, rows)

    everything = [row for rows in results.values() for row in rows]
    for row in everything:
        row["right"] = row["error"] <= MOST_ERROR[options.precision]
    where = f"Measured on {find_gpu().name}" if on_gpu else "No GPU: predictions for sm_90"
    print(f"{where}, {options.precision}\n")
    print_table(results, on_gpu)
    if options.json:
        options.json.write_text(json.dumps({"where": where, "rows": everything}, indent=1) + "\n")
    sys.exit(not all(row["right"] for row in everything))


if __name__ == "__main__":
    main()
