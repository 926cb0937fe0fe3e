"""Branches and loops become straight-line code. What may not run is computed anyway, and then not selected."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mlcc.errors import ShapeError
from mlcc.importer.limits import MAX_STEPS, check_steps
from mlcc.importer.lowering import Lowering, Value, require
from mlcc.importer.registry import operator
from mlcc.importer.walker import Subgraph
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim


def step_of(b: Lowering, x: Node, step: int) -> Node:
    """`x[step]`, or zeros at the sizes where `x` is shorter than that."""
    return b.view(x, x.shape[1:], lambda *index: (step, *index), lambda *_: sc.in_range(step, x.shape[0]))


def is_reached(b: Lowering, step: int, length: Dim) -> Node | None:
    """Whether a loop of variable length gets to this step; None if it always does."""
    return None if ix.never_negative(length - 1 - step) else b.generate((), lambda: sc.holds([length - 1 - step]))


def stacked_steps(b: Lowering, rows: Sequence[Node], length: Dim) -> Node:
    """The results of the steps that are really taken, along a new first axis."""
    return b.slice(b.stack(rows, 0), 0, 0, length)


def _verdict(b: Lowering, condition: Node) -> bool | None:
    """The condition's value, if that is the same in every run."""
    require(condition.type.elements == 1 and condition.dtype is DType.BOOL, "a condition must be one boolean")
    dims = b.dims(condition) if b.is_constant(condition) else b.varies(condition) and b.values.try_dims(condition)
    return bool(dims[0]) if dims and isinstance(dims[0], int) else None


def _tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise ShapeError("a sequence is given where a tensor is needed")
    return value


def _same_type(first: Value, second: Value) -> bool:
    return first is second or (isinstance(first, Node) and isinstance(second, Node) and first.type == second.type)


def _select(b: Lowering, condition: Node | None, taken: Sequence[Value], skipped: Sequence[Value]) -> list[Value]:
    """`taken` where the condition holds, as None always does."""
    if condition is None:
        return list(taken)
    for first, second in zip(taken, skipped, strict=True):
        if not _same_type(first, second):
            if b.is_data(condition):
                b.array(condition)  # Raises the error that names the inputs, unless they all have defaults.
                return list(taken if b.array(condition).item() else skipped)
            kinds = (str(result.type) if isinstance(result, Node) else "a sequence" for result in (first, second))
            found = " or ".join(kinds)
            raise ShapeError("the shape of a result depends on the path that variable sizes choose", found=found)
    scalar = b.reshape(condition, ())
    return [
        first if first is second else b.settle(b.map(sc.where, scalar, _tensor(first), _tensor(second)))
        for first, second in zip(taken, skipped, strict=True)
    ]


@operator("If")
def branch(b: Lowering, condition: Node, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    if (verdict := _verdict(b, condition)) is not None:
        return then_branch() if verdict else else_branch()
    return _select(b, condition, then_branch(), else_branch())


@operator("Loop", sequences=True)
def loop(
    b: Lowering, trips: Node | None = None, condition: Node | None = None, *states: Value, body: Subgraph
) -> list[Value]:
    """Unrolls until the trip count or a known condition ends the loop. Any other condition masks the later steps."""
    limit = MAX_STEPS + 1 if trips is None else ix.maximum(b.dim(trips), 0)
    bounded, collects = ix.upper(limit) <= MAX_STEPS, len(body.body.outputs) > 1 + len(states)
    body = body.repeated(ix.upper(limit)) if bounded else body
    carried, going = list(states), condition or b.constant(True)
    running: Node | None = None
    rows: list[list[Value]] = []
    for step in range(ix.upper(limit)):
        verdict = _verdict(b, going)
        if verdict is None and (collects or (not bounded and b.is_data(going))):
            verdict = bool(b.array(going).item())  # The length of the results, or of the code, depends on it.
        if verdict is False:
            break
        check_steps(limit if step and going.array is not None else step + 1)  # A literal condition stays true.
        for check in (going if verdict is None else None, is_reached(b, step, limit)):
            running = b.call("bit_and", running, check) if running and check else running or check
        again, *results = body(b.constant(step, DType.INT64), going, *carried)
        going, carried = _tensor(again), _select(b, running, results[: len(states)], carried)
        rows.append(results[len(states) :])
    length = ix.minimum(limit, len(rows))
    if collects and not rows:  # One step shows the types.
        rows.append(body(b.constant(0, DType.INT64), going, *carried)[1 + len(states) :])
    return [*carried, *(stacked_steps(b, [*map(_tensor, column)], length) for column in zip(*rows, strict=True))]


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
    require(all(x.shape[0] == length for x in scanned), "the scanned inputs differ in length")
    scanned = [b.flip(x, 0) if back else x for x, back in zip(scanned, _or_zeros(directions), strict=False)]
    steps = max(check_steps(length), 1)  # With none, one step still shows the types.
    body, rows = body.repeated(steps), []
    for step in range(steps):
        results = body(*states, *(step_of(b, x, step) for x in scanned))
        states = [*map(_tensor, _select(b, is_reached(b, step, length), results[: len(states)], states))]
        rows.append([*map(_tensor, results[len(states) :])])
    return list(states), [stacked_steps(b, column, length) for column in zip(*rows, strict=True)]


def _scan_each_batch(
    b: Lowering, operands: Sequence[Node], body: Subgraph, count: int, directions: Sequence[int]
) -> list[Node]:
    """In opset 8 every operand has a batch axis first, and the first input holds the lengths."""
    lengths, *operands = operands
    require(lengths is None, "sequence_lens is not supported")
    batch = operands[0].shape[0]
    body, rows = body.repeated(check_steps(batch)), []
    for position in range(ix.upper(batch)):
        own = [step_of(b, x, position) for x in operands]
        rows.append([*itertools.chain(*_scan(b, own[:-count], own[-count:], body, directions))])
    return [stacked_steps(b, column, batch) for column in zip(*rows, strict=True)]
