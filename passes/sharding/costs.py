"""Predicts times before there are kernels: a roofline for each product or reduction, and a ring for each exchange."""

from __future__ import annotations

from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.options import Options, Precision
from mlcc.passes.common.products import PRODUCTS
from mlcc.passes.mixed_precision import HALF_TYPES
from mlcc.passes.sharding.flow import LAZY, Flow, operands_of
from mlcc.passes.sharding.layouts import PARTIAL, REPLICATED, Layout, Split, largest_share
from mlcc.passes.sharding.strategies import Strategy, formula_of
from mlcc.problems import Format
from mlcc.targets.backend import Backend

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = "all-reduce", "all-gather", "reduce-scatter", "all-to-all"
SEND, RECEIVE = "send", "receive"
_LARGEST_SIZES = 1e-4  # Their weight beside the usual ones. It only breaks ties.


def collective_for(have: Layout, want: Layout) -> str | None:
    """None if each device has all that it needs."""
    if have in (REPLICATED, want):
        return None
    if have is PARTIAL:
        return REDUCE_SCATTER if isinstance(want, Split) else ALL_REDUCE
    return ALL_TO_ALL if isinstance(want, Split) else ALL_GATHER


def sent_share(collective: str, devices: int) -> float:
    """What each device sends, of the whole tensor."""
    others = (devices - 1) / devices
    return {ALL_REDUCE: 2 * others, ALL_TO_ALL: others / devices, SEND: 1, RECEIVE: 1}.get(collective, others)


class Costs:
    def __init__(self, flow: Flow, options: Options, backend: Backend) -> None:
        self._flow, self.backend = flow, backend
        self._half = HALF_TYPES.get(options.precision)
        dtype = self._half or DType.FLOAT32
        format = Format.of(dtype, dtype, exact=options.precision is Precision.FP32)
        self._multiply_adds_per_us = backend.peak_tflops(format if backend.multiplies(format) else Format.FLOAT32) * 5e5

        self._read: dict[Node, float] = {}  # The bytes that a reader loads. A formula may be far larger than that.
        for node in flow.nodes:
            own, sources = self.stored_bytes(node), sum(self._read[operand] for operand in operands_of(node))
            self._read[node] = min(own, sources) if isinstance(node.op, LAZY) else own

    def sent_bytes(self, node: Node) -> float:
        """Exchanges have the file's own types."""
        elements = node.type.elements
        return (
            ix.concrete(elements) + (0 if isinstance(elements, int) else _LARGEST_SIZES * ix.upper(elements))
        ) * node.dtype.bytes

    def stored_bytes(self, node: Node) -> float:
        is_narrowed = self._half and node.dtype is DType.FLOAT32 and not isinstance(node.op, ops.Fetch)
        return self.sent_bytes(node) / (2 if is_narrowed else 1)

    def node_us(self, node: Node, *divisions: tuple[Strategy, int]) -> float:
        """On the device with the most to do, if it is divided by each of these strategies into so many parts."""
        if isinstance(node.op, LAZY | ops.Stored) or node in self._flow.constants:
            return 0
        work, result, operands = 1.0, self.stored_bytes(node), [self._read[operand] for operand in node.inputs]
        for strategy, parts in divisions:
            work, result = work * largest_share(strategy.work, parts), result * largest_share(strategy.result, parts)
            operands = [size * largest_share(x, parts) for size, x in zip(operands, strategy.operands, strict=True)]

        moved = (
            2 * work * self.stored_bytes(node.inputs[1]) if isinstance(node.op, ops.Update) else result + sum(operands)
        )
        formula = formula_of(node) if isinstance(node.op, PRODUCTS) else None
        terms = ix.concrete(formula.terms) * (2 if isinstance(node.op, ops.Attention) else 1) if formula else 0
        return max(self._memory_us(moved), self.backend.least_launch_us + work * terms / self._multiply_adds_per_us)

    def link_us(self, collective: str, size: float, devices: int) -> float:
        """`size` is that of the whole tensor."""
        hops = (devices - 1) * (2 if collective == ALL_REDUCE else 1)
        return self.backend.peer_link.time_us(size * sent_share(collective, devices), hops)

    def exchange_us(self, collective: str | None, size: float, devices: int) -> float:
        """With the launch that it takes to go on. Pieces must also be cut out or put together."""
        if collective is None or devices == 1:
            return 0
        packing = 0 if collective in (ALL_REDUCE, SEND) else self._memory_us(2 * size)
        return self.link_us(collective, size, devices) + self.backend.least_launch_us + packing

    def _memory_us(self, size: float) -> float:
        return self.backend.least_launch_us + size / (self.backend.memory_gb_per_s * 1e3)
