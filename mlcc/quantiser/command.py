"""Quantises one file."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import TensorProto

from mlcc.errors import InputError, ModelError
from mlcc.files import check_distinct
from mlcc.importer.model import opened
from mlcc.quantiser.recipe import Recipe
from mlcc.quantiser.samples import Samples, with_progress
from mlcc.quantiser.search import Meter, widen_until
from mlcc.quantiser.settings import Settings
from mlcc.quantiser.source import Layer, Source, graphs_in, required_inputs
from mlcc.quantiser.writing import Choices, Writer, save

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class LayerChoice:
    name: str
    operator: str
    weights: int  # How many it has.
    format: str  # One of `--format`'s, or `float`.
    is_smoothed: bool
    weight_error: float


@dataclass(frozen=True)
class Report:
    """What `mlcc.quantize` did. The errors are relative L2 errors on the calibration data, if there was any."""

    path: Path
    bytes_before: int
    bytes_after: int
    layers: tuple[LayerChoice, ...]
    error: float | None
    error_before_widening: float | None


def quantise_file(path: Path, output: Path, settings: Settings, data: Path | None, bound: int) -> Report:
    with opened(path) as (model, _):
        inputs = required_inputs(model.graph)
        tensors = (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer)
        external = (x.external_data for x in tensors if x.data_location == TensorProto.EXTERNAL)
        files = {
            path,
            *(path.parent / entry.value for entries in external for entry in entries if entry.key == "location"),
        }
    check_distinct(output, *files, data)
    check_distinct(output.with_name(f"{output.name}.data"), *files)
    if output.is_dir():
        raise InputError(f"{output} is a folder", needed="the name of an .onnx file to write")
    samples = Samples(data, inputs) if data else None

    with TemporaryDirectory(prefix="mlcc-") as folder:
        log.info("folding constants and batch norms")
        recipe = Recipe(Source(path, Path(folder), settings.least_opset), settings, samples, bound)
        if not recipe.ladders:
            raise ModelError(f"no layer of {path} gains from --format {settings.scheme}", hint="--format int8")

        writer = Writer(recipe)
        choices: Choices = {layer: ladder[0] for layer, ladder in recipe.ladders.items()}
        for layer, scheme in with_progress(choices.items(), "rounding the weights"):
            writer.weights(layer, scheme)

        meter = Meter(path, writer, samples) if samples else None
        error = first_error = meter.error(choices) if meter else None
        if meter and settings.max_error is not None and (error or 0) > settings.max_error:
            choices, error = widen_until(meter, choices, settings.max_error)

        layers = tuple(_describe(layer, choices, writer) for layer in recipe.source.layers)
        written = save(writer.model(choices), Path(folder), output)
    before, after = (sum(file.stat().st_size for file in own) for own in (files, written))
    return Report(output, before, after, layers, error, first_error)


def _describe(layer: Layer, choices: Choices, writer: Writer) -> LayerChoice:
    if (scheme := choices.get(layer)) is None:
        return LayerChoice(layer.name, layer.operator, layer.size, "float", False, 0)
    is_smoothed = scheme.quantises_activations and writer.recipe.activations[layer.taps[0]].smoothing is not None
    return LayerChoice(
        layer.name, layer.operator, layer.size, scheme.value, is_smoothed, writer.weights(layer, scheme).error
    )
