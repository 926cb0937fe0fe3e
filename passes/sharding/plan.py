"""Where each tensor lies and where its readers want it, with the time and the traffic that are predicted to follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mlcc.ir import Node
from mlcc.ir.control import Assign
from mlcc.ir.mesh import Mesh
from mlcc.passes.sharding.costs import ALL_GATHER, ALL_REDUCE, SEND, Costs, collective_for, sent_share
from mlcc.passes.sharding.flow import Flow, operands_of
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, largest_share
from mlcc.passes.sharding.strategies import Strategy


class Placement(NamedTuple):
    batch: Layout = REPLICATED  # Over all the micro-batches of all the replicas.
    tensor: Layout = REPLICATED
    stage: int | None = None  # None is on all of them.

    def is_on(self, stage: int) -> bool:
        return self.stage in (None, stage)


@dataclass(frozen=True)
class Traffic:
    """An exchange, `count` times over. The bytes are what one device sends."""

    collective: str
    stage: int | None
    count: int
    bytes: float
    time_us: float


@dataclass(frozen=True)
class Sharding:
    flow: Flow
    costs: Costs
    mesh: Mesh
    batch_strategies: Mapping[Node, Strategy]
    tensor_strategies: Mapping[Node, Strategy]
    stages: Mapping[Node, int]
    held_bytes: tuple[float, ...] = ()  # The weights and state of a device in each stage.
    alternatives: tuple[tuple[Mesh, float], ...] = ()  # Those that were compared, with their times.

    def by_batch(self, node: Node) -> Strategy:
        return self.batch_strategies.get(node) or Strategy.replicated(len(operands_of(node)))

    def by_tensor(self, node: Node) -> Strategy:
        return self.tensor_strategies.get(node) or Strategy.replicated(len(operands_of(node)))

    def placement(self, node: Node) -> Placement:
        return Placement(self.by_batch(node).result, self.by_tensor(node).result, self.stages.get(node))

    def inputs(self, statement: Node | Assign) -> list[tuple[Node, Placement]]:
        """What it reads, and where it wants that."""
        if isinstance(statement, Assign):
            fetch = self.flow.divisible.get(statement.local)
            return [(statement.value, self.placement(fetch) if fetch else Placement())]
        layouts = zip(self.by_batch(statement).operands, self.by_tensor(statement).operands, strict=True)
        wanted = (Placement(batch, tensor, self.stages.get(statement)) for batch, tensor in layouts)
        return list(zip(operands_of(statement), wanted, strict=True))

    @cached_property
    def wanted(self) -> Mapping[Node, Mapping[Placement, None]]:
        """Every rank gives whole outputs."""
        wanted: dict[Node, dict[Placement, None]] = {node: {} for node in self.flow.nodes}
        statements: list[Node | Assign] = [*self.flow.nodes, *self.flow.assigns]
        for statement in statements:
            for node, placement in self.inputs(statement):
                wanted[node][placement] = None
        for node in self.flow.procedure.results:
            wanted[node][Placement()] = None
        return wanted

    def receivers(self, node: Node, placement: Placement) -> list[int]:
        """The stages that it must be sent to."""
        own = self.placement(node)
        return (
            [x for x in range(self.mesh.stages) if placement.is_on(x) and not own.is_on(x)]
            if node in self.stages
            else []
        )

    # ---- Predictions ----

    def runs(self, layout: Layout) -> int:
        """How many times one device has a tensor that lies so along the batch."""
        return 1 if layout is REPLICATED else self.mesh.micro_batches

    def share(self, batch: Layout, tensor: Layout) -> float:
        return largest_share(batch, self.mesh.batch_parts) * largest_share(tensor, self.mesh.shards)

    def node_us(self, node: Node) -> float:
        divisions = (self.by_batch(node), self.mesh.batch_parts), (self.by_tensor(node), self.mesh.shards)
        return self.runs(self.by_batch(node).result) * self.costs.node_us(node, *divisions)

    def traffic_of(self, node: Node) -> Iterator[Traffic]:
        mesh, have, wanted = self.mesh, self.placement(node), self.wanted[node]

        def traffic(collective: str, count: int, share: float, devices: int) -> Traffic:
            size = self.costs.sent_bytes(node) * share
            time = self.costs.exchange_us(collective, size, devices)
            return Traffic(collective, have.stage, count, count * size * sent_share(collective, devices), count * time)

        for tensor in dict.fromkeys(want.tensor for want in wanted):
            if collective := collective_for(have.tensor, tensor):
                yield traffic(collective, self.runs(have.batch), self.share(have.batch, REPLICATED), mesh.shards)
            if mesh.replicas > 1 and any(collective_for(have.batch, x.batch) for x in wanted if x.tensor == tensor):
                collective = ALL_REDUCE if have.batch is PARTIAL else ALL_GATHER
                yield traffic(collective, 1, self.share(REPLICATED, tensor), mesh.replicas)
        for want in wanted:
            if receivers := self.receivers(node, want):
                yield traffic(SEND, len(receivers) * self.runs(want.batch), self.share(want.batch, want.tensor), 2)

    @cached_property
    def traffic(self) -> list[Traffic]:
        return [traffic for node in self.flow.nodes for traffic in self.traffic_of(node)]

    @cached_property
    def stage_us(self) -> list[float]:
        """No exchange is taken to hide behind computing."""
        times: defaultdict[int | None, float] = defaultdict(float)
        for node in self.flow.nodes:
            times[self.stages.get(node)] += self.node_us(node)
        for traffic in self.traffic:
            times[traffic.stage] += traffic.time_us
        return [times[stage] + times[None] / self.mesh.stages for stage in range(self.mesh.stages)]

    @property
    def time_us(self) -> float:
        """One micro-batch passes all the stages, and each further one adds the slowest."""
        count = self.mesh.micro_batches
        return (sum(self.stage_us) + (count - 1) * max(self.stage_us)) / count

    @property
    def fullest_rank(self) -> int:
        """The last of a stage has the largest shares."""
        return (self.held_bytes.index(max(self.held_bytes)) + 1) * self.mesh.replicas * self.mesh.shards - 1

    @property
    def one_device_us(self) -> float:
        return sum(map(self.costs.node_us, self.flow.nodes))
