"""Recurrent layers. One product projects the inputs of all steps and directions, and a recurrence takes the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mlcc.importer.lowering import Lowering, fixed, one_of, require
from mlcc.importer.operators import activations as formulas
from mlcc.importer.operators.movement import cut
from mlcc.importer.operators.recurrent_steps import run_steps
from mlcc.importer.registry import operator
from mlcc.ir import DType, Node, ops
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.ir.ops.recurrence import Cell, Stage
from mlcc.ir.scalar import Scalar

Activation = Callable[[Scalar], Scalar]

# Each activation, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], int]] = {
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, 2),
    "elu": (formulas.elu, 1),
    "hardsigmoid": (formulas.hard_sigmoid, 2),
    "leakyrelu": (formulas.leaky_relu, 1),
    "relu": (formulas.relu, 0),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: sc.call("tanh", x * beta) * alpha, 2),
    "selu": (formulas.selu, 2),
    "sigmoid": (partial(sc.call, "sigmoid"), 0),
    "softplus": (formulas.softplus, 0),
    "softsign": (formulas.softsign, 0),
    "tanh": (partial(sc.call, "tanh"), 0),
    "thresholdedrelu": (formulas.thresholded_relu, 1),
}


def activation_formula(name: str) -> Callable[..., Scalar]:
    """A function of the value, and then of the activation's parameters."""
    one_of(name.lower(), "activation", *_ACTIVATIONS)
    return _ACTIVATIONS[name.lower()][0]


def named_activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """The activation, with as many parameters as it needs taken from those that are left."""
    formula, count = activation_formula(name), _ACTIVATIONS[name.lower()][1]
    parameters = [parameter for source in (alphas, betas)[:count] if (parameter := next(source, None)) is not None]
    return lambda x: formula(x, *parameters)


class _CellBuilder:
    """Writes a layer's cell. It has the arguments for the sums and the states, and collects the terms."""

    def __init__(
        self, b: Lowering, kind: _Kind, dtype: DType, activations: Sequence[Sequence[Activation]], clip: float | None
    ) -> None:
        self._b, self._activations, self._clip = b, activations, clip
        arguments = [sc.argument(position, dtype) for position in range(kind.gates + kind.states)]
        self.sums, self.states = arguments[: kind.gates], arguments[kind.gates :]
        self.terms: list[Node] = []

    def term(self, node: Node) -> Scalar:
        """The argument for a tensor that broadcasts to `[steps, rows, directions, units]`."""
        self.terms.append(self._b.with_rank(node, 4))
        return sc.argument(len(self.sums) + len(self.states) + len(self.terms) - 1, node.dtype)

    @cached_property
    def _is_second_direction(self) -> Scalar:
        return self.term(self._b.constant([[False], [True]]))

    def activate(self, which: int, x: Scalar, *, clips: bool = True) -> Scalar:
        """Each direction may have activations of its own."""
        if clips and self._clip is not None:
            x = formulas.clamp(x, -self._clip, self._clip)
        first, second = self._activations[0][which](x), self._activations[-1][which](x)
        return first if first is second else sc.where(self._is_second_direction, second, first)


@dataclass(frozen=True)
class _Operands:
    """A cell's arguments, by gate, and the attributes that choose its form."""

    projected: Sequence[Scalar]
    late_bias: Scalar | None  # Of a GRU's candidate, where the reset gate multiplies it.
    peepholes: Sequence[Scalar]
    input_forget: bool
    linear_before_reset: bool


def _rnn(cell: _CellBuilder, given: _Operands) -> Cell:
    return Cell((Stage(cell.states[0], 0, 1),), (cell.activate(0, given.projected[0] + cell.sums[0]),))


def _gru(cell: _CellBuilder, given: _Operands) -> Cell:
    (h,) = cell.states
    update, reset = (cell.activate(0, given.projected[gate] + cell.sums[gate]) for gate in range(2))

    stages: tuple[Stage, ...]
    if given.linear_before_reset:
        stages = (Stage(h, 0, 3),)
        remembered = reset * (cell.sums[2] if given.late_bias is None else cell.sums[2] + given.late_bias)
    else:
        stages = Stage(h, 0, 2), Stage(reset * h, 2, 3)
        remembered = cell.sums[2]

    candidate = cell.activate(1, given.projected[2] + remembered)
    return Cell(stages, ((1 - update) * candidate + update * h,))


def _lstm(cell: _CellBuilder, given: _Operands) -> Cell:
    h, c = cell.states
    totals = [own + fed for own, fed in zip(given.projected, cell.sums, strict=True)]

    def gate(which: int, seen: Scalar) -> Scalar:
        return cell.activate(0, totals[which] + given.peepholes[which] * seen if given.peepholes else totals[which])

    input_gate = gate(0, c)
    forget_gate = 1 - input_gate if given.input_forget else gate(2, c)
    next_c = forget_gate * c + input_gate * cell.activate(1, totals[3])
    next_h = gate(1, next_c) * cell.activate(2, next_c, clips=False)
    return Cell((Stage(h, 0, 4),), (next_h, next_c))


@dataclass(frozen=True)
class _Kind:
    cell: Callable[[_CellBuilder, _Operands], Cell]
    gates: int
    states: int
    activations: tuple[str, ...]


def _layer(
    kind: _Kind,
    b: Lowering,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    initial_h: Node | None = None,
    initial_c: Node | None = None,
    peepholes: Node | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Node]:
    one_of(direction, "direction", "forward", "reverse", "bidirectional")
    backward = (False, True) if direction == "bidirectional" else (direction == "reverse",)
    require(x.rank == weights.rank == recurrence.rank == 3, "the input and both weights need three dimensions")
    directions, units = len(backward), hidden_size or fixed(recurrence.shape[2], "hidden_size")
    fits = recurrence.shape == (*weights.shape[:2], units) == (directions, kind.gates * units, units)
    require(fits, "the weights do not fit hidden_size")

    x = b.move_axis(x, 1, 0) if layout else x
    steps, rows = x.shape[:2]
    if lengths and b.is_constant(lengths) and set(b.dims(lengths)) == {steps}:
        lengths = None

    alphas, betas, each = iter(activation_alpha), iter(activation_beta), len(kind.activations)
    named = [named_activation(name, alphas, betas) for name in activations or kind.activations * directions]
    require(len(named) >= each * directions, f"the layer needs {each * directions} activations")
    cell = _CellBuilder(b, kind, x.dtype, [named[way * each : (way + 1) * each] for way in range(directions)], clip)

    def by_gate(node: Node, gates: int) -> list[Scalar]:
        parts = b.reshape(node, (*node.shape[:-2], directions, gates, units))
        return [cell.term(b.pick(parts, -2, gate)) for gate in range(gates)]

    shift, late_bias = _biases(b, bias, units if linear_before_reset else 0) if bias else (None, None)
    operands = _Operands(
        by_gate(_project(b, x, weights, shift), kind.gates),
        cell.term(late_bias) if late_bias else None,
        by_gate(peepholes, 3) if peepholes else (),
        bool(input_forget),
        bool(linear_before_reset),
    )
    op = ops.Recurrence(kind.cell(cell, operands), backward)

    def initial(state: Node | None) -> Node:
        if state is None:
            return b.full((rows, directions, units), 0, x.dtype)
        return _fitted(b, state if layout else b.move_axis(state, 0, 1), (rows, directions, units))

    matrices = b.reshape(recurrence, (directions, kind.gates, units, units))
    states = [initial(state) for state in (initial_h, initial_c)[: kind.states]]
    counts = _fitted(b, b.along(lengths, 0, 1), (rows,)) if lengths else None
    outputs, finals = run_steps(b, op, matrices, counts, states, cell.terms)

    if counts:  # As in onnxruntime, an empty row ends with zero states.
        finals = [b.map(lambda count, end: sc.where(count > 0, end, 0), b.along(counts, 0, 3), end) for end in finals]
    if layout:
        return [b.move_axis(outputs, 1, 0), *finals]
    return [b.move_axis(outputs, 2, 1), *(b.move_axis(final, 1, 0) for final in finals)]


def _fitted(b: Lowering, x: Node, shape: Sequence[Dim]) -> Node:
    """`x` with exactly this shape, whatever names the file has for its sizes. An axis of size 1 broadcasts."""
    require(x.rank == len(shape), f"an operand has {x.rank} dimensions where {len(shape)} are needed")
    named = [1 if own == 1 else wanted for own, wanted in zip(x.shape, shape, strict=True)]
    return b.broadcast(b.with_shape(x, named), shape)


def _biases(b: Lowering, bias: Node, late_units: int) -> tuple[Node, Node | None]:
    """What is added to the projection, and the last `late_units` of the recurrent bias, which the cell adds itself."""
    require(bias.rank == 2, "the bias needs two dimensions")
    width = bias.shape[1] // 2
    own, early, late = cut(b, bias, 1, [width, width - late_units, late_units])
    return b.call("add", own, b.pad(early, [(0, 0), (0, late_units)])), late if late_units else None


def _project(b: Lowering, x: Node, weights: Node, shift: Node | None) -> Node:
    """`[steps, rows, directions, gates * units]`."""
    directions, width, features = weights.shape
    projected = b.matmul(x, b.swap_last(b.reshape(weights, (directions * width, features))))
    if shift:
        projected = b.call("add", projected, b.reshape(shift, (directions * width,)))
    return b.reshape(projected, (*x.shape[:2], directions, width))


operator("RNN")(partial(_layer, _Kind(_rnn, 1, 1, ("tanh",))))
operator("GRU")(partial(_layer, _Kind(_gru, 3, 1, ("sigmoid", "tanh"))))
operator("LSTM")(partial(_layer, _Kind(_lstm, 4, 2, ("sigmoid", "tanh", "tanh"))))
