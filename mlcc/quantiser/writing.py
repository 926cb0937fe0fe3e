"""Writes quantised models, in ONNX's own QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlcc.files import replacing
from mlcc.ir import Array
from mlcc.quantiser.recipe import Recipe
from mlcc.quantiser.settings import Scheme
from mlcc.quantiser.source import Layer, Tap, graphs_in

Choices: TypeAlias = Mapping[Layer, Scheme]  # The other layers stay as they are.

_MOST_INLINE_BYTES = 2**31 - 2**26  # Protobuf ends at 2 GiB.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Encoded:
    """Weights or an activation: nodes whose last gives their values, and the constants that those read."""

    nodes: list[onnx.NodeProto]
    constants: list[TensorProto]
    error: float = 0  # Of rounding, for weights.


class Writer:
    """Makes any number of models from one recipe. Weights are rounded once, and lie in a file beside the source."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.source = recipe, recipe.source
        self._data = self.source.path.with_name("codes.data")
        self._encoded: dict[tuple[Layer, Scheme], Encoded] = {}
        self._activations: dict[Tap, Encoded] = {}
        graphs = list(graphs_in(self.source.model.graph))
        self._taken = {
            name for graph in graphs for node in graph.node for name in (node.name, *node.input, *node.output)
        }
        self._taken |= {tensor.name for graph in graphs for tensor in (*graph.initializer, *graph.input)}

    def fresh(self, stem: str) -> str:
        while stem in self._taken:
            stem += "_"
        self._taken.add(stem)
        return stem

    def node(self, operator: str, inputs: Sequence[str], stem: str, **attributes: Any) -> onnx.NodeProto:
        name = self.fresh(stem)
        return helper.make_node(operator, inputs, [name], name, **attributes)

    def constant(self, array: Array, stem: str) -> TensorProto:
        tensor = numpy_helper.from_array(array, self.fresh(stem))
        if len(tensor.raw_data) > 1024:
            with self._data.open("ab") as file:
                _move_out(tensor, tensor.raw_data, file, self._data.name)
        return tensor

    # ---- Weights and activations ----

    def weights(self, layer: Layer, scheme: Scheme) -> Encoded:
        if (layer, scheme) not in self._encoded:
            self._encoded[layer, scheme] = self._encode(layer, scheme)
        return self._encoded[layer, scheme]

    def _encode(self, layer: Layer, scheme: Scheme) -> Encoded:
        (rounded, error), group, stem = (
            self.recipe.rounded(layer, scheme),
            self.recipe.group(layer, scheme),
            layer.weights.name,
        )
        leading = [extent for axis, extent in enumerate(layer.weights.dims) if axis != layer.summed_axis]

        def in_file_order(matrix: Array) -> Array:
            return np.moveaxis(matrix.reshape(*leading, -1), -1, layer.summed_axis)

        if isinstance(group, int):
            scales, placement = in_file_order(rounded.scales), {"axis": layer.summed_axis, "block_size": rounded.group}
        else:
            scales, placement = rounded.scales.reshape(-1 if group == "channel" else ()), {"axis": layer.channel_axis}

        levels, codebook = in_file_order(rounded.levels), self.recipe.grid(scheme).codebook
        constants, nodes = [self.constant(scales, f"{stem}.scale")], []
        if codebook is None:
            constants.append(
                self.constant(levels.astype(ml_dtypes.int4) if scheme.bits == 4 else levels, f"{stem}.codes")
            )
            codes = constants[-1].name
        else:
            indices = np.searchsorted(codebook, levels).astype(ml_dtypes.uint4)
            constants += [self.constant(codebook, f"{stem}.codebook"), self.constant(indices, f"{stem}.codes")]
            nodes.append(self.node("Cast", [constants[2].name], f"{stem}.indices", to=TensorProto.INT32))
            nodes.append(self.node("Gather", [constants[1].name, nodes[0].name], f"{stem}.levels"))
            codes = nodes[1].name

        operands = [codes, constants[0].name]
        if scheme is Scheme.INT8:  # onnxruntime fuses only what has one.
            constants.append(self.constant(np.zeros(scales.shape, levels.dtype), f"{stem}.zero"))
            operands.append(constants[-1].name)
        nodes.append(self.node("DequantizeLinear", operands, f"{stem}.dequantised", **placement))
        return Encoded(nodes, constants, error)

    def activation(self, tap: Tap, layer: Layer) -> Encoded:
        """A tensor's way through its codes."""
        if tap not in self._activations:
            self._activations[tap] = self._convert(tap, layer)
        return self._activations[tap]

    def _convert(self, tap: Tap, layer: Layer) -> Encoded:
        conversion, dtype = self.recipe.activations[tap], helper.tensor_dtype_to_np_dtype(layer.weights.data_type)
        scale = np.maximum(np.array(conversion.scale, dtype), np.finfo(dtype).smallest_subnormal)
        constants, nodes = [self.constant(np.asarray(scale), f"{tap.tensor}.scale")], []
        typed = {
            "output_dtype": TensorProto.FLOAT8E4M3FN
        }  # Given a float8 zero point, onnxruntime drops a ReLU in front.
        if conversion.zero.dtype == np.uint8:
            constants.append(self.constant(conversion.zero, f"{tap.tensor}.zero"))
            typed = {}
        parameters = [tensor.name for tensor in constants]

        if conversion.smoothing is not None:
            constants.append(self._by_channel(1 / conversion.smoothing, layer, f"{tap.tensor}.smoothing"))
            nodes.append(self.node("Mul", [tap.tensor, constants[-1].name], f"{tap.tensor}.smoothed"))
        values = nodes[0].name if nodes else tap.tensor
        nodes.append(self.node("QuantizeLinear", [values, *parameters], f"{tap.tensor}.codes", **typed))
        nodes.append(self.node("DequantizeLinear", [nodes[-1].name, *parameters], f"{tap.tensor}.dequantised"))
        return Encoded(nodes, constants)

    def restored(self, tap: Tap, layer: Layer) -> Encoded:
        """The same, with any smoothing undone."""
        converted, smoothing = self.activation(tap, layer), self.recipe.activations[tap].smoothing
        if smoothing is None:
            return converted
        factors = self._by_channel(smoothing, layer, f"{tap.tensor}.unsmoothing")
        node = self.node("Mul", [converted.nodes[-1].name, factors.name], f"{tap.tensor}.restored")
        return Encoded([*converted.nodes, node], [*converted.constants, factors])

    def _by_channel(self, vector: Array, layer: Layer, stem: str) -> TensorProto:
        spatial = [1] * (len(layer.weights.dims) - 2)
        return self.constant(vector.astype(self.source.values(layer).dtype).reshape(-1, *spatial), stem)

    # ---- Models ----

    def model(self, choices: Choices) -> onnx.ModelProto:
        """Residuals and pools read an image's codes too, so that it is stored only as those."""
        layers = {node.output[0]: layer for layer in self.source.layers for node in layer.nodes}
        coded = {tap: layer for layer, scheme in choices.items() if scheme.quantises_activations for tap in layer.taps}
        restored = {tap: self.restored(tap, layer) for tap, layer in coded.items() if tap.is_image}

        def operands(node: onnx.NodeProto) -> dict[int, Encoded]:
            layer = layers.get(next(iter(node.output), ""))
            if layer is None:
                taps = {position: Tap(name, True) for position, name in enumerate(node.input)}
                return {position: restored[tap] for position, tap in taps.items() if tap in restored}
            if layer not in choices:
                return {}
            found = {int(not layer.is_table): self.weights(layer, choices[layer])}
            if choices[layer].quantises_activations:
                found[0] = self.activation(Tap(node.input[0], layer.is_convolution), layer)
            return found

        return self.spliced(operands)

    def spliced(self, operands: Callable[[onnx.NodeProto], Mapping[int, Encoded]]) -> onnx.ModelProto:
        """The source with other operands, by their positions, for each node."""
        model = onnx.ModelProto()
        model.CopyFrom(self.source.model)
        graph, added = model.graph, set[str]()
        del graph.node[:]
        for node in self.source.model.graph.node:
            inputs = list(node.input)
            for position, encoded in operands(node).items():
                inputs[position] = encoded.nodes[-1].name
                graph.node.extend(own for own in encoded.nodes if own.name not in added)
                graph.initializer.extend(own for own in encoded.constants if own.name not in added)
                added |= {own.name for own in encoded.nodes} | {own.name for own in encoded.constants}
            graph.node.append(node)
            graph.node[-1].input[:] = inputs

        used = {name for own in graphs_in(graph) for node in own.node for name in node.input}
        used |= {port.name for own in graphs_in(graph) for port in (*own.input, *own.output)}
        kept = [tensor for tensor in graph.initializer if tensor.name in used]
        del graph.initializer[:]
        graph.initializer.extend(kept)
        return model


def save(model: onnx.ModelProto, folder: Path, path: Path) -> list[Path]:
    """Takes the model's data out of `folder`, into the file itself if it fits. Returns the files written."""
    tensors = [
        x for graph in graphs_in(model.graph) for x in graph.initializer if x.data_location == TensorProto.EXTERNAL
    ]
    places = [{entry.key: entry.value for entry in tensor.external_data} for tensor in tensors]

    def content(place: Mapping[str, str]) -> bytes:
        with (folder / place["location"]).open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            return file.read(int(place["length"]))

    if model.ByteSize() + sum(int(place["length"]) for place in places) <= _MOST_INLINE_BYTES:
        for tensor, place in zip(tensors, places, strict=True):
            tensor.raw_data, tensor.data_location = content(place), TensorProto.DEFAULT
            del tensor.external_data[:]
        with replacing(path) as file:
            file.write(model.SerializeToString())
        return [path]

    data = path.with_name(f"{path.name}.data")
    with replacing(path) as file, replacing(data) as data_file:
        for tensor, place in zip(tensors, places, strict=True):
            _move_out(tensor, content(place), data_file, data.name)
        file.write(model.SerializeToString())
    return [path, data]


def _move_out(tensor: TensorProto, content: bytes, file: BinaryIO, location: str) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": file.tell(), "length": len(content)}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(content)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
