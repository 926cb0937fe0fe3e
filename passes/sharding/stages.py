"""Cuts a model into the stages of a pipeline, by dynamic programming on the slowest.

The cuts are between ONNX nodes. A gradient has the name of the node that it is of, and so stays with that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from mlcc.ir import Array, Node, ops
from mlcc.ir import index as ix
from mlcc.passes.common.products import PRODUCTS
from mlcc.passes.common.sensitivity import Need, find_needs
from mlcc.passes.sharding.costs import Costs
from mlcc.passes.sharding.flow import Flow, operands_of

_SENSITIVE = 10  # The analysis of precision ends with a stage, so a value that must stay exact costs this much more.


class Layers:
    """The places in the model's order. A node that has none is cheap, and each stage that reads it computes it."""

    def __init__(self, flow: Flow, costs: Costs) -> None:
        self._flow, self._costs = flow, costs
        names = dict.fromkeys(x.origins[0] for x in flow.nodes if x.origins and x not in flow.constants)
        numbers = {name: number for number, name in enumerate(names)}
        self.of_node: dict[Node, int] = {}
        for node in flow.nodes:
            placed = [operand for operand in node.inputs if operand in self.of_node]
            if isinstance(node.op, ops.Fetch) and (node.op.local in flow.state or not flow.divisible_axes(node)):
                continue
            if node.origins and node not in flow.constants and (placed or self._reads_weights(node)):
                self.of_node[node] = numbers[node.origins[0]]
            elif placed:
                self.of_node[node] = self.of_node[max(placed, key=lambda x: ix.upper(x.type.elements))]
        self.count = len(numbers)
        self._place_state()

    def _reads_weights(self, node: Node) -> bool:
        flow = self._flow
        is_table = isinstance(node.op, ops.Gather) and flow.source_of(node) in flow.weights
        return node not in flow.constants and (is_table or isinstance(node.op, PRODUCTS))

    def _place_state(self) -> None:
        """Each tensor lies with its first reader, and all that is made of it alone, or written into it, stays there."""
        flow, stateful = self._flow, {}
        for node in flow.nodes:
            if isinstance(node.op, ops.Fetch) and node.op.local in flow.state and flow.divisible_axes(node):
                stateful[node] = node
            elif node not in self.of_node and (sources := [stateful[x] for x in operands_of(node) if x in stateful]):
                stateful[node] = sources[0]

        homes: dict[Node, int] = {}
        for node in (node for node in flow.nodes if node in self.of_node):
            for operand in (operand for operand in operands_of(node) if operand in stateful):
                homes.setdefault(stateful[operand], self.of_node[node])
        self.of_node |= {node: homes[fetch] for node, fetch in stateful.items() if fetch in homes}

        for node in (node for node in flow.nodes if isinstance(node.op, ops.Update)):
            self.of_node.pop(node, None)
            self.of_node |= {node: self.of_node[node.inputs[0]]} if node.inputs[0] in self.of_node else {}

    @cached_property
    def of_held(self) -> dict[Node, set[int]]:
        """Those that need each weight and each tensor of the state."""
        needed: dict[Node, set[int]] = {}
        for node in reversed(self._flow.nodes):
            readers = (needed[user] for user, _ in self._flow.users[node])
            needed[node] = {self.of_node[node]} if node in self.of_node else set().union(*readers)
        return {node: layers for node, layers in needed.items() if self._flow.is_held(node)}

    def cut(
        self,
        stages: int,
        micro_batches: int,
        time_us: Mapping[Node, float],
        share: Callable[[Node], float],
        room: float,
    ) -> list[int]:
        """Each layer's stage. `share` is what a device has of a tensor. Weights past `room` are charged as swapped."""
        if not self.count:
            return []
        times, held = np.zeros((2, self.count + 1))
        for node, layer in self.of_node.items():
            times[layer + 1] += time_us[node]
        for node, layers in self.of_held.items():
            held[min(layers, default=0) + 1] += self._costs.stored_bytes(node) * share(node)
        link = self._costs.backend.peer_link
        crossing = micro_batches * link.latency_us + self._crossing_bytes(share) / (link.gb_per_s * 1e3)

        cuts = _worthwhile(times[1:], crossing)
        spans, bytes_ = (np.cumsum(x)[cuts] - np.cumsum(x)[cuts, None] for x in (times, held))
        swapping = np.maximum(bytes_ - room, 0) / (self._costs.backend.host_link.gb_per_s * 1e3)
        stage_us = np.where(cuts > cuts[:, None], spans + swapping + crossing[cuts] + crossing[cuts, None], np.inf)
        ends = cuts[_least_slowest(stage_us, min(stages, len(cuts) - 1))]
        return list(np.searchsorted(ends, np.arange(self.count), "right").tolist())

    def _crossing_bytes(self, share: Callable[[Node], float]) -> Array:
        """Before each layer, and after the last."""
        changes = np.zeros(self.count + 2)
        for node, layer in self.of_node.items():
            ends = [layer, *(self.of_node[user] for user, _ in self._flow.users[node] if user in self.of_node)]
            size = self._costs.sent_bytes(node) * share(node) * (1 if self._needs[node] is Need.NOTHING else _SENSITIVE)
            changes[min(ends) + 1] += size
            changes[max(ends) + 1] -= size
        return np.cumsum(changes)[:-1]

    @cached_property
    def _needs(self) -> Mapping[Node, Need]:
        return find_needs(self._flow.procedure)


def _worthwhile(times: Array, crossing: Array) -> Array:
    """The two ends, and the narrowest cut between each two layers that take any time."""
    busy = np.flatnonzero(times)
    narrowest = (first + 1 + crossing[first + 1 : last + 1].argmin() for first, last in itertools.pairwise(busy))
    return np.array([0, *narrowest, len(times)])


def _least_slowest(stage_us: Array, stages: int) -> list[int]:
    """The cut at which each stage ends. `stage_us[i, j]` is the time of one from cut i to cut j."""
    slowest, starts = stage_us[0], []
    for _ in range(stages - 1):
        options = np.maximum(slowest[:, None], stage_us)
        slowest = options.min(0)
        starts.append(options.argmin(0))
    ends = [len(stage_us) - 1]
    for start in reversed(starts):
        ends.insert(0, int(start[ends[0]]))
    return ends
