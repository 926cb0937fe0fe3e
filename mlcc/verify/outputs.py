"""Compares a build's outputs with onnxruntime's."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcc.description import Json
from mlcc.description.stored import read_manifest
from mlcc.errors import InputError
from mlcc.ir import Array, DType
from mlcc.options import Precision
from mlcc.verify.comparison import BOUNDS, HALF_PRECISIONS, Comparison, compare
from mlcc.verify.inputs import feeds_for
from mlcc.verify.quantised import MARGIN, USUAL_SHARE, quantisation_spread
from mlcc.verify.reference import Reference
from mlcc.verify.running import run_build

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Verdict:
    """How each output compared, and what was run to find that out."""

    manifest: Json
    feeds: dict[str, Array]
    emulated: bool
    outputs: dict[str, Array]
    comparisons: dict[str, Comparison]

    @property
    def failures(self) -> list[str]:
        return [name for name, comparison in self.comparisons.items() if not comparison.passed]


def verify(model: Path, folder: Path, inputs: Path | None = None, *, emulate: bool = False) -> Verdict:
    """Runs the build in `folder` and the file that it came from on the same inputs."""
    manifest = read_manifest(folder)
    feeds = feeds_for(folder, inputs)
    log.info("loading %s into onnxruntime", model)
    reference = Reference(model)
    _check_same_interface(reference, manifest, f"{folder} was not compiled from {model}")
    run = run_build(folder, feeds, emulate=emulate)
    log.info("running onnxruntime")
    expected = reference.run(feeds)
    comparisons = {
        port["name"]: compare(run.outputs[port["name"]], expected[port["name"]], bound_of(port, manifest))
        for port in manifest["outputs"]
    }
    if not all(one.passed for one in comparisons.values()):
        noise = BOUNDS[Precision(manifest["precision"])] * USUAL_SHARE
        for name, spread in quantisation_spread(model, feeds, expected, noise).items():
            comparisons[name] = _allowing(spread, comparisons[name], name, run.outputs[name], expected[name])
    return Verdict(manifest, feeds, run.emulated, run.outputs, comparisons)


def _allowing(spread: float, plain: Comparison, name: str, found: Array, expected: Array) -> Comparison:
    """The comparison again, if onnxruntime's own output is less stable than the plain bound assumes."""
    if plain.passed or MARGIN * spread <= plain.bound or found.dtype != expected.dtype:
        return plain
    log.warning(
        "the model quantises its activations: rounding noise moves onnxruntime's own %r by %.1e, and the bound is %g "
        "times that", name, spread, MARGIN,
    )  # fmt: skip
    return compare(found.astype(np.float64), expected.astype(np.float64), MARGIN * spread)


def bound_of(port: Json, manifest: Json) -> float:
    """The build's bound, or that of a half type which the file itself computes this output in."""
    precisions = [Precision(manifest["precision"]), *(HALF_PRECISIONS[DType(one)] for one in port["half_types"])]
    return max(BOUNDS[precision] for precision in precisions)


def _check_same_interface(reference: Reference, manifest: Json, message: str) -> None:
    required = [port["name"] for port in manifest["inputs"] if not port["optional"]]
    inputs, outputs = ([port["name"] for port in manifest[key]] for key in ("inputs", "outputs"))
    if not set(reference.inputs) <= set(inputs) or set(reference.outputs) != set(outputs):
        raise InputError(
            message,
            found=f"the build takes {required} and gives {outputs}",
            needed=f"one that takes {reference.inputs} and gives {reference.outputs}",
            hint="compile the model again",
        )
