"""Compares a build's outputs with onnxruntime's."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from mlcc.description import Json
from mlcc.description.stored import read_manifest
from mlcc.errors import InputError
from mlcc.ir import Array, DType
from mlcc.options import Precision
from mlcc.verify.comparison import BOUNDS, HALF_PRECISIONS, Comparison, compare
from mlcc.verify.inputs import feeds_for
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
    return Verdict(manifest, feeds, run.emulated, run.outputs, comparisons)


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
