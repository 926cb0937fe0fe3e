"""All the steps of a recurrent layer as one problem, whose states never reach memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes, grid
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array, DType
from mlcc.problems.base import Problem, count_points, extent_of
from mlcc.problems.keys import Part, tagged


@dataclass(frozen=True)
class RecurrenceProblem(Problem):
    """`ops.Recurrence`, with an expression for each of its inputs.

    `weight` is in terms of direction, gate, unit and depth; `length` of row; the `initial` states of row, direction
    and unit; and the `terms` of time as well. The stores have `result`, at each position: a time, or past the last
    one a final state. The variables have those names.
    """

    op: ops.Recurrence
    weight_dtype: DType  # One that holds the weights without loss.
    position: Index
    time: Index
    row: Index
    direction: Index
    gate: Index
    unit: Index
    depth: Index
    weight: sc.Scalar
    length: sc.Scalar  # An int32, from 0 to the number of steps.
    initial: tuple[sc.Scalar, ...]
    terms: tuple[sc.Scalar, ...]

    title = "Recurrence"
    tag = "RecurrenceProblem"

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, self.weight_dtype)

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.row,), (self.position,), (self.direction, self.unit)

    def inner_variables(self) -> tuple[Index, ...]:
        return self.gate, self.depth

    def scaling_variables(self) -> tuple[Index, ...]:
        """More steps only repeat the same work."""
        return (self.row,)

    def layout_dims(self) -> Sequence[Dim]:
        return (extent_of(self.time),)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.weight, self.length, *self.initial, *self.terms)
        yield from (*self.op.cell.expressions, *super().expressions())

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        rows = evaluator.index(self.row).reshape(-1)

        def tensor(value: sc.Scalar, *axes: Index, own_rows: bool = True) -> Array:
            """Its values at the evaluator's rows, and at all of every other axis."""
            shape = [count_points([axis], evaluator.sizes) for axis in axes]
            points = grid(axes, shape)
            if own_rows and self.row != 0:
                place = axes.index(self.row)
                shape[place] = len(rows)
                points[self.row] = rows.reshape(-1, *[1] * (len(axes) - 1 - place))
            return np.broadcast_to(Evaluator(evaluator.sizes, points, buffers=evaluator.buffers).scalar(value), shape)

        state_axes = self.row, self.direction, self.unit
        inputs = [
            tensor(self.weight, self.direction, self.gate, self.unit, self.depth, own_rows=False),
            tensor(self.length, self.row),
            *(tensor(state, *state_axes) for state in self.initial),
            *(tensor(term, self.time, *state_axes) for term in self.terms),
        ]
        results = self.op.reference(inputs, evaluator.sizes)
        position, direction, unit = map(evaluator.index, (self.position, self.direction, self.unit))
        return [results[position, np.arange(len(rows)).reshape(-1, 1, 1), direction, unit]]

    def _looked_up(self) -> list[tuple[sc.Scalar, Dim]]:
        return [*super()._looked_up(), (self.length, extent_of(self.time) + 1)]

    def typical_magnitudes(self, sizes: Sizes) -> Mapping[int, float]:
        """Weights this small damp an error from step to step."""
        slots = (node.buffer for node in sc.walk(self.weight) if isinstance(node, sc.Load))
        return dict.fromkeys(slots, 0.5 / math.sqrt(count_points([self.depth], sizes)))

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        return count_points((self.time, self.row, self.direction, self.gate, self.unit, self.depth), sizes)

    def _bytes_moved(self, sizes: Sizes | None) -> int:
        """The terms are counted apart, since they are slices of one buffer."""
        loads = self.loads()
        by_step = [load for load in loads if load.depends_on(self.time)]
        others = [load for load in loads if load not in by_step]
        step_bytes = sum(self._distinct_bytes([load], sizes) for load in by_step)
        return step_bytes + self._distinct_bytes([*others, *self.stores], sizes)

    def outline(self, sizes: Sizes) -> str:
        variables = self.time, self.row, self.direction, self.gate, self.unit
        return f"{self.weight_dtype} " + "x".join(str(count_points([variable], sizes)) for variable in variables)

    def access_pattern(self, sizes: Sizes) -> Part:
        return len(self.op.cell.stages)

    def _key_parts(self) -> Sequence[Part]:
        cell = self.op.cell
        stages = [tagged("Stage", stage.operand, stage.first_gate, stage.end_gate) for stage in cell.stages]
        axes = self.position, self.time, self.row, self.direction, self.gate, self.unit, self.depth
        inputs = self.weight, self.length, self.initial, self.terms
        return stages, cell.updates, self.op.backward, self.weight_dtype.value, *axes, *inputs
