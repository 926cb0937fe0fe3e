"""Recurrent layers. The inputs of all steps are projected by one matrix product, and the steps are unrolled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from mlcc.importer.limits import check_steps
from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators import activations as formulas
from mlcc.importer.operators.control import is_reached, stacked_steps, step_of
from mlcc.importer.operators.indexing import reverse_sequence
from mlcc.importer.operators.movement import cut
from mlcc.importer.registry import operator
from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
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


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each step method maps the projected input and the states to the next states."""

    b: Lowering
    recurrence: Node  # [hidden, gates * hidden]
    recurrent_bias: Node | None  # Only where it cannot be added to the projected input.
    peepholes: Node | None
    activations: Sequence[Activation]
    clip: float | None
    input_forget: bool

    def activate(self, which: int, x: Scalar) -> Scalar:
        return self.activations[which](x if self.clip is None else formulas.clamp(x, -self.clip, self.clip))

    def gates(self, x: Node) -> list[Node]:
        hidden = self.recurrence.shape[0]
        return cut(self.b, x, -1, [hidden] * ix.upper(x.shape[-1] // hidden))

    def rnn(self, x: Node, h: Node) -> list[Node]:
        return [self.b.map(lambda own, fed: self.activate(0, own + fed), x, self.b.matmul(h, self.recurrence))]

    def gru(self, x: Node, h: Node) -> list[Node]:
        b, hidden = self.b, h.shape[-1]
        update, reset, new = self.gates(x)
        if self.recurrent_bias:  # The reset gate applies after the product, so one product serves all gates.
            fed = self.gates(b.call("add", b.matmul(h, self.recurrence), self.recurrent_bias))
            kept = b.map(lambda own, back, value: self.activate(0, own + back) * value, reset, fed[1], fed[2])
        else:
            for_gates, for_new = cut(b, self.recurrence, 1, [2 * hidden, hidden])
            fed = self.gates(b.matmul(h, for_gates))
            kept = b.matmul(
                b.map(lambda own, back, value: self.activate(0, own + back) * value, reset, fed[1], h), for_new
            )

        def blend(gate: Scalar, fed_gate: Scalar, own: Scalar, remembered: Scalar, old: Scalar) -> Scalar:
            share = self.activate(0, gate + fed_gate)
            return (1 - share) * self.activate(1, own + remembered) + share * old

        return [b.map(blend, update, fed[0], new, kept, h)]

    def lstm(self, x: Node, h: Node, c: Node) -> list[Node]:
        b = self.b
        write, show, keep, new = self.gates(b.call("add", b.matmul(h, self.recurrence), x))
        peeks = self.gates(self.peepholes) if self.peepholes else None

        def peeking(gate: Node, which: int, cell: Node) -> Node:
            return b.wide(lambda own, weight, value: own + weight * value, gate, peeks[which], cell) if peeks else gate

        def next_cell(write: Scalar, keep: Scalar, new: Scalar, old: Scalar) -> Scalar:
            written = self.activate(0, write)
            return (1 - written if self.input_forget else self.activate(0, keep)) * old + written * self.activate(
                1, new
            )

        c = b.wide(next_cell, peeking(write, 0, c), peeking(keep, 2, c), new, c)
        shown = peeking(show, 1, c)
        return [
            b.map(lambda gate, cell: self.activate(0, gate) * self.activations[2](cell), shown, c, dtype=h.dtype),
            c,
        ]


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Node]]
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
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    require(x.rank == weights.rank == recurrence.rank == 3, "the input and both weights need three dimensions")
    hidden = hidden_size or recurrence.shape[2]
    require(recurrence.shape == (len(backwards), kind.gates * hidden, hidden), "the weights do not fit hidden_size")
    x = b.move_axis(x, 1, 0) if layout else x
    if lengths and b.is_constant(lengths) and set(b.dims(lengths)) == {x.shape[0]}:
        lengths = None
    alphas, betas, each = iter(activation_alpha), iter(activation_beta), len(kind.activations)
    named = [named_activation(name, alphas, betas) for name in activations or kind.activations * len(backwards)]
    zeros = b.full((x.shape[1], hidden), 0, x.dtype)
    runs = []
    for way, backward in enumerate(backwards):
        own_bias = b.pick(bias, 0, way) if bias else b.full([2 * kind.gates * hidden], 0, x.dtype)
        shift, late = cut(b, own_bias, 0, [kind.gates * hidden] * 2)
        ordered = _reversed(b, x, lengths) if backward else x
        projected = b.matmul(ordered, b.swap_last(b.pick(weights, 0, way)))
        if bias:
            projected = b.call("add", projected, shift if linear_before_reset else b.call("add", shift, late))
        cell = _Cell(
            b,
            b.swap_last(b.pick(recurrence, 0, way)),
            late if linear_before_reset else None,
            b.pick(peepholes, 0, way) if peepholes else None,
            named[way * each : (way + 1) * each],
            clip,
            bool(input_forget),
        )
        states = [b.pick(state, layout, way) if state else zeros for state in (initial_h, initial_c)[: kind.states]]
        outputs, *finals = _unroll(b, partial(kind.step, cell), projected, states, lengths)
        runs.append(
            [_reversed(b, outputs, lengths) if backward else outputs, *(b.cast(state, x.dtype) for state in finals)]
        )
    all_outputs, *all_finals = zip(*runs, strict=True)
    stacked = b.stack(all_outputs, 1)
    sequence = b.move_axis(stacked, 2, 0) if layout else stacked
    return [sequence, *(b.stack(directions, layout) for directions in all_finals)]


def _reversed(b: Lowering, x: Node, lengths: Node | None) -> Node:
    return reverse_sequence(b, x, lengths) if lengths else b.flip(x, 0)


def _unroll(
    b: Lowering, step: Callable[..., list[Node]], projected: Node, states: list[Node], lengths: Node | None
) -> list[Node]:
    """The outputs of all steps, then the final states.

    Past its own length a row keeps its states and outputs zeros. As in onnxruntime, an empty row ends with zero states.
    """
    length, rows = projected.shape[0], []
    for time in range(max(check_steps(length), 1)):
        updated = step(step_of(b, projected, time), *states)
        output, active = updated[0], is_reached(b, time, length)
        if lengths:
            active = b.call("less", b.constant(time, lengths.dtype), b.along(lengths, 0, 2))
            output = b.map(lambda running, value: sc.where(running, value, 0), active, output)
        rows.append(output)
        states = [b.map(sc.where, active, *pair) for pair in zip(updated, states, strict=True)] if active else updated

    if lengths:
        counts = b.along(lengths, 0, 2)
        states = [b.map(lambda count, state: sc.where(count > 0, state, 0), counts, state) for state in states]
    return [stacked_steps(b, rows, length), *states]


operator("RNN")(partial(_layer, _Kind(_Cell.rnn, 1, 1, ("tanh",))))
operator("GRU")(partial(_layer, _Kind(_Cell.gru, 3, 1, ("sigmoid", "tanh"))))
operator("LSTM")(partial(_layer, _Kind(_Cell.lstm, 4, 2, ("sigmoid", "tanh", "tanh"))))
