"""The steps of a recurrent layer, whatever its cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import InternalError, ShapeError
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.base import Op, Tensor, broadcast_shapes
from mlcc.ir.ops.elementwise import check_arguments
from mlcc.ir.types import Array, TensorType, widen


@dataclass(frozen=True)
class Stage:
    """One product of a step: the vector of every unit's `operand`, times the matrices of these gates."""

    operand: sc.Scalar
    first_gate: int
    end_gate: int

    @property
    def gates(self) -> range:
        return range(self.first_gate, self.end_gate)


@dataclass(frozen=True)
class Cell:
    """One step of one hidden unit: its products in order, and then the next value of each state.

    The arguments of its expressions are each gate's sum, then each state, then each term. A stage may use the sums
    of those before it, as a GRU's candidate uses its reset gate. The first state is the step's output.
    """

    stages: tuple[Stage, ...]
    updates: tuple[sc.Scalar, ...]

    @property
    def gates(self) -> int:
        return self.stages[-1].end_gate

    @property
    def states(self) -> int:
        return len(self.updates)

    @property
    def expressions(self) -> tuple[sc.Scalar, ...]:
        return *(stage.operand for stage in self.stages), *self.updates


@dataclass(frozen=True)
class Recurrence(Op):
    """Runs `cell` along time, once for each entry of `backward`, which says whether that direction starts at the end.

    Inputs: the weights `[directions, gates, units, units]`, summed over their last axis; each row's length `[rows]`;
    each initial state `[rows, directions, units]`; then terms that broadcast to `[steps, rows, directions, units]`,
    such as the projected inputs. The result is `[steps + states, rows, directions, units]`: the output at each
    time, and then the final states. Past its length a row keeps its states and outputs zeros.
    """

    cell: Cell
    backward: tuple[bool, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        weights, lengths, *others = inputs
        initial, terms = others[: self.cell.states], others[self.cell.states :]
        directions, units = len(self.backward), weights.shape[-1]
        if weights.shape != (directions, self.cell.gates, units, units) or not isinstance(units, int):
            raise ShapeError("a recurrence needs a square matrix of fixed size for each gate", found=str(weights))
        if lengths.rank != 1 or not lengths.dtype.is_integer:
            raise ShapeError("a recurrence needs one integer length for each row", found=str(lengths))

        state_shape = (*lengths.shape, directions, units)
        steps, *step_shape = broadcast_shapes((1, *state_shape), *(term.shape for term in terms))
        if any(shape != state_shape for shape in (tuple(step_shape), *(state.shape for state in initial))):
            raise ShapeError(f"states and terms must have the shape {list(state_shape)}", found=str(others))

        for expression in self.cell.expressions:
            check_arguments(expression, [*[weights.dtype] * self.cell.gates, *(other.dtype for other in others)])
        return TensorType(weights.dtype, (steps + self.cell.states, *state_shape))

    def reference(self, inputs: Sequence[Array], sizes: Sizes) -> Array:
        weights, lengths, *others = map(widen, inputs)
        initial, terms = others[: self.cell.states], others[self.cell.states :]
        shape = np.broadcast_shapes((1, *initial[0].shape), *(term.shape for term in terms))
        steps = shape[0]

        result = np.zeros((steps + self.cell.states, *shape[1:]), weights.dtype)
        for direction, backward in enumerate(self.backward):
            states = [state[:, direction] for state in initial]
            own_terms = [np.broadcast_to(term, shape)[:, :, direction] for term in terms]
            for time in reversed(range(steps)) if backward else range(steps):
                updated = self._step(weights[direction], states, [term[time] for term in own_terms], sizes)
                is_active = time < lengths[:, None]
                states = [np.where(is_active, new, old) for new, old in zip(updated, states, strict=True)]
                result[time, :, direction] = np.where(is_active, states[0], 0)
            result[steps:, :, direction] = states
        return result

    def _step(self, weights: Array, states: Sequence[Array], terms: Sequence[Array], sizes: Sizes) -> list[Array]:
        arguments = [*[np.zeros(())] * self.cell.gates, *states, *terms]
        evaluator = Evaluator(sizes, arguments=arguments)  # It reads a sum only once its stage has filled it in.
        for stage in self.cell.stages:
            vectors = np.broadcast_to(evaluator.scalar(stage.operand), states[0].shape)
            for gate in stage.gates:
                arguments[gate] = vectors @ weights[gate].T
        return [evaluator.scalar(update) for update in self.cell.updates]

    def element(self, inputs: Sequence[Tensor], index: tuple[Index, ...]) -> sc.Scalar:
        raise InternalError("a recurrence has no formula for one element, so it needs a kernel of its own")
