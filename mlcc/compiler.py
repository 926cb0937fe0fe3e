"""The way through the compiler, from an imported graph to kernels that are ready to be written out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from mlcc.costing import Costing
from mlcc.crossing import choose_crossing
from mlcc.errors import MemoryLimitError
from mlcc.ir import Graph, Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir.blocks import Block, Parameter, Partition, Place
from mlcc.memory import fit_memory
from mlcc.options import Options, Vetting
from mlcc.passes.manager import Observer, Pass, PassManager, PassRecord
from mlcc.passes.mixed_precision import check_patterns
from mlcc.passes.partition import partition
from mlcc.passes.pipeline import apply_precision, group_kernels, prepare
from mlcc.passes.regimes import Regimes, find_regimes, has_cache
from mlcc.passes.search.levels import improve, improve_again
from mlcc.passes.search.moves import Rewrite, Round
from mlcc.passes.search.rounds import Outcome
from mlcc.passes.sharding import Sharding, plan_sharding, procedure_of
from mlcc.passes.spreading import group_by_expert, spread_long_rows
from mlcc.passes.state.binding import bind_state
from mlcc.passes.state.sampling import prepare_sampling, with_sampler
from mlcc.plan.groups import Fusion
from mlcc.plan.joining import join_plans
from mlcc.plan.kernels import Plan
from mlcc.plan.lowering import make_plan
from mlcc.plan.sharing import with_shared_weights
from mlcc.problems import Access
from mlcc.schedules.database import Database
from mlcc.schedules.selection import Schedules, schedule_plan, schedules_of
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Chooser, Executable

log = logging.getLogger("mlcc")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Boundary:
    """A tensor between kernels, exposed as the output `name`. `launch` is the last one that writes it."""

    launch: int
    name: str
    node: Node


@dataclass(frozen=True)
class Decisions:
    """Those that take long to make. All the others follow from the graph, the options and the records."""

    searches: Sequence[Sequence[Round]]  # For each block.
    schedules: Schedules


@dataclass(frozen=True, kw_only=True)
class Program(Executable):
    """An executable, with an account of how it came about."""

    partition: Partition  # With each block as it was fused.
    passes: tuple[PassRecord, ...]
    rewrites: tuple[Rewrite, ...]
    alternatives: tuple[Graph, ...]  # Parts of the graph, as they are and as they could be, for the tuner.
    unfused: tuple[Graph, ...]  # The blocks as fusion got them, from which the tuner fuses across layers.
    boundaries: tuple[Boundary, ...]
    regimes: Regimes | None
    searches: tuple[Sequence[Round], ...] = ()

    @property
    def decisions(self) -> Decisions:
        return Decisions(self.searches, schedules_of(self))

    @property
    def graph(self) -> Graph:
        """The fused graph of a model that is one block."""
        (block,) = self.partition.blocks
        return block.graph


def shard(graph: Graph, options: Options, backend: Backend) -> Sharding | None:
    """How the options' devices share the model, if there are several. `lower` then takes each rank's procedure."""
    return plan_sharding(_with_state(graph, options), options, backend) if options.devices > 1 else None


def for_each_device(
    work: Callable[[Graph], Result], graph: Graph, sharding: Sharding | None, *, are_all: bool = True
) -> list[Result]:
    """Unless they `are_all` wanted, it takes only the rank that holds the most."""
    if not sharding:
        return [work(graph)]
    devices, results, refusals = sharding.mesh.devices, [], []
    for number in range(devices) if are_all else [sharding.fullest_rank]:
        log.info("rank %d of %d", number, devices)
        try:
            results.append(work(procedure_of(sharding, number)))
        except MemoryLimitError as refusal:
            refusals.append(refusal)
    if refusals:
        raise max(refusals, key=lambda refusal: refusal.least)
    return results


def _with_state(graph: Graph, options: Options) -> Graph:
    check_patterns(graph, options.keep_fp32)
    return prepare_sampling(bind_state(graph, options))


def lower(
    graph: Graph,
    options: Options,
    database: Database,
    *,
    choose: Chooser | None = None,
    observe: Observer | None = None,
    expose: bool = False,
    vet: Vetting = Vetting.NONE,
    earlier: Decisions | None = None,
) -> Program:
    """Optimises, searches and fuses each block, and then plans and schedules the whole, for the database's backend.

    `observe` sees a block after each pass. With `expose`, every tensor between kernels is an output too, except in
    branches and loops, and state stays among the ports. With `choose`, which picks schedules whatever they cost,
    there is nothing to search by. For `vet`, see `schedule_plan`. Decisions that were made `earlier` are repeated,
    or else there is a `LookupError`.
    """
    backend, passes = database.backend, PassManager(graph, observe)
    is_share = isinstance(graph, Procedure) and graph.rank is not None
    graph = graph if expose or is_share else _with_state(graph, options)
    regimes = find_regimes(graph) if options.level > 0 and not expose and not options.megakernel else None
    parts = with_sampler(partition(graph))

    graphs = [prepare(block.graph, options, backend, passes) for block in parts.blocks]
    costing = Costing(options, database, regimes)
    graphs = [
        passes.run(Pass("spread-rows", partial(spread_long_rows, cost=costing, backend=backend)), x) for x in graphs
    ]
    if earlier and options.force_mutant is None:
        outcomes = [improve_again(x, earlier.searches[number], options, backend) for number, x in enumerate(graphs)]
    elif choose:
        outcomes = [*map(Outcome, graphs)]
    else:  # A mutant reshapes a product for one size, which would not suit both plans.
        outcomes = improve(graphs, options, costing, backend, mutates=not regimes)
    searched = zip(parts.blocks, graphs, outcomes, strict=True)
    parts = parts.with_blocks({x: replace(x, graph=_searched(before, found, passes)) for x, before, found in searched})
    parts, sharing = regimes.split(parts) if regimes else (parts, [])

    grouping = Pass("group-experts", partial(group_by_expert, cost=Costing(options, database), backend=backend))
    typed = {x: apply_precision(passes.run(grouping, x.graph), options, passes) for x in parts.blocks}
    crossings = {x: choose_crossing(typed[x], options, database) for x in parts.blocks if x not in sharing}
    fusions = {x: group_kernels(typed[x], options, backend, crossings.get(x)) for x in parts.blocks}
    exposed = _between_kernels(parts, fusions) if expose else {}
    parts, plans = _plan_blocks(parts, fusions, exposed, sharing, database)
    plan = join_plans(parts, plans, backend.buffer_alignment)
    backend.check_limits(plan)

    budget = None if expose else options.memory
    scheduled = schedule_plan(
        plan, database,
        megakernel=budget is None and options.megakernel, buckets=options.level > 1, choose=choose, vet=vet,
        has_cache=has_cache(graph), handicaps=not options.fuse_layers, earlier=earlier.schedules if earlier else None,
    )  # fmt: skip
    scheduled = scheduled if budget is None else fit_memory(scheduled, backend, budget)
    operations = sum(block.graph.operation_count for block in parts.blocks)
    return Program(
        scheduled.plan,
        scheduled.launches,
        scheduled.megakernel,
        partition=parts,
        passes=(*passes.records, PassRecord("fusion", operations, len(plan.kernels))),
        rewrites=(*passes.rewrites, *(rewrite for found in outcomes for rewrite in found.rewrites)),
        alternatives=tuple(alternative for found in outcomes for alternative in found.alternatives),
        unfused=tuple(graph for block, graph in typed.items() if block not in sharing),
        boundaries=_boundaries(plan, parts, exposed) if expose else (),
        regimes=regimes,
        searches=tuple(found.rounds for found in outcomes),
    )


def _searched(graph: Graph, found: Outcome, passes: PassManager) -> Graph:
    return passes.run(Pass("search", lambda _: found.graph), graph) if found.rewrites or found.rounds else graph


def _plan_blocks(
    parts: Partition,
    fusions: Mapping[Block, Fusion],
    exposed: Mapping[str, Node],
    sharing: Container[Block],
    database: Database,
) -> tuple[Partition, dict[Block, Plan]]:
    """The partition as it was fused, with the exposed tensors among its outputs, and the plan of each block."""
    locals_ = {name: ops.Local(node.dtype, ix.upper(node.type.elements)) for name, node in exposed.items()}
    fused, plans = {}, {}
    for block, fusion in fusions.items():
        own = {name: node for name, node in exposed.items() if node in fusion.stored}
        fused[block] = Block(fusion.graph, block.inputs, {**block.outputs, **{x: Place(locals_[x]) for x in own}})
        plan = make_plan(fusion, database.backend, extra_outputs=own)
        plans[fused[block]] = with_shared_weights(plan) if block in sharing else plan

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
