"""The way through the compiler, from an imported graph to kernels that are ready to be written out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlcc.costing import Costing
from mlcc.ir import Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir.blocks import Block, Parameter, Partition, Place
from mlcc.options import Options, Vetting
from mlcc.passes.manager import Observer, Pass, PassManager, PassRecord
from mlcc.passes.mixed_precision import check_patterns
from mlcc.passes.partition import partition
from mlcc.passes.pipeline import apply_precision, group_kernels, prepare
from mlcc.passes.search.levels import improve
from mlcc.passes.search.moves import Rewrite
from mlcc.passes.search.rounds import Outcome
from mlcc.plan.groups import Fusion
from mlcc.plan.joining import join_plans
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

    partition: Partition  # With each block as it was fused.
    passes: tuple[PassRecord, ...]
    rewrites: tuple[Rewrite, ...]
    alternatives: tuple[Graph, ...]  # Parts of the graph, as they are and as they could be, for the tuner.
    boundaries: tuple[Boundary, ...]

    @property
    def graph(self) -> Graph:
        """The fused graph of a model that is one block."""
        (block,) = self.partition.blocks
        return block.graph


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
    """Optimises, searches and fuses each block, and then plans and schedules the whole, for the database's backend.

    `observe` sees a block after each pass. With `expose`, every tensor between kernels is an output too, except in
    branches and loops. With `choose`, which picks schedules whatever they cost, there is nothing to search by. For
    `vet`, see `schedule_plan`.
    """
    check_patterns(graph, options.keep_fp32)
    backend, passes = database.backend, PassManager(graph, observe)
    parts = partition(graph)
    graphs = [prepare(block.graph, options, backend, passes) for block in parts.blocks]

    outcomes = [*map(Outcome, graphs)] if choose else improve(graphs, options, Costing(options, database), backend)
    fusions = {
        block: group_kernels(apply_precision(_searched(before, found, passes), options, passes), options, backend)
        for block, before, found in zip(parts.blocks, graphs, outcomes, strict=True)
    }

    exposed = _between_kernels(parts, fusions) if expose else {}
    parts, plans = _plan_blocks(parts, fusions, exposed, database)
    plan = join_plans(parts, plans, backend.buffer_alignment)
    backend.check_limits(plan)

    buckets = options.level > 1
    scheduled = schedule_plan(plan, database, megakernel=options.megakernel, buckets=buckets, choose=choose, vet=vet)
    operations = sum(block.graph.operation_count for block in parts.blocks)
    return Program(
        plan,
        scheduled.launches,
        scheduled.megakernel,
        partition=parts,
        passes=(*passes.records, PassRecord("fusion", operations, len(plan.kernels))),
        rewrites=(*passes.rewrites, *(rewrite for found in outcomes for rewrite in found.rewrites)),
        alternatives=tuple(alternative for found in outcomes for alternative in found.alternatives),
        boundaries=_boundaries(plan, parts, exposed) if expose else (),
    )


def _searched(graph: Graph, found: Outcome, passes: PassManager) -> Graph:
    return passes.run(Pass("search", lambda _: found.graph), graph) if found.rewrites else graph


def _plan_blocks(
    parts: Partition, fusions: Mapping[Block, Fusion], exposed: Mapping[str, Node], database: Database
) -> tuple[Partition, dict[Block, Plan]]:
    """The partition as it was fused, with the exposed tensors among its outputs, and the plan of each block."""
    locals_ = {name: ops.Local(node.dtype, ix.upper(node.type.elements)) for name, node in exposed.items()}
    fused, plans = {}, {}
    for block, fusion in fusions.items():
        own = {name: node for name, node in exposed.items() if node in fusion.stored}
        fused[block] = Block(fusion.graph, block.inputs, {**block.outputs, **{x: Place(locals_[x]) for x in own}})
        plans[fused[block]] = make_plan(fusion, database.backend, extra_outputs=own)

    outputs = {**parts.outputs, **{name: Parameter(node.type, locals_[name]) for name, node in exposed.items()}}
    return replace(parts.with_blocks(fused), outputs=outputs), plans


def _between_kernels(parts: Partition, fusions: Mapping[Block, Fusion]) -> dict[str, Node]:
    """The stored tensors that are not outputs already, and whose types the C interface has."""
    visible = {output.local for output in parts.outputs.values()}
    inner = []
    for block in (step for step in parts.steps if isinstance(step, Block)):
        fusion = fusions[block]
        outputs = {node for name, node in fusion.graph.outputs.items() if block.outputs[name].local in visible}
        inner += [node for node in fusion.graph.nodes if node in fusion.stored and node not in outputs]
    return {f"mlcc.boundary.{number}": node for number, node in enumerate(inner) if not node.dtype.is_float8}


def _boundaries(plan: Plan, parts: Partition, exposed: Mapping[str, Node]) -> tuple[Boundary, ...]:
    blocks = (step for step in parts.steps if isinstance(step, Block))
    results = {block.outputs[name].local: node for block in blocks for name, node in block.graph.outputs.items()}
    nodes = {**{name: results[x.local] for name, x in parts.outputs.items() if x.local in results}, **exposed}

    writer = {buffer: number for number, kernel in enumerate(plan.kernels) for buffer in kernel.accessed(Access.WRITE)}
    written = (port for port in plan.outputs if port.buffer in writer and port.name in nodes)
    found = (Boundary(writer[port.buffer], port.name, nodes[port.name]) for port in written)
    return tuple(sorted(found, key=lambda boundary: boundary.launch))
