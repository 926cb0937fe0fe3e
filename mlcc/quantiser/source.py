"""The float model, made ready to quantise, and its layers."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, version_converter

from mlcc.errors import ModelError
from mlcc.importer.files import read_model
from mlcc.importer.tensors import TensorReader
from mlcc.ir import Array
from mlcc.verify.reference import FATAL_ONLY

log = logging.getLogger("mlcc")

STANDARD_DOMAINS = "", "ai.onnx"
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16
_FEWEST_IN_TABLE = 1 << 14
_FIRST_OPSET_WITH_HALF_SCALES = 19


class Tap(NamedTuple):
    """A tensor that a layer reads."""

    tensor: str
    is_image: bool  # Its channels are then its second axis, and not its last.


@dataclass(eq=False)
class Layer:
    """A constant that products multiply or that a gather looks up, with all the nodes that use it alike."""

    weights: TensorProto
    operator: str
    channel_axis: int  # Of the weights: the one that runs over output channels, or over a table's rows.
    nodes: list[onnx.NodeProto] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.nodes[0].name or self.weights.name)

    @property
    def is_table(self) -> bool:
        return self.operator == "Gather"

    @property
    def is_convolution(self) -> bool:
        return self.operator == "Conv"

    @property
    def is_grouped(self) -> bool:
        return any(attribute.name == "group" and attribute.i > 1 for attribute in self.nodes[0].attribute)

    @property
    def summed_axis(self) -> int:
        """Of the weights: the one that runs over input channels."""
        return 1 - self.channel_axis

    @property
    def taps(self) -> list[Tap]:
        return [] if self.is_table else list(dict.fromkeys(Tap(x.input[0], self.is_convolution) for x in self.nodes))

    @property
    def size(self) -> int:
        return int(np.prod(self.weights.dims))


class Source:
    """A copy of the model in `folder`, with batch norms and constants folded, and its weights in another file."""

    def __init__(self, original: Path, folder: Path, least_opset: int) -> None:
        self.path = folder / "float.onnx"
        _simplify(original, self.path)
        self.model = read_model(self.path)
        self._reader = TensorReader(self.path)

        has_halves = any(tensor.data_type == TensorProto.FLOAT16 for tensor in self.model.graph.initializer)
        self._upgrade(max(least_opset, _FIRST_OPSET_WITH_HALF_SCALES * has_halves), original)
        self.layers = [layer for layer in _layers_of(self.model.graph) if np.isfinite(self.values(layer)).all()]
        if not self.layers:
            needed = "a Conv, MatMul, Gemm or large Gather with constant float weights, outside any branch or loop"
            raise ModelError(f"{original} has no layer to quantise", needed=needed, hint="start from the float model")

    def values(self, layer: Layer) -> Array:
        return self._reader.read(layer.weights)

    def _upgrade(self, opset: int, original: Path) -> None:
        domains = {node.domain for graph in graphs_in(self.model.graph) for node in graph.node} | set(STANDARD_DOMAINS)
        used = [entry for entry in self.model.opset_import if entry.domain in domains]
        del self.model.opset_import[:]
        self.model.opset_import.extend(used)

        present = max((entry.version for entry in used if entry.domain in STANDARD_DOMAINS), default=opset)
        if present < opset:
            try:
                self.model = version_converter.convert_version(self.model, opset)
            except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
                message = f"this format needs opset {opset}, and onnx cannot convert {original} from {present}"
                raise ModelError(message, found=str(error).strip(), hint=f"export it at opset {opset}") from error
        least_ir = helper.find_min_ir_version_for(list(self.model.opset_import), ignore_unknown=True)
        self.model.ir_version = max(self.model.ir_version, least_ir, 4)


def required_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    defaults = {tensor.name for tensor in graph.initializer}
    return [port for port in graph.input if port.name not in defaults]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def _simplify(original: Path, simplified: Path) -> None:
    """By onnxruntime's basic optimisations, which write only standard operators."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    model = read_model(original)
    weights = {tensor.name for tensor in model.graph.initializer if tensor.dims and tensor.data_type in _FLOATS}
    ports = [port for port in model.graph.input if port.name not in weights]
    if len(ports) < len(model.graph.input) and model.ir_version >= 4:
        log.warning(
            "%d inputs that have weights as their defaults become constants", len(model.graph.input) - len(ports)
        )
    del model.graph.input[:]
    model.graph.input.extend(ports)
    model.ir_version = max(model.ir_version, 4)  # Before it, every initializer had to be an input.

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.log_severity_level, settings.optimized_model_filepath = FATAL_ONLY, str(simplified)
    entries = {
        "model_external_initializers_file_folder_path": str(original.parent),
        "optimized_model_external_initializers_file_name": "float.data",
        "optimized_model_external_initializers_min_size_in_bytes": "1024",
        "disable_prepacking": "1",
    }
    for key, value in entries.items():
        settings.add_session_config_entry(f"session.{key}", value)
    try:
        onnxruntime.InferenceSession(
            model.SerializeToString(), settings, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
    except Exception as error:  # Its exceptions have no common base.
        raise ModelError(f"onnxruntime cannot load {original}", found=str(error).strip()) from error


def _layers_of(graph: onnx.GraphProto) -> list[Layer]:
    fed = {port.name for port in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
    layers: dict[tuple[str, str, int], Layer] = {}
    for node in graph.node:
        if node.domain not in STANDARD_DOMAINS or node.op_type not in ("Conv", "MatMul", "Gemm", "Gather"):
            continue
        weights = constants.get(node.input[node.op_type != "Gather"])
        if weights and weights.data_type in _FLOATS and (axis := _channel_axis(node, list(weights.dims))) is not None:
            layers.setdefault((weights.name, node.op_type, axis), Layer(weights, node.op_type, axis)).nodes.append(node)
    return list(layers.values())


def _channel_axis(node: onnx.NodeProto, shape: list[int]) -> int | None:
    """None for a use that is not quantised."""
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    if 0 in shape or (node.op_type != "Conv" and len(shape) != 2) or attributes.get("transA"):
        return None
    if node.op_type == "Gather":
        return 0 if not attributes.get("axis") and shape[0] * shape[1] >= _FEWEST_IN_TABLE else None
    return 0 if node.op_type == "Conv" or attributes.get("transB") else 1
