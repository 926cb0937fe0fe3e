"""The way through the compiler, from an imported graph to kernels that are ready to be written out."""

from __future__ import annotations

from dataclasses import dataclass

from mlcc.costing import Costing
from mlcc.ir import Graph, Node
from mlcc.options import Options, Vetting
from mlcc.passes.manager import Observer, Pass, PassManager, PassRecord
from mlcc.passes.pipeline import apply_precision, group_kernels, prepare
from mlcc.passes.search.levels import improve
from mlcc.passes.search.moves import Rewrite
from mlcc.passes.search.rounds import Outcome
from mlcc.plan.groups import Fusion
from mlcc.plan.kernels import Plan
from mlcc.plan.lowering import make_plan
from mlcc.problems import Access
from mlcc.schedules.database import Database
from mlcc.schedules.selection import schedule_plan
from mlcc.targets.executable import Chooser, Executable


@dataclass(frozen=True)
class Boundary:
    """A tensor between kernels, exposed as the output `name`. `launch` is the last one that writes it."""

    launch: int
    name: str
    node: Node


@dataclass(frozen=True, kw_only=True)
class Program(Executable):
    """An executable, with an account of how it came about."""

    graph: Graph
    passes: tuple[PassRecord, ...]
    rewrites: tuple[Rewrite, ...]
    alternatives: tuple[Graph, ...]  # Parts of the graph, as they are and as they could be, for the tuner.
    boundaries: tuple[Boundary, ...]


def lower(
    graph: Graph,
    options: Options,
    database: Database,
    *,
    choose: Chooser | None = None,
    observe: Observer | None = None,
    expose: bool = False,
    vet: Vetting = Vetting.NONE,
) -> Program:
    """Optimises, searches, fuses, plans and schedules, for the database's backend.

    `observe` sees the graph after each pass. With `expose`, every tensor between kernels is an output too.
    With `choose`, which picks schedules whatever they cost, there is nothing to search by. For `vet`, see
    `schedule_plan`.
    """
    backend, passes = database.backend, PassManager(graph, observe)
    graph = prepare(graph, options, passes)

    found = Outcome(graph) if choose else improve(graph, options, Costing(options, database), backend)
    if found.rewrites:
        graph = passes.run(Pass("search", lambda _: found.graph), graph)

    fusion = group_kernels(apply_precision(graph, options, passes), options, backend)
    exposed = _between_kernels(fusion) if expose else {}
    plan = make_plan(fusion, backend, extra_outputs=exposed)
    backend.check_limits(plan)

    buckets = options.level > 1
    scheduled = schedule_plan(plan, database, megakernel=options.megakernel, buckets=buckets, choose=choose, vet=vet)
    return Program(
        plan,
        scheduled.launches,
        scheduled.megakernel,
        graph=fusion.graph,
        passes=(*passes.records, PassRecord("fusion", fusion.graph.operation_count, len(plan.kernels))),
        rewrites=(*passes.rewrites, *found.rewrites),
        alternatives=found.alternatives,
        boundaries=_boundaries(plan, {**fusion.graph.outputs, **exposed}) if expose else (),
    )


def _between_kernels(fusion: Fusion) -> dict[str, Node]:
    inner = (node for node in fusion.graph.nodes if node in fusion.stored and node not in fusion.graph.results)
    return {f"mlcc.boundary.{number}": node for number, node in enumerate(inner)}


def _boundaries(plan: Plan, outputs: dict[str, Node]) -> tuple[Boundary, ...]:
    writer = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in kernel.accessed(Access.WRITE)}
    written = (port for port in plan.outputs if port.buffer in writer)
    found = (Boundary(writer[port.buffer], port.name, outputs[port.name]) for port in written)
    return tuple(sorted(found, key=lambda boundary: boundary.launch))
