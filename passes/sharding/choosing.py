"""Plans each mesh that `--split` allows, and takes the one that is predicted to be fastest."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

from mlcc.ir import Graph, Node
from mlcc.ir import index as ix
from mlcc.ir.control import as_procedure
from mlcc.ir.mesh import Mesh
from mlcc.options import Options, Split
from mlcc.passes.sharding import layouts
from mlcc.passes.sharding.batch import batch_of, divide_batch
from mlcc.passes.sharding.costs import Costs
from mlcc.passes.sharding.flow import Flow
from mlcc.passes.sharding.plan import Sharding
from mlcc.passes.sharding.stages import Layers
from mlcc.passes.sharding.tensors import divide_tensors
from mlcc.passes.sharding.unmerging import unmerge_products
from mlcc.targets.backend import Backend

log = logging.getLogger("mlcc")

_HELD_SHARE = 0.9  # Of `--memory`, for weights and state. The rest is for the tensors between kernels.
_MICRO_BATCHES = (1, 2, 4, 8, 16)  # Each is compiled on its own.
_WORTHWHILE = 0.95  # So twice as many must take at most this share of the time.


def plan_sharding(graph: Graph, options: Options, backend: Backend) -> Sharding:
    planner = Planner(graph, options, backend)
    plans = sorted(map(planner.with_micro_batches, planner.meshes()), key=planner.time_us)
    best = replace(plans[0], alternatives=tuple((plan.mesh, planner.time_us(plan)) for plan in plans))
    if idle := _idle(best):
        log.warning("%s, so some of the %d devices repeat others' work or have none", idle, options.devices)
    return best


def _idle(plan: Sharding) -> str:
    mesh = plan.mesh
    if mesh.replicas > (rows := ix.upper(batch_of(plan.flow))):
        return f"the batch has only {rows} row{'s' * (rows != 1)}"
    if mesh.shards > 1 and all(x.result is layouts.REPLICATED for x in plan.tensor_strategies.values()):
        return "the model has no weights to split"
    return "the model has too few layers" if mesh.stages > max(plan.stages.values(), default=0) + 1 else ""


class Planner:
    def __init__(self, graph: Graph, options: Options, backend: Backend) -> None:
        flow = Flow(unmerge_products(Flow(as_procedure(graph))))
        self._flow, self._options, self._costs = flow, options, Costs(flow, options, backend)
        self._room = math.inf if options.memory is None else max(options.memory * _HELD_SHARE, 1)
        self._by_batch = cache(partial(divide_batch, flow))
        self._by_tensor = cache(partial(divide_tensors, flow, self._costs))

    @cached_property
    def _layers(self) -> Layers:
        return Layers(self._flow, self._costs)

    def meshes(self) -> Iterator[Mesh]:
        devices = self._options.devices
        pure = {Split.DATA: Mesh(replicas=devices), Split.TENSOR: Mesh(shards=devices), Split.PIPELINE: Mesh(devices)}
        if self._options.split is not Split.AUTO:
            yield pure[self._options.split]
            return
        for stages in range(1, devices + 1):
            for replicas in range(1, min(devices, max(ix.upper(batch_of(self._flow)), 1)) + 1):
                if devices % (stages * replicas) == 0:
                    yield Mesh(stages, replicas, devices // (stages * replicas))

    def time_us(self, plan: Sharding) -> float:
        """With that of swapping in what does not fit."""
        excess = sum(max(held - self._room, 0) for held in plan.held_bytes)
        return plan.time_us + (self._costs.backend.host_link.time_us(excess) if excess else 0)

    def with_micro_batches(self, mesh: Mesh) -> Sharding:
        """As many as pay."""
        best, rows = self.plan(mesh), ix.concrete(batch_of(self._flow)) // mesh.replicas
        for count in (count for count in _MICRO_BATCHES[1:] if mesh.stages > 1 and count <= min(rows, 4 * mesh.stages)):
            if self.time_us(other := self.plan(replace(mesh, micro_batches=count))) > _WORTHWHILE * self.time_us(best):
                break
            best = other
        return best

    def plan(self, mesh: Mesh) -> Sharding:
        flow, by_batch = self._flow, self._by_batch(mesh.batch_parts)
        taken = frozenset(
            (tensor, layout.axis)
            for node, strategy in by_batch.items()
            for tensor, layout in zip((node, *node.inputs), (strategy.result, *strategy.operands), strict=True)
            if isinstance(layout, layouts.Split)
        )
        room = self._room if mesh.stages == 1 and self._options.memory is not None else None
        plan = Sharding(flow, self._costs, mesh, by_batch, self._by_tensor(mesh.shards, taken, room), {})

        def share(node: Node) -> float:
            batch, tensor, _ = plan.placement(node)
            return plan.runs(batch) * plan.share(batch, tensor)

        if mesh.stages == 1:
            held = sum(self._costs.stored_bytes(node) * share(node) for node in flow.nodes if flow.is_held(node))
            return replace(plan, held_bytes=(held,))

        times = {node: plan.node_us(node) + sum(x.time_us for x in plan.traffic_of(node)) for node in flow.nodes}
        stage_of = self._layers.cut(mesh.stages, mesh.micro_batches, times, share, self._room)
        held_bytes = [0.0] * mesh.stages
        for node, layers in self._layers.of_held.items():
            for stage in {stage_of[layer] for layer in layers} or range(mesh.stages):
                held_bytes[stage] += self._costs.stored_bytes(node) * share(node)
        stages = {node: stage_of[layer] for node, layer in self._layers.of_node.items()}
        return replace(plan, stages=stages, held_bytes=tuple(held_bytes))
