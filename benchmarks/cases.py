"""What is timed, and the steps from a model's name to a checked time: export, build, measure."""

from __future__ import annotations

import json
import math
import statistics
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import mlcc
from benchmarks import variable_shapes
from benchmarks.peers import MOST_ERROR
from mlcc.files import replacing, write_arrays
from mlcc.quantiser.settings import Scheme
from mlcc.schedules import database
from mlcc.verify import quantised
from mlcc.verify.reference import Reference

Row = dict[str, Any]

MODELS = ["resnet50_b1", "mobilenetv2_b1", "csrnet_b1", "bert_b1", "vit_b1", "gpt2_s512", "resnet50_b32", "bert_b32"]
DECODER, EXPORTED_DECODER = "llama1b_decode", "llama1b_export"
VARIABLE_MODEL = "bert_variable"
TINY_MODEL, TINY_VARIABLE_MODEL = "tiny", "tiny_variable"  # For rehearsals. They need no PyTorch.
_NO_FUSIONS = "csrnet_b1"  # Of layers, to speak of. But in strict float32 it is all Winograd's convolutions.
_IN_BYTES = "resnet50_b32", TINY_MODEL


@dataclass(frozen=True)
class Case:
    """One row of results.

    `build` is `default`, `untuned` to do without the shipped records, `state` to keep a decoder's cache, `fused` to
    fuse across layers, or a format to quantise to. A model with variable sizes is run at a `shape`, such as `8x128`,
    and its `build` is `static` for that shape alone, or `variable`.
    """

    model: str
    precision: str
    build: str = "default"
    shape: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.model, self.precision, self.build != "default" and self.build, self.shape]))

    @staticmethod
    def of(row: Row) -> Case:
        return Case(row["model"], row["precision"], row["build"], row["shape"])

    @property
    def is_quantised(self) -> bool:
        return self.build in list(Scheme)

    @property
    def sample(self) -> Path:
        """The folder of its inputs and expected output, within the zoo's."""
        return Path(self.model, self.build if self.is_quantised else self.shape)

    @property
    def library(self) -> Path:
        """The folder of its build, within the zoo's. One variable build serves every shape."""
        suffix = {"default": "", "static": f"-{self.shape}"}.get(self.build, f"-{self.build}")
        return Path(self.model, self.precision + suffix)


def groups(models: list[str], decoders: list[str], exports: list[str], variable_model: str) -> dict[str, list[Case]]:
    """The cases of each table, most valuable first."""
    return {
        "fp16": [Case(model, "fp16") for model in models],
        "decoder": [Case(model, "fp16") for model in decoders],
        "state": [Case(model, "fp16", "state") for model in exports],
        "quantised": [
            *(Case(model, "fp16", "int8") for model in models if model in _IN_BYTES),
            *(Case(model, "fp16", format) for model in decoders for format in ("w8", "w4")),
        ],
        "fused": [
            *(Case(model, "fp16", "fused") for model in models if model != _NO_FUSIONS),
            *(Case(model, "fp32", build) for model in models if model == _NO_FUSIONS for build in ("default", "fused")),
        ],
        "tf32": [Case(model, "tf32") for model in models],
        "variable": [
            Case(variable_model, "fp16", build, shape)
            for shape in variable_shapes.SHAPES
            for build in ("static", "variable")
        ],
        "untuned": [Case(model, "fp16", "untuned") for model in models],
    }


GROUPS = groups(MODELS, [DECODER], [EXPORTED_DECODER], VARIABLE_MODEL)
AUTOTUNED_CASE = Case("gpt2_s512", "fp16")  # The only one on which PyTorch's max-autotune mode has been the faster.
REHEARSAL_GROUPS = groups([TINY_MODEL], [], [], TINY_VARIABLE_MODEL)


def export(zoo_folder: Path, model: str) -> None:
    """Writes the model, its inputs and onnxruntime's first output, unless they are there."""
    folder = zoo_folder / model
    is_variable = model in (VARIABLE_MODEL, TINY_VARIABLE_MODEL)
    samples = [folder / shape for shape in variable_shapes.SHAPES] if is_variable else [folder]

    if not all((sample / "inputs.npz").exists() for sample in samples):  # They are written last.
        _write_model(folder)
        if is_variable:
            for sample in samples:
                variable_shapes.write_inputs(sample, sample.name)

    for sample in samples:
        if not (sample / "expected.npy").exists():
            _write_expected(folder / "model.onnx", sample)


def _write_model(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name == VARIABLE_MODEL:
        variable_shapes.export(folder / "model.onnx")
    elif folder.name == TINY_VARIABLE_MODEL:
        variable_shapes.export_tiny(folder / "model.onnx", "batch, seq")
    elif folder.name == TINY_MODEL:
        variable_shapes.export_tiny(folder / "model.onnx", "1, 128")
        variable_shapes.write_inputs(folder, "1x128")
    else:
        from benchmarks import zoo

        zoo.export(folder.name, folder)


def _write_expected(model: Path, sample: Path) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    expected = session.run(None, dict(np.load(sample / "inputs.npz")))[0]
    with replacing(sample / "expected.npy") as file:
        np.save(file, expected)


def build(zoo_folder: Path, case: Case, target: str) -> None:
    """Compiles an exported model."""
    dims: dict[str, Any] = {}
    if case.shape:
        dims = variable_shapes.RANGES if case.build == "variable" else variable_shapes.sizes(case.shape)

    model, output = zoo_folder / case.model / "model.onnx", zoo_folder / case.library
    if case.is_quantised:
        model = _quantise(model, zoo_folder / case.sample, Scheme(case.build))
    flags = {"state": {"state": "past_key_values.*=present.*"}, "fused": {"fuse_layers": True}}.get(case.build, {})
    with no_shipped_records() if case.build == "untuned" else nullcontext():
        mlcc.compile(model, target=target, output=output, precision=case.precision, dims=dims, **flags)

    if case.build == "untuned" and any(kernel["time_source"] == "measured" for kernel in _manifest(output)["kernels"]):
        raise RuntimeError(f"{output} was built from records, so it is not untuned")


def _quantise(model: Path, sample: Path, scheme: Scheme) -> Path:
    """By plain rounding, since only its speed matters. It is held to onnxruntime's result for the new file."""
    feeds, path = dict(np.load(model.with_name("inputs.npz"))), sample / "model.onnx"
    write_arrays(sample / "inputs.npz", feeds)
    calibration = sample / "calibration.npz" if scheme.quantises_activations else None
    if calibration:
        write_arrays(calibration, {name: array[None] for name, array in feeds.items()})
    mlcc.quantize(model, path, scheme, calibration=calibration, method="minmax")

    expected = Reference(path).run(feeds)
    first, noise = next(iter(expected)), quantised.USUAL_SHARE * MOST_ERROR
    spread = quantised.quantisation_spread(path, feeds, expected, noise) if calibration else {}
    np.save(sample / "expected.npy", expected[first])
    np.save(sample / "bound.npy", max(MOST_ERROR, quantised.MARGIN * spread.get(first, 0)))  # As `mlcc verify` has it.
    return path


def no_shipped_records() -> AbstractContextManager[object]:
    """Hides them even from a process that has already read and cached them."""
    return mock.patch.object(database, "shipped_records", lambda backend: database.RecordIndex((), backend.target))


def measure(zoo_folder: Path, case: Case, card: Row, *, emulate: bool = False, profile: bool = False) -> Row:
    """Checks a build, and times it if it is right and on a GPU. The floor needs the rates of `peers.measure_card`."""
    feeds = dict(np.load(zoo_folder / case.sample / "inputs.npz"))
    expected = np.load(zoo_folder / case.sample / "expected.npy")
    manifest = _manifest(zoo_folder / case.library)

    with mlcc.load(zoo_folder / case.library, emulate=emulate) as model:
        cache = {name: feeds.pop(name) for name in model.state_interface.tensors}
        model.state.write(cache)
        error = _relative_error(model.run(None, feeds)[0], expected)
        model.state.write(cache)
        if not error <= (np.load(zoo_folder / case.sample / "bound.npy") if case.is_quantised else MOST_ERROR):
            return {"status": "wrong", "reason": f"the relative error is {error:.2g}"}

        row: Row = {"status": "right", "error": float(f"{error:.2g}"), "launches": manifest["launches"]}
        if not emulate:
            row["us"] = round(statistics.median(model.benchmark(feeds, rounds=15, replays=20)), 1)
        if profile:
            row["kernels"] = _with_times(manifest["kernels"], model.profile(feeds, seconds=1.5))

    if "tflops" in card:
        row["floor_us"] = round(_floor_us(manifest, card), 1)

    # The manifest names the forms of the usual sizes only.
    if case.build != "variable" or case.shape == variable_shapes.USUAL_SHAPE:
        row["forms"] = sorted({kernel["form"] for kernel in manifest["kernels"]})
    return row


def _manifest(folder: Path) -> Row:
    return dict(json.loads((folder / "manifest.json").read_bytes()))


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return math.inf
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _with_times(kernels: list[Row], times_us: list[float]) -> list[Row]:
    return [
        {key: kernel[key] for key in ("name", "template", "schedule", "flops", "bytes")} | {"us": round(us, 2)}
        for kernel, us in zip(kernels, times_us, strict=True)
    ]


def _floor_us(manifest: Row, card: Row) -> float:
    """The longer of the arithmetic and of reading the weights, at the card's measured rates."""
    tflops = card["tflops"] / (2 if manifest["precision"] == "tf32" else 1)
    # Of an embedding table, a run may read next to nothing.
    weights_bytes = min(manifest["memory"]["weights_bytes"], manifest["bytes"])
    return float(max(manifest["flops"] / tflops / 1e6, weights_bytes / card["gb_per_s"] / 1e3))
