"""A loop as straight-line code. A trip that may not be reached is computed anyway, and then not selected."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlcc.errors import ShapeError
from mlcc.importer.branches import have_one_type, select, verdict_of
from mlcc.importer.limits import MAX_STEPS, check_steps
from mlcc.importer.lowering import Lowering, Value
from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim


class Trip(NamedTuple):
    """What one trip gives: whether to go on, the next states, and a row of each collected result."""

    going: Node
    states: Sequence[Value]
    rows: Sequence[Node]


class Results(NamedTuple):
    states: list[Value]
    stacks: list[Node]  # The rows of all trips, along a new first axis.


@dataclass(frozen=True)
class LoopSpec:
    """`trip` builds the body from the trip's index, a condition that holds, and the states."""

    limit: Dim | None
    going: Node
    states: Sequence[Value]
    trip: Callable[[Dim, Node, Sequence[Value]], Trip]
    collects: bool
    check_copies: Callable[[int], object] = lambda _: None  # Refuses more copies of the body than can be compiled.
    limit_operand: Node | None = None  # For the error that names the inputs behind it.


def unroll(b: Lowering, loop: LoopSpec) -> tuple[Results, bool]:
    """Until the limit or a known condition ends the loop. Also tells whether any trip was masked."""
    limit = MAX_STEPS + 1 if loop.limit is None else loop.limit
    is_bounded = ix.upper(limit) <= MAX_STEPS
    if is_bounded:
        loop.check_copies(ix.upper(limit))

    states, going = list(loop.states), loop.going
    running: Node | None = None
    rows: list[Sequence[Node]] = []
    for step in range(ix.upper(limit)):
        verdict = verdict_of(b, going)
        if verdict is None and (loop.collects or (not is_bounded and b.is_data(going))):
            verdict = bool(b.array(going).item())  # The length of the results, or of the code, depends on it.
        if verdict is False:
            break

        check_steps(limit if step and going.array is not None else step + 1)  # A literal condition stays true.
        for check in (going if verdict is None else None, _is_reached(b, step, limit)):
            running = b.call("bit_and", running, check) if running and check else running or check
        going, following, row = loop.trip(step, going, states)
        states = _where_running(b, running, following, states)
        rows.append(row)

    length = ix.minimum(limit, len(rows))
    if loop.collects and not rows:
        with b.steps.body():  # One trip shows the types.
            examples = loop.trip(0, going, states).rows
        return Results(states, [b.full((0, *row.shape), 0, row.dtype) for row in examples]), False

    stacks = [b.slice(b.stack(column, 0), 0, 0, length) for column in zip(*rows, strict=True)]
    return Results(states, stacks), running is not None


def _is_reached(b: Lowering, step: int, length: Dim) -> Node | None:
    """Whether a loop of variable length gets to this step; None if it always does."""
    return None if ix.never_negative(length - 1 - step) else b.generate((), lambda: sc.holds([length - 1 - step]))


def _where_running(b: Lowering, running: Node | None, new: Sequence[Value], old: Sequence[Value]) -> list[Value]:
    if running is None:
        return list(new)
    if not all(have_one_type(*pair) for pair in zip(new, old, strict=True)):
        raise ShapeError("the shape of a result depends on the number of trips")
    return select(b, running, new, old)
