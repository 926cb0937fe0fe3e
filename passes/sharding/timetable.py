"""The one order in which all ranks go through a stretch of statements and its micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlcc.ir import Node, ops
from mlcc.ir.control import Assign
from mlcc.passes.sharding.layouts import REPLICATED
from mlcc.passes.sharding.plan import Sharding

_PERIOD = 2  # Slots from one micro-batch to the next. It leaves room for one backward task between two forward ones.


class Turn(NamedTuple):
    """The statements of a turn follow each other on their stages with no wait for another stage."""

    epoch: int  # A new one starts where all micro-batches must have met.
    is_divided: bool  # What has no micro-batches comes first.
    slot: int
    micro_batch: int


def timetable(plan: Sharding, statements: Sequence[Node | Assign]) -> list[tuple[Turn, Node | Assign]]:
    """A micro-batch moves on by one stage in each slot, forwards and then backwards.

    So after the first few, each stage takes turns: one forward, one backward. It holds the activations of no more
    micro-batches than there are stages from it on.
    """
    count = plan.mesh.micro_batches
    if count == 1:
        return [(Turn(0, False, 0, 0), statement) for statement in statements]

    firsts: dict[Node | Assign, Turn] = {}
    assigned: dict[ops.Local, Turn] = {}
    for statement in statements:
        is_divided = isinstance(statement, Node) and plan.placement(statement).batch is not REPLICATED
        earliest = [Turn(0, is_divided, 0, 0)]
        for operand, want in plan.inputs(statement):
            if (turn := firsts.get(operand)) is None:
                continue
            if turn.is_divided and want.batch != plan.placement(operand).batch:
                earliest.append(Turn(turn.epoch + 1, is_divided, 0, 0))
            else:
                hops = bool(plan.receivers(operand, want)) and turn.is_divided == is_divided
                earliest.append(
                    Turn(turn.epoch, is_divided, (turn.slot if turn.is_divided == is_divided else 0) + hops, 0)
                )

        if isinstance(statement, Node) and isinstance(statement.op, ops.Fetch) and statement.op.local in assigned:
            earliest.append(assigned[statement.op.local])
        firsts[statement] = max(earliest)
        if isinstance(statement, Assign):
            assigned[statement.local] = firsts[statement] = max(
                firsts[statement], assigned.get(statement.local, earliest[0])
            )

    turns = [
        (turn._replace(slot=turn.slot + _PERIOD * number, micro_batch=number), statement)
        for statement, turn in firsts.items()
        for number in range(count if turn.is_divided else 1)
    ]
    # In one slot the forward task goes first, since the next stage is waiting for it.
    return sorted(turns, key=lambda pair: pair[0]._replace(micro_batch=-pair[0].micro_batch))
