"""If, Loop and Scan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlcc.importer.branches import choose
from mlcc.importer.loops import lower_loop, repeat, row_of, tensors
from mlcc.importer.lowering import Lowering, Value, require
from mlcc.importer.registry import operator
from mlcc.importer.unrolling import LoopSpec, Trip
from mlcc.importer.walker import Subgraph
from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim


@operator("If")
def branch(b: Lowering, condition: Node, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    return choose(b, condition, then_branch, else_branch)


@operator("Loop", sequences=True)
def loop(
    b: Lowering, trips: Node | None = None, condition: Node | None = None, *states: Value, body: Subgraph
) -> list[Value]:
    def trip(index: Dim, going: Node, current: Sequence[Value]) -> Trip:
        again, *results = body(b.from_dims([index], []), going, *current)
        return Trip(tensors([again])[0], results[: len(states)], tensors(results[len(states) :]))

    limit = None
    if trips is not None:
        limit = b.measurer.saturated(b.elements(trips)[0]) if b.is_computed(trips) else ix.maximum(b.dim(trips), 0)
    collects = len(body.body.outputs) > 1 + len(states)
    going = condition or b.constant(True)
    results = lower_loop(b, LoopSpec(limit, going, states, trip, collects, body.check_copies, trips))
    return [*results.states, *results.stacks]


@operator("Scan")
def scan(
    b: Lowering,
    *operands: Node,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Node]:
    require(0 < num_scan_inputs <= len(operands), "num_scan_inputs does not fit the inputs")
    if b.opset < 9:
        return _scan_each_batch(b, operands, body, num_scan_inputs, directions)
    states, scanned = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    moved = [b.move_axis(x, axis, 0) for x, axis in zip(scanned, _or_zeros(scan_input_axes), strict=False)]
    finals, collected = _scan(b, states, moved, body, scan_input_directions)
    ways = zip(collected, _or_zeros(scan_output_directions), _or_zeros(scan_output_axes), strict=False)
    return [
        *finals,
        *(b.move_axis(b.flip(x, 0) if back else x, 0, normalise_axis(axis, x.rank)) for x, back, axis in ways),
    ]


def _or_zeros(values: Sequence[int]) -> itertools.chain[int]:
    return itertools.chain(values, itertools.repeat(0))


def _scan(
    b: Lowering, states: Sequence[Node], scanned: Sequence[Node], body: Subgraph, directions: Sequence[int]
) -> tuple[list[Node], list[Node]]:
    """The final states and the collected results of a scan along the first axes."""
    length = scanned[0].shape[0]
    scanned = [b.with_shape(x, (length, *x.shape[1:])) for x in scanned]
    scanned = [b.flip(x, 0) if back else x for x, back in zip(scanned, _or_zeros(directions), strict=False)]

    def step(index: Dim, current: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        results = tensors(body(*current, *(row_of(b, x, index) for x in scanned)))
        return results[: len(states)], results[len(states) :]

    return repeat(b, length, states, step)


def _scan_each_batch(
    b: Lowering, operands: Sequence[Node], body: Subgraph, count: int, directions: Sequence[int]
) -> list[Node]:
    """In opset 8 every operand has a batch axis first, and the first input holds the lengths."""
    lengths, *operands = operands
    require(lengths is None, "sequence_lens is not supported")

    def scan_one(index: Dim, _: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        own = [row_of(b, x, index) for x in operands]
        return [], [*itertools.chain(*_scan(b, own[:-count], own[-count:], body, directions))]

    return repeat(b, operands[0].shape[0], [], scan_one)[1]
