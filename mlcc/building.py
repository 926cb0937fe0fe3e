"""From an ONNX file to a build's folder. `compile`, `inspect`, `tune` and `verify` all go through these stages."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcc.compiler import Program, for_each_device, lower, shard
from mlcc.costing import Costing
from mlcc.description import RECIPE_FILE, TRACE_FILE, Json
from mlcc.description.manifest import make_manifest
from mlcc.description.mutants import describe_mutants
from mlcc.description.recipe import pack_recipe
from mlcc.description.sharding import describe_sharding
from mlcc.description.trace import Tracer, pack_trace
from mlcc.importer import ImportedModel, import_model
from mlcc.importer.cutting import cut_model
from mlcc.importer.model import opened
from mlcc.importer.outline import outline
from mlcc.importer.plugins.loading import Plugins
from mlcc.importer.program import ParsedModel
from mlcc.ir import Graph
from mlcc.ir.replaceable import replaceable_weights
from mlcc.library import Member, describe_library, write_members
from mlcc.options import Options, Vetting
from mlcc.schedules.database import Database
from mlcc.schedules.tasks import tasks_of
from mlcc.targets.backend import Backend

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Analysis:
    """Everything about a model short of its source. `sources` are the files that were read."""

    name: str
    program: Program
    backend: Backend
    manifest: Json  # What is known so far. Emitting completes it.
    trace: Json
    sources: tuple[Path, ...]
    options: Options
    database: Database


def read_model(model: Path, options: Options) -> ImportedModel:
    log.info("importing %s", model)
    imported = import_model(model, options)
    for notice in imported.notices:
        log.warning("%s", notice)
    return imported


def analyse(
    model: Path,
    name: str,
    options: Options,
    backend: Backend,
    *,
    records: Sequence[Path] = (),
    expose: bool = False,
    vet: Vetting = Vetting.NONE,
) -> Analysis:
    """Imports the file and lowers it. Of several devices it takes the fullest. For `expose` and `vet`, see `lower`."""
    return analyse_devices(model, name, options, backend, records=records, expose=expose, vet=vet, are_all=False)[0]


def analyse_devices(
    model: Path,
    name: str,
    options: Options,
    backend: Backend,
    *,
    records: Sequence[Path] = (),
    expose: bool = False,
    vet: Vetting = Vetting.NONE,
    is_alone: bool = True,
    are_all: bool = True,
) -> list[Analysis]:
    """For `are_all`, see `for_each_device`.

    Unless the target `is_alone` in its library, some of the records may well be for the others.
    """
    backend = backend.with_libraries(options.libraries)
    with replaceable_weights(options.refittable):
        imported, database = read_model(model, options), Database.load(backend, records)
        graph, operators = imported.graph, _operators_by_node(model, options)

        log.info("optimising %d nodes for %s", graph.operation_count, backend.target)
        sharding = None if expose else shard(graph, options, backend)

        def analysis_of(share: Graph) -> Analysis:
            tracer = Tracer(graph, operators)
            program = lower(share, options, database, observe=tracer.observe, expose=expose, vet=vet)
            manifest = make_manifest(graph, program, options, backend) | describe_sharding(sharding, program.plan.rank)
            sources = *imported.files, *records
            return Analysis(name, program, backend, manifest, tracer.finish(program), sources, options, database)

        analyses = for_each_device(analysis_of, graph, sharding, are_all=are_all)
    tasks = [task for analysis in analyses for task in tasks_of(analysis.program.plan)]
    database.warn_of_unused_files(tasks, of_other_targets=is_alone)
    return analyses


def analyse_mutants(model: Path, options: Options, backend: Backend, records: Sequence[Path] = ()) -> Json:
    """The model's mutants, with their regions and costs."""
    graph = read_model(model, options).graph
    log.info("costing mutants for %s", backend.target)
    return describe_mutants(graph, Costing(options, Database.load(backend, records)))


def describe_build(analysis: Analysis) -> Json:
    """The manifest that a build would have, less what only linking shows."""
    with replaceable_weights(analysis.options.refittable):
        return describe_library(analysis.name, analysis.program, analysis.backend, analysis.manifest)


def write_build(analysis: Analysis, folder: Path, *, link: bool = True) -> Json:
    """Replaces the build in `folder`, and returns its manifest. Without `link` it serves only the emulator."""
    return write_fleet([analysis], folder, link=link)


def write_fleet(analyses: Sequence[Analysis], folder: Path, *, link: bool = True) -> Json:
    """The same for one library of a model's several targets, the best first, or of all its ranks."""
    log.info("packing the weights and linking" if link else "writing the source")
    first = analyses[0]
    model_outline = outline(first.sources[0])

    def member(analysis: Analysis) -> Member:
        own = analysis.database.own
        recipe = pack_recipe(analysis.program.decisions, (*own.records, *own.races), model_outline)
        files = {TRACE_FILE: pack_trace(analysis.trace), RECIPE_FILE: recipe}
        return Member(analysis.program, analysis.backend, analysis.manifest, files)

    with replaceable_weights(first.options.refittable):
        return write_members(folder, first.name, [*map(member, analyses)], link=link)


def _operators_by_node(model: Path, options: Options) -> dict[str, str]:
    with opened(model) as (proto, _):
        part = cut_model(proto, options.from_tensors, options.to_tensors)
        return {step.name: step.title for step, _ in ParsedModel(part, Plugins(options.plugins)).steps()}
