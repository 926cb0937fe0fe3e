"""From an ONNX file to a build's folder: the compiler, the description of what it did, and the library's writer."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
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
from mlcc.targets.cuda.library import write_library
from mlcc.targets.gpus import Target, find_target

log = logging.getLogger("mlcc")

_KERNELS_PER_MESSAGE = 4


@dataclass(frozen=True)
class Analysis:
    """Everything about a model that can be had without nvcc. `sources` are the files that were read."""

    program: Program
    target: Target
    manifest: Json
    trace: Json
    sources: tuple[Path, ...]


def choose_target(name: str) -> Target:
    """The target that `name` spells. Only `native` looks at this machine."""
    return find_target(native_target() if name.lower() == "native" else name)


def analyse(
    model: Path, name: str, options: Options, target: Target, *, records: Sequence[Path] = (), expose: bool = False
) -> Analysis:
    """Imports, optimises, fuses and schedules. With `expose`, every tensor between kernels is an output too."""
    log.info("importing %s", model)
    operators = _operators_by_node(model)
    imported = import_model(model, options)
    for notice in imported.notices:
        log.warning("%s", notice)
    log.info("optimising %d nodes for %s", imported.graph.operation_count, target.name)
    tracer = Tracer(imported.graph, operators)
    tuned = Records.load(records)
    program = lower(imported.graph, options, target, records=tuned, observe=tracer.observe, expose=expose)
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

    def progress(done: int, total: int) -> None:
        if done == total:
            log.info("linking")
        elif done % _KERNELS_PER_MESSAGE == 0:
            log.info("compiled %d of %d distinct kernels", done, total)

    program, manifest = analysis.program, analysis.manifest
    log.info("%s %d kernels", "compiling" if link else "writing", len(program.launches))
    write_library(
        folder, manifest["name"], program.plan, program.launches, analysis.target, manifest,
        megakernel=program.megakernel, link=link, progress=progress,
        extra_files={TRACE_FILE: pack_trace(analysis.trace)},
    )  # fmt: skip


def _operators_by_node(model: Path) -> dict[str, str]:
    with opened(model) as (proto, _):
        return {step.name: step.title for step, _ in OnnxProgram(proto).steps()}
