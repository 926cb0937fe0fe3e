"""Loops. A short one is unrolled. Any other is compiled once, and the host repeats it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlcc.errors import ModelError
from mlcc.importer.branches import flag_of, verdict_of
from mlcc.importer.carrying import Carry, Frame, Stored, guess_carry
from mlcc.importer.limits import MAX_STEPS
from mlcc.importer.lowering import Lowering, Value
from mlcc.importer.measuring import LARGEST_OWN_CAP
from mlcc.importer.packing import RaggedItem, as_ragged
from mlcc.importer.recorder import defines_any
from mlcc.importer.symbolic import indicator
from mlcc.importer.unrolling import LoopSpec, Results, Trip, unroll
from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, Carried, Let, Loop, Message
from mlcc.ir.index import Dim, Size
from mlcc.ir.ops.memory import ROW_ALIGNMENT

FEW_TRIPS = 8
DEFAULT_BOUND = 10_000  # On the trips of a loop that has no limit, and whose memory does not depend on one.
_UNLIMITED = LARGEST_OWN_CAP * 64

Step = Callable[[Dim, Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]


def repeat(b: Lowering, trips: Dim, states: Sequence[Node], step: Step) -> tuple[list[Node], list[Node]]:
    """A counted loop over tensors. `step` maps a trip's index and the states to the next states and some rows.

    The result is the last states, and each row stacked along a new first axis. Where the number of trips varies, an
    index that is a plain integer may lie past it: `row_of` reads a tensor safely.
    """

    def trip(index: Dim, going: Node, current: Sequence[Value]) -> Trip:
        return Trip(going, *step(index, tensors(current)))

    results = lower_loop(b, LoopSpec(trips, b.constant(True), states, trip, collects=True))
    return tensors(results.states), results.stacks


def row_of(b: Lowering, x: Node, index: Dim) -> Node:
    """`x[index]`. An unrolled trip gets zeros at the sizes where it is not reached."""
    inside = sc.in_range(index, x.shape[0]) if isinstance(index, int) else ()
    return b.view(x, x.shape[1:], lambda *rest: (index, *rest), lambda *_: inside)


def tensors(values: Sequence[Value]) -> list[Node]:
    nodes = [value for value in values if isinstance(value, Node)]
    if len(nodes) != len(values):
        raise ModelError("a sequence is given where a tensor is needed")
    return nodes


def lower_loop(b: Lowering, loop: LoopSpec) -> Results:
    is_short = loop.limit is not None and ix.upper(loop.limit) <= FEW_TRIPS
    if is_short or b.flattens or verdict_of(b, loop.going) is False:
        with suppress(ModelError):
            with b.steps.body() as unrolled:
                results, is_masked = unroll(b, loop)
            # A trip that is not reached must not read or check anything.
            if not is_masked or all(isinstance(step, Node) for step in unrolled.steps):
                b.steps.splice(unrolled)
                return results

    try:
        with b.steps.body() as real:
            found = _RealLoop(b, loop).build()
    except ModelError as error:  # Each trip may still make sense by itself, as when it changes a rank.
        with suppress(ModelError):
            return unroll(b, loop)[0]
        raise error from None

    if found is None:
        return unroll(b, loop)[0]
    b.steps.splice(real)
    return found


@dataclass(frozen=True)
class _Attempt:
    """The body, built for any trip."""

    frame: Frame
    index: Size
    states: list[Value]
    trip: Trip


class _RealLoop:
    def __init__(self, b: Lowering, loop: LoopSpec) -> None:
        self._b, self._loop = b, loop
        self._trips = _UNLIMITED if loop.limit is None else loop.limit  # Lowered once the condition is understood.
        self._carries: list[Carry] = []

    def build(self) -> Results | None:
        """None if the loop is better unrolled: it turns out to be short, or it folds to constants."""
        b, loop = self._b, self._loop
        with b.steps.body() as probe:
            first = loop.trip(0, b.constant(True), loop.states)
        results = [first.going, *first.states, *first.rows]
        is_constant = all(isinstance(result, Node) and b.is_constant(result) for result in results)
        self._carries = [guess_carry(b, *pair, probe) for pair in zip(loop.states, first.states, strict=True)]

        if ix.upper(self._trips) > LARGEST_OWN_CAP:  # The condition may hold the real limit.
            with suppress(ModelError):
                self._understand_condition(self._settled(LARGEST_OWN_CAP))

        most = self._most_trips()
        attempt = self._settled(most)
        is_counted = self._understand_condition(attempt)
        if self._most_trips() < most:
            attempt = self._settled(self._most_trips())

        is_fixed = is_counted and isinstance(self._trips, int) and b.is_constant(loop.going)
        if is_fixed and ix.upper(self._trips) <= (MAX_STEPS if is_constant else FEW_TRIPS):
            return None
        return self._finish(attempt, is_counted)

    # ---- How many trips ----

    def _most_trips(self) -> int:
        measurer, own = self._b.measurer, max(ix.upper(self._trips), 1)
        if own <= LARGEST_OWN_CAP:
            is_from_data = self._b.steps.is_measured(self._trips)
            return min(own, (measurer.bound() if is_from_data else measurer.named_bound()) or own)
        if bound := measurer.bound():
            return bound
        if self._loop.collects or any(isinstance(carry, Stored) and carry.grows for carry in self._carries):
            limit = self._loop.limit_operand
            source = limit if limit and self._b.is_data(limit) else self._loop.going
            raise measurer.missing_bound(source, "the number of trips")
        return DEFAULT_BOUND

    def _understand_condition(self, attempt: _Attempt) -> bool:
        """Turns each test of a counter into a limit on the trips. Tells whether the condition has no other part."""
        b, is_counted = self._b, True
        with b.steps.reopened(attempt.frame.body):
            flags = [b.measurer.as_dim(test) for test in _conjuncts(b.measurer.formula(attempt.trip.going))]

        for flag in flags:
            trips = None if flag is None else _trips_while(flag, attempt.index)
            if trips is None or defines_any(attempt.frame.body, trips):
                is_counted = False
            else:
                self._trips = ix.minimum(self._trips, trips)
        return is_counted

    # ---- The body ----

    def _settled(self, most_trips: int) -> _Attempt:
        """Builds the body until it bears out how each value is carried. Every revision is a weaker guess."""
        while True:
            try:
                attempt = self._attempt(most_trips)
            except RaggedItem as error:
                revised = [_made_ragged(self._b, carry, error) for carry in self._carries]
                if revised == self._carries:
                    raise
            else:
                with self._b.steps.reopened(attempt.frame.body):
                    changes = zip(self._carries, attempt.states, attempt.trip.states, strict=True)
                    revised = [carry.revised(attempt.frame, *change) for carry, *change in changes]
                if revised == self._carries:
                    return attempt
            self._carries = revised

    def _attempt(self, most_trips: int) -> _Attempt:
        b = self._b
        index = b.steps.new_size(f"trip of {b.site.tensors[0]}", 0, most_trips // 2, most_trips - 1)
        b.trips.append(index.expression)
        try:
            with b.steps.body([index]) as body:
                frame = Frame(b, index.expression, most_trips, body)
                states = [carry.enter(frame) for carry in self._carries]
                return _Attempt(frame, index, states, self._loop.trip(index.expression, b.constant(True), states))
        finally:
            b.trips.pop()

    def _finish(self, attempt: _Attempt, is_counted: bool) -> Results:
        b, frame, trip = self._b, attempt.frame, attempt.trip
        trips = self._trips * flag_of(b, self._loop.going)
        count = b.steps.new_size(b.site.tensors[0], 0, (frame.most_trips + 1) // 2, frame.most_trips)
        frame.sizes.append(Carried(count, 0, frame.index + 1))
        conditions = [trips - 1 - count.expression]

        changes = list(zip(self._carries, attempt.states, trip.states, strict=True))
        with b.steps.reopened(frame.body):
            for carry, current, following in changes:
                carry.leave(frame, current, following)
            stacks = [_collect(frame, row) for row in trip.rows]
            if not is_counted:
                going = b.steps.new_size("going", 0, 1, 1)
                frame.sizes.append(Carried(going, 1, flag_of(b, trip.going)))
                conditions.append(going.expression - 1)

        is_within_bound = ix.upper(trips) <= frame.most_trips
        complaint: Message = (
            f"{b.site.title}: the loop has not ended after {frame.most_trips} trips",
            b.measurer.advice,
        )
        start = Let(attempt.index, sc.index_value(count.expression), () if is_within_bound else complaint)
        b.steps.add(*frame.before, Loop(tuple(frame.sizes), tuple(conditions), (start, *frame.body.steps)))

        made = trips if is_counted and is_within_bound else count.expression
        finals = [carry.final(b, made, current, following) for carry, current, following in changes]
        return Results(finals, [_fetch_rows(b, local, row, made) for local, row in zip(stacks, trip.rows, strict=True)])


def _conjuncts(condition: sc.Scalar) -> Iterator[sc.Scalar]:
    if isinstance(condition, sc.Call) and condition.name == "bit_and":
        for part in condition.arguments:
            yield from _conjuncts(part)
    else:
        yield condition


def _trips_while(flag: Dim, index: Size) -> Dim | None:
    """The trips of a loop that goes on after each one for which the flag is 1, if that is a linear test."""
    if isinstance(flag, int):
        return _UNLIMITED if flag else 1

    for least in ix.operations(flag):
        for slack in (operand - 1 for operand in (least.left, least.right)):
            at_start = ix.substitute(slack, {index.expression: 0})
            step = at_start - ix.substitute(slack, {index.expression: 1})
            is_linear = isinstance(step, int) and step > 0 and slack == at_start - step * index.expression
            if is_linear and flag in (indicator(slack), 1 - indicator(-1 - slack)):
                return ix.maximum(at_start // step + 2, 1)
    return None


def _made_ragged(b: Lowering, carry: Carry, error: RaggedItem) -> Carry:
    example = carry.example if isinstance(carry, Stored) else None
    if not example or example.ragged is not None or example.tensor.shape[1:] != error.expected:
        return carry
    ragged = as_ragged(b, example, error.axis)
    return Stored(ragged.tensor, example=ragged)


def _pitch_of(row: Node) -> Dim:
    return ix.round_up(row.type.elements, ROW_ALIGNMENT // row.dtype.bytes)


def _collect(frame: Frame, row: Node) -> ops.Local:
    if defines_any(frame.body, *row.shape):
        raise ModelError("the rows that a loop collects differ in shape", found=str(row.type))
    local = ops.Local(row.dtype, frame.most_trips * ix.upper(_pitch_of(row)))
    frame.b.steps.add(Assign(local, row, frame.index * _pitch_of(row)))
    return local


def _fetch_rows(b: Lowering, local: ops.Local, row: Node, count: Dim) -> Node:
    padded = b.add(ops.Fetch(local, (count, _pitch_of(row))), row)
    return b.view(padded, (count, *row.shape), lambda trip, *rest: (trip, ix.flatten(rest, row.shape)))
