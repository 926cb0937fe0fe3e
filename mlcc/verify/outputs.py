"""Compares a build's outputs with onnxruntime's."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlcc.description import Json
from mlcc.description.reading import file_inputs, file_outputs
from mlcc.description.stored import read_manifest
from mlcc.errors import DeviceError, InputError
from mlcc.flags import stored_options
from mlcc.importer import import_model
from mlcc.ir import Array, DType
from mlcc.options import Precision
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.runtime.members import find_member, find_members
from mlcc.targets.backend import find_backend
from mlcc.verify.comparison import BOUNDS, HALF_PRECISIONS, Comparison, compare
from mlcc.verify.gradients import GradientReference
from mlcc.verify.inputs import feeds_for, with_first_state
from mlcc.verify.plugged import PluggedReference, open_reference
from mlcc.verify.quantised import MARGIN, USUAL_SHARE, quantisation_spread
from mlcc.verify.randomness import compare_random_outputs
from mlcc.verify.reference import Reference, compiled_part
from mlcc.verify.running import RunResult, load_build, run_model
from mlcc.verify.trials import Trial, seeded_trials

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Verification:
    """How each output compared, and what was run to find that out."""

    manifest: Json
    feeds: dict[str, Array]
    emulated: bool
    outputs: dict[str, Array]
    comparisons: dict[str, Comparison]
    sizes: str = ""  # The variable sizes of seeded inputs, spelled out.
    also_passed: tuple[str, ...] = ()  # The sizes of the other trials that passed.
    source: str = Reference.source

    @property
    def failures(self) -> list[str]:
        return [name for name, comparison in self.comparisons.items() if not comparison.passed]


def verify(
    model: Path,
    folder: Path,
    inputs: Path | None = None,
    *,
    emulate: bool = False,
    target: str | None = None,
    plugins: Sequence[Path] = (),
) -> Verification:
    """Runs the build in `folder` and the file that it came from on the same inputs: those given, or seeded ones.

    The result is that of the first trial that fails, or else of the first trial.
    """
    manifest = read_manifest(find_member(folder, target))
    feeds = with_first_state(feeds_for(folder, inputs), manifest) if inputs else None
    log.info("loading %s into onnxruntime", model)
    part = compiled_part(model, manifest)
    reference = open_reference(model, part, plugins)
    if (options := stored_options(manifest, plugins)).gradient_of is not None:
        reference = GradientReference(reference, import_model(model, options).graph)
    _check_same_interface(reference, manifest, f"{folder} was not compiled from {model}")

    with load_build(folder, emulate=emulate, target=manifest["target"]) as build:
        if feeds is not None:
            run = run_model(build, feeds, manifest)  # First, since its errors say more about wrong inputs.
            return judge(model, manifest, Trial(feeds, reference.run(feeds)), run, reference)

        log.warning("these inputs are seeded; real ones are a better test, so pass some with --inputs IN.npz")
        passed: list[Verification] = []
        for trial in seeded_trials(model, manifest, reference, plugins):
            try:
                run = run_model(build, trial.feeds, manifest)
            except InputError as refusal:
                if not manifest.get("waits"):
                    raise
                log.warning("skipping seeded inputs that the build refuses: %s", refusal.message)
                continue

            verification = judge(model, manifest, trial, run, reference)
            if verification.failures:
                return replace(verification, also_passed=tuple(earlier.sizes for earlier in passed))
            passed.append(verification)

    if not passed:
        raise InputError("the build refuses all seeded inputs", hint="pass real ones with --inputs IN.npz")
    return replace(passed[0], also_passed=tuple(later.sizes for later in passed[1:]))


def targets_to_verify(folder: Path, wanted: str | None) -> list[str | None]:
    """Any GPU's code can be emulated, but a processor's runs only where its instructions do."""
    members = find_members(folder, wanted)
    if len(members) < 2:
        return [wanted]

    targets: list[str | None] = []
    for target in members:
        try:
            if target in CPU_TARGETS:
                find_backend(target).check_device()
            targets.append(target)
        except DeviceError:
            log.warning("%s is not verified, since this processor cannot run it", target)
    return targets or [wanted]


def judge(
    model: Path, manifest: Json, trial: Trial, run: RunResult, reference: Reference | None = None
) -> Verification:
    """Holds each output of a run to its bound."""
    expected = trial.expected
    comparisons = {
        port["name"]: compare(run.outputs[port["name"]], expected[port["name"]], bound_of(port, manifest))
        for port in file_outputs(manifest)
    }

    if reference and manifest.get("random"):
        comparisons |= compare_random_outputs(reference, trial.feeds, expected, run.outputs, comparisons)

    if not all(comparison.passed for comparison in comparisons.values()) and not isinstance(
        reference, PluggedReference
    ):
        noise = BOUNDS[Precision(manifest["precision"])] * USUAL_SHARE
        spreads = quantisation_spread(model, trial.feeds, expected, noise, compiled_part(model, manifest))
        for name, spread in spreads.items():
            comparisons[name] = _allowing(spread, comparisons[name], name, run.outputs[name], expected[name])

    source = (reference or Reference).source
    verification = Verification(
        manifest, trial.feeds, run.emulated, run.outputs, comparisons, trial.sizes, source=source
    )
    if reference and verification.failures:
        _warn_of_chaos(verification, reference, expected)
    return verification


def _warn_of_chaos(verification: Verification, reference: Reference, expected: Mapping[str, Array]) -> None:
    """Says if onnxruntime misses a bound too. The output still fails, since nothing shows that it is right."""
    with suppress(InputError):
        other = reference.optimised().run(verification.feeds)
        for name in verification.failures:
            own = compare(other[name], expected[name], verification.comparisons[name].bound)
            if own.error and not own.passed:
                log.warning(
                    "%r is chaotic: onnxruntime's own result moves by %.1e when it optimises the graph. Verify the "
                    "parts before and after the sensitive step, with --to and --from", name, own.error,
                )  # fmt: skip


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
    halves = [HALF_PRECISIONS[DType(name)] for name in port["half_types"]]
    return max(BOUNDS[precision] for precision in (Precision(manifest["precision"]), *halves))


def _check_same_interface(reference: Reference, manifest: Json, message: str) -> None:
    required = [port["name"] for port in file_inputs(manifest) if not port["optional"]]
    inputs, outputs = ([port["name"] for port in ports(manifest)] for ports in (file_inputs, file_outputs))
    if not set(reference.inputs) <= set(inputs) or set(reference.outputs) != set(outputs):
        raise InputError(
            message,
            found=f"the build takes {required} and gives {outputs}",
            needed=f"one that takes {reference.inputs} and gives {reference.outputs}",
            hint="compile the model again",
        )
