"""Measures a quantised model's error, and keeps the most sensitive layers wider until that is small enough.

onnxruntime does the measuring. It loads a trial in a second, and is what the file is held to.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from mlcc.errors import CheckError
from mlcc.ir import Array
from mlcc.quantiser.samples import Sample, Samples, with_progress
from mlcc.quantiser.settings import Scheme
from mlcc.quantiser.source import Layer, Tap
from mlcc.quantiser.writing import Choices, Encoded, Writer
from mlcc.verify.reference import Reference

log = logging.getLogger("mlcc")

_PROBED_SAMPLES = 2


class Meter:
    def __init__(self, original: Path, writer: Writer, samples: Samples) -> None:
        self.writer, self.samples = writer, samples
        self._reference = Reference(original, logs=False)

    def error(self, choices: Choices, doing: str = "measuring the error") -> float:
        trial = self._session(self.writer.model(choices))
        return relative_error((trial.run(x), self._reference.run(x)) for x in with_progress(self.samples, doing))

    def sensitivities(self) -> dict[tuple[Layer, Scheme], float]:
        """The error when just one layer has one of its schemes, on the first samples."""
        cases = [(layer, scheme) for layer, ladder in self.writer.recipe.ladders.items() for scheme in ladder]
        model, switches = _switchable(self.writer, cases)
        probe = self._session(model)
        known = [(sample, probe.run(sample)) for sample in itertools.islice(self.samples, _PROBED_SAMPLES)]

        def error(case: tuple[Layer, Scheme]) -> float:
            switch: Sample = {switches[case]: np.array(True)}
            return relative_error((probe.run(sample | switch), expected) for sample, expected in known)

        return {case: error(case) for case in with_progress(cases, "ranking the layers")}

    def _session(self, model: onnx.ModelProto) -> Reference:
        return Reference(self.writer.source.path, model.SerializeToString(), logs=False)


def relative_error(pairs: Iterable[tuple[Mapping[str, Array], Mapping[str, Array]]]) -> float:
    """The relative L2 error over all the pairs of found and expected outputs, for the float output where it is most."""
    sums: defaultdict[tuple[bool, str], Array] = defaultdict(lambda: np.zeros(2))
    for found, expected in pairs:
        for name, wanted in expected.items():
            if not isinstance(wanted, np.ndarray) or wanted.dtype.kind not in "biuf":
                continue
            finite = np.isfinite(wanted)
            exact = wanted[finite].astype(np.float64)
            difference = found[name][finite] - exact if found[name].shape == wanted.shape else np.array(np.inf)
            sums[wanted.dtype.kind == "f", name] += np.square(difference).sum(), np.square(exact).sum()

    has_floats = any(is_float for is_float, _ in sums)
    errors = (math.sqrt(wrong / (size or 1)) for (is_float, _), (wrong, size) in sums.items() if is_float == has_floats)
    return max((math.inf if math.isnan(error) else error for error in errors), default=0)


def widen_until(meter: Meter, choices: Choices, max_error: float) -> tuple[Choices, float]:
    """The first choices, on the way from these to the float model, that are found to hold; and their error."""
    path = _widenings(meter, choices)
    errors: dict[int, float] = {}

    def holds(step: int) -> bool:
        errors[step] = meter.error(path[step], f"trying {step} of {len(path) - 1} widenings")
        return errors[step] <= max_error

    failing, holding = 0, len(path) - 1
    if not holds(holding):
        ((layer, scheme),) = path[holding].items()
        raise CheckError(
            f"no quantised model has an error of at most {max_error:g}",
            found=f"{errors[holding]:.2g} at best, with only {layer.name!r} as {scheme}",
            hint="a larger --max-error, or the float model",
        )
    while holding - failing > 1:
        middle = (failing + holding) // 2
        failing, holding = (failing, middle) if holds(middle) else (middle, holding)
    return path[holding], errors[holding]


def _widenings(meter: Meter, choices: Choices) -> list[Choices]:
    """Each widens the layer that does most harm by one step. The last has one layer left, at its widest."""
    sensitivities, ladders = meter.sensitivities(), meter.writer.recipe.ladders
    path = [dict(choices)]
    while present := path[-1]:
        layer, scheme = max(present.items(), key=sensitivities.__getitem__)
        wider = ladders[layer][ladders[layer].index(scheme) + 1 :]
        path.append(present | {layer: wider[0]} if wider else {x: own for x, own in present.items() if x is not layer})
    return list(path[:-1])


def _switchable(
    writer: Writer, cases: list[tuple[Layer, Scheme]]
) -> tuple[onnx.ModelProto, dict[tuple[Layer, Scheme], str]]:
    """The float model, with an optional input for each case that turns it on. Branches leave the others uncomputed."""
    switches = {case: writer.constant(np.array(False), "switch") for case in cases}
    layers = {node.output[0]: layer for layer, _ in cases for node in layer.nodes}

    def branch(nodes: list[onnx.NodeProto], constants: list[TensorProto], dtype: int) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(nodes[-1].name, dtype, None)
        return helper.make_graph(nodes, nodes[-1].name, [], [result], constants)

    def either(layer: Layer, original: str, options: Mapping[Scheme, Encoded]) -> Encoded:
        nodes, dtype = [writer.node("Identity", [original], "original")], layer.weights.data_type
        for scheme, encoded in options.items():
            taken, otherwise = branch(encoded.nodes, encoded.constants, dtype), branch(nodes, [], dtype)
            nodes = [
                writer.node("If", [switches[layer, scheme].name], "chosen", then_branch=taken, else_branch=otherwise)
            ]
        return Encoded(nodes, [])

    def operands(node: onnx.NodeProto) -> dict[int, Encoded]:
        if (layer := layers.get(next(iter(node.output), ""))) is None:
            return {}
        ladder, position = writer.recipe.ladders[layer], int(not layer.is_table)
        found = {
            position: either(layer, layer.weights.name, {scheme: writer.weights(layer, scheme) for scheme in ladder})
        }
        if ladder[0].quantises_activations:
            converted = writer.activation(Tap(node.input[0], layer.is_convolution), layer)
            found[0] = either(layer, node.input[0], {ladder[0]: converted})
        return found

    model = writer.spliced(operands)
    model.graph.initializer.extend(switches.values())
    model.graph.input.extend(helper.make_tensor_value_info(x.name, TensorProto.BOOL, []) for x in switches.values())
    return model, {case: tensor.name for case, tensor in switches.items()}
