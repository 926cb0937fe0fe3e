"""The way through the compiler, from an imported graph to kernels that are ready to be written out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlcc.costing import Costing
from mlcc.ir import Graph, Node
from mlcc.ir.groups import Fusion
from mlcc.options import Options, Precision
from mlcc.passes.pipeline import Pass, PassRecord, Runner, apply_precision, group_kernels, prepare
from mlcc.passes.search.levels import improve
from mlcc.passes.search.moves import Rewrite
from mlcc.passes.search.rounds import Outcome
from mlcc.plan.kernels import Plan
from mlcc.plan.limits import check_limits
from mlcc.plan.lowering import make_plan
from mlcc.plan.problems import Access
from mlcc.schedules.megakernel import megakernel_won, schedule_megakernel
from mlcc.schedules.records import Records
from mlcc.schedules.selection import Chooser, schedule_plan
from mlcc.targets.cuda.megakernel.tasks import Megakernel
from mlcc.targets.cuda.template import Launch
from mlcc.targets.gpus import Target


@dataclass(frozen=True)
class Boundary:
    """A tensor between kernels, exposed as the output `name`. `launch` is the last one that writes it."""

    launch: int
    name: str
    node: Node


@dataclass(frozen=True)
class Program:
    graph: Graph
    passes: tuple[PassRecord, ...]
    plan: Plan
    launches: tuple[Launch, ...]
    rewrites: tuple[Rewrite, ...] = ()
    alternatives: tuple[Graph, ...] = ()  # Parts of the graph, as they are and as they could be, for the tuner.
    boundaries: tuple[Boundary, ...] = ()
    megakernel: Megakernel | None = None  # If there is one, the launches are its parts.


def lower(
    graph: Graph,
    options: Options,
    target: Target,
    *,
    records: Records | None = None,
    choose: Chooser | None = None,
    observe: Callable[[str, Graph], None] | None = None,
    expose: bool = False,
) -> Program:
    """Optimises, searches, fuses, plans and schedules.

    `observe` sees the graph after each pass. With `expose`, every tensor between kernels is an output too.
    With `choose`, which picks schedules whatever they cost, there is nothing to search by.
    """
    records, runner = records or Records.load(), Runner(graph, observe)
    graph = prepare(graph, options, runner)
    found = Outcome(graph) if choose else improve(graph, options, Costing(options, target, records))
    if found.rewrites:
        graph = runner.run(Pass("search", lambda _: found.graph), graph)
    fusion = group_kernels(apply_precision(graph, options, runner), options)
    exposed = _between_kernels(fusion) if expose else {}
    plan = make_plan(fusion, exact=options.precision is Precision.FP32, extra_outputs=exposed)
    check_limits(plan)
    passes = (*runner.records, PassRecord("fusion", fusion.graph.operation_count, len(plan.kernels)))
    boundaries = _boundaries(plan, {**fusion.graph.outputs, **exposed}) if expose else ()
    is_megakernel = megakernel_won(plan, target, records) if options.megakernel is None else options.megakernel
    if is_megakernel and plan.kernels:
        launches, megakernel = schedule_megakernel(plan, target, choose, records)
    else:
        launches, megakernel = schedule_plan(plan, target, choose, records, buckets=options.level > 1), None
    rewrites = (*runner.rewrites, *found.rewrites)
    return Program(fusion.graph, passes, plan, launches, rewrites, found.alternatives, boundaries, megakernel)


def _between_kernels(fusion: Fusion) -> dict[str, Node]:
    inner = (node for node in fusion.graph.nodes if node in fusion.stored and node not in fusion.graph.results)
    return {f"mlcc.boundary.{number}": node for number, node in enumerate(inner)}


def _boundaries(plan: Plan, outputs: dict[str, Node]) -> tuple[Boundary, ...]:
    writer = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in kernel.accessed(Access.WRITE)}
    found = [
        Boundary(writer[port.buffer], port.name, outputs[port.name]) for port in plan.outputs if port.buffer in writer
    ]
    return tuple(sorted(found, key=lambda boundary: boundary.launch))
