"""The way through the compiler, from an imported graph to kernels that are ready to be written out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlcc.ir import Graph, Node, verify
from mlcc.ir.groups import Fusion
from mlcc.options import Options, Precision
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.fusion import fuse
from mlcc.passes.fusion.legalise import legalise
from mlcc.passes.pipeline import PassRecord, optimise
from mlcc.plan.kernels import Plan
from mlcc.plan.lowering import make_plan
from mlcc.plan.problems import Access
from mlcc.schedules.records import Records
from mlcc.schedules.selection import Chooser, schedule_plan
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
    rewrites: tuple[object, ...] = ()
    boundaries: tuple[Boundary, ...] = ()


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
    """Optimises, fuses, plans and schedules.

    `observe` sees the graph after each pass. With `expose`, every tensor between kernels is an output too.
    """
    exact = options.precision is Precision.FP32
    graph, passes = optimise(graph, options, observe)
    graph = drop_dead_nodes(legalise(graph, strict_float32=exact))
    verify(graph, "legalise")
    fusion = fuse(graph, enabled=options.level > 0)
    exposed = _between_kernels(fusion) if expose else {}
    plan = make_plan(fusion, exact=exact, extra_outputs=exposed)
    passes = (*passes, PassRecord("fusion", graph.operation_count, len(plan.kernels)))
    boundaries = _boundaries(plan, {**graph.outputs, **exposed}) if expose else ()
    launches = schedule_plan(plan, target, choose, records, buckets=options.level > 1)
    return Program(graph, passes, plan, launches, boundaries=boundaries)


def _between_kernels(fusion: Fusion) -> dict[str, Node]:
    inner = (node for node in fusion.graph.nodes if node in fusion.stored and node not in fusion.graph.results)
    return {f"mlcc.boundary.{number}": node for number, node in enumerate(inner)}


def _boundaries(plan: Plan, outputs: dict[str, Node]) -> tuple[Boundary, ...]:
    writer = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in kernel.accessed(Access.WRITE)}
    found = [
        Boundary(writer[port.buffer], port.name, outputs[port.name]) for port in plan.outputs if port.buffer in writer
    ]
    return tuple(sorted(found, key=lambda boundary: boundary.launch))
