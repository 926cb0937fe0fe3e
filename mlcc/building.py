"""From an ONNX file to a build's folder: the compiler, the description of what it did, and the library's writer."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlcc.compiler import Program, lower
from mlcc.costing import Costing
from mlcc.description import TRACE_FILE, Json
from mlcc.description.manifest import make_manifest
from mlcc.description.mutants import describe_mutants
from mlcc.description.trace import Tracer, pack_trace
from mlcc.importer import import_model
from mlcc.importer.model import opened
from mlcc.importer.program import Program as OnnxProgram
from mlcc.options import Options
from mlcc.runtime import native_target
from mlcc.schedules.records import Records
from mlcc.schedules.spills import avoid_spills
from mlcc.targets.cuda.library import write_library
from mlcc.targets.gpus import Target, find_target, target_of_gpu

log = logging.getLogger("mlcc")

_KERNELS_PER_MESSAGE = 4


@dataclass(frozen=True)
class Analysis:
    """Everything about a model short of its library. `sources` are the files that were read."""

    program: Program
    target: Target
    manifest: Json
    trace: Json
    sources: tuple[Path, ...]


def choose_target(name: str) -> Target:
    """The target that `name` spells. Only `native` looks at this machine."""
    return target_of_gpu(native_target()) if name.lower() == "native" else find_target(name)


def analyse(
    model: Path,
    name: str,
    options: Options,
    target: Target,
    *,
    records: Sequence[Path] = (),
    expose: bool = False,
    with_nvcc: bool = False,
) -> Analysis:
    """Imports, optimises, fuses and schedules.

    With `expose`, every tensor between kernels is an output too. `with_nvcc` rejects schedules that turn out to spill.
    """
    log.info("importing %s", model)
    operators = _operators_by_node(model)
    imported = import_model(model, options)
    for notice in imported.notices:
        log.warning("%s", notice)
    log.info("optimising %d nodes for %s", imported.graph.operation_count, target.name)
    tracer = Tracer(imported.graph, operators)
    tuned = Records.load(records)
    program = lower(imported.graph, options, target, records=tuned, observe=tracer.observe, expose=expose)
    if with_nvcc and not program.megakernel:
        log.info("compiling %d kernels", len(program.launches))
        program = replace(program, launches=avoid_spills(program.launches, target, tuned, _log_progress))
    manifest = make_manifest(name, imported.graph, program, options, target)
    return Analysis(program, target, manifest, tracer.finish(program), (*imported.files, *records))


def analyse_mutants(model: Path, options: Options, target: Target, records: Sequence[Path] = ()) -> Json:
    """The model's mutants, with their regions and costs."""
    log.info("importing %s", model)
    graph = import_model(model, options).graph
    log.info("costing mutants for %s", target.name)
    return describe_mutants(graph, Costing(options, target, Records.load(records)))


def write_build(analysis: Analysis, folder: Path, *, link: bool = True) -> None:
    """Replaces the build in `folder`. Without `link` it needs no nvcc, and serves only the emulator."""
    program, manifest = analysis.program, analysis.manifest
    log.info("packing the weights and linking" if link else "writing the source")
    write_library(
        folder, manifest["name"], program.plan, program.launches, analysis.target, manifest,
        megakernel=program.megakernel, link=link,
        extra_files={TRACE_FILE: pack_trace(analysis.trace)},
    )  # fmt: skip


def _log_progress(done: int, total: int) -> None:
    if done % _KERNELS_PER_MESSAGE == 0 and done < total:
        log.info("compiled %d of %d distinct kernels", done, total)


def _operators_by_node(model: Path) -> dict[str, str]:
    with opened(model) as (proto, _):
        return {step.name: step.title for step, _ in OnnxProgram(proto).steps()}
