"""One step of training as one graph: the loss, its gradients, and the update of the weights, which are state.

No step with a loss or a gradient that is not finite changes anything. So the state is always the last good one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mlcc.errors import InputError
from mlcc.importer import ImportedModel
from mlcc.importer.gradients import checked_gradients, finished
from mlcc.importer.main_graph import UPDATED
from mlcc.ir import Array, DType, Graph, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import as_procedure
from mlcc.ir.editing import Editor
from mlcc.training import losses
from mlcc.training.settings import CROSS_ENTROPY, MSE, SGD, Settings

# The step's own ports. A slash first sets them apart from a model's.
LABELS, SHARES, RATE, IS_LAST, LOSS, NORM = "/labels", "/shares", "/rate", "/is last", "/loss", "/norm"
STATE = "/state/"
STATE_PATTERN = f"{STATE}*=/next/*"
WEIGHT, SUM, BATCHES = "weight/", "sum/", "batches"  # Names within the state.

_SINGLE = DType.FLOAT32
_SECOND_DECAY, _EPSILON = 0.999, 1e-8
_FIRST_SCALE, _GROWTH_STEPS = 2.0**16, 2000


@dataclass(frozen=True)
class Step:
    graph: Graph
    initial: Mapping[str, Array]  # Of the state that does not start as zeros.
    classes: int | None


def training_step(model: ImportedModel, settings: Settings, label_shape: ix.Shape, *, scales_loss: bool) -> Step:
    return _StepBuilder(model, settings).build(label_shape, scales_loss)


class _StepBuilder:
    def __init__(self, model: ImportedModel, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._b = Editor(as_procedure(model.graph))
        self._initial: dict[str, Array] = {}
        self._next: dict[str, Node] = {}
        self._weights: dict[str, Node] = {}  # In float32, whatever the file has.
        self._classes: int | None = None

    def build(self, label_shape: ix.Shape, scales_loss: bool) -> Step:
        b, model = self._b, self._model
        stored = {**model.weights, **model.statistics}
        names = {model.graph.inputs[name]: name for name in stored}
        b.copy_nodes(lambda node: self._master(names[node], stored[names[node]]) if node in names else None)
        b.origins = ()

        loss = self._loss(label_shape)
        scale = self._state("scale", (), np.float32(_FIRST_SCALE)) if scales_loss else b.full((), 1, _SINGLE)
        learned = {name: self._weights[name] for name in model.weights if name not in model.statistics}
        scaled = checked_gradients(b, loss, scale, learned, self._settings.loss)
        b.origins = ()

        is_last = b.input(IS_LAST, DType.BOOL, ())
        found = {name: self._accumulated(name, b.call("divide", g, scale), is_last) for name, g in scaled.items()}
        squares = [b.reshape(b.reduce("add", b.call("multiply", g, g), range(g.rank)), [1]) for g in found.values()]
        norm = b.call("sqrt", b.reshape(b.reduce("add", b.concat(squares, 0), [0]), ()))
        is_good = b.map(lambda loss, norm: _is_finite(loss) & _is_finite(norm), loss, norm)

        self._update(found, norm, b.call("bit_and", is_last, is_good))
        for name in model.statistics:
            new = b.cast(b.copies[model.graph.outputs[name + UPDATED]], _SINGLE)
            self._next[WEIGHT + name] = b.call("where", is_good, new, self._weights[name])
        if scales_loss:
            self._rescale(scale, is_last, is_good)
        is_done = b.map(
            lambda is_last, is_good, loss: is_last & (is_good | _is_finite(loss) & scales_loss), is_last, is_good, loss
        )
        self._count(BATCHES, is_done)

        outputs = {LOSS: loss, NORM: norm, **{f"/next/{name}": node for name, node in self._next.items()}}
        graph = finished(b, (name for name in model.graph.inputs if name not in stored), outputs)
        return Step(graph, self._initial, self._classes)

    def _state(
        self, name: str, shape: ix.Shape, initial: Array | np.float32 | None = None, dtype: DType = _SINGLE
    ) -> Node:
        if initial is not None:
            self._initial[STATE + name] = np.asarray(initial, dtype.numpy)
        return self._b.input(STATE + name, dtype, shape)

    def _master(self, name: str, array: Array) -> Node:
        self._weights[name] = self._state(WEIGHT + name, array.shape, array)
        return self._b.cast(self._weights[name], DType.of(array.dtype))

    def _count(self, name: str, condition: Node) -> Node:
        """How many runs the condition has held in, this one included."""
        count = self._state(name, (), dtype=DType.INT64)
        self._next[name] = self._b.map(lambda count, holds: count + sc.cast(holds, count.dtype), count, condition)
        return self._next[name]

    def _loss(self, label_shape: ix.Shape) -> Node:
        b, kind = self._b, self._settings.loss
        outputs = {name: b.copies[node] for name, node in self._model.graph.outputs.items()}
        first, shares = next(iter(outputs.values())), b.input(SHARES, _SINGLE, [self._settings.rows])
        if kind == CROSS_ENTROPY:
            self._classes = ix.upper(first.shape[losses.class_axis(first.shape, label_shape)])
            return losses.weighted_sum(
                b, losses.cross_entropy(b, first, b.input(LABELS, DType.INT64, label_shape)), shares
            )
        if kind == MSE:
            return losses.weighted_sum(b, losses.squared_error(b, first, b.input(LABELS, _SINGLE, label_shape)), shares)

        scalars = [name for name, node in outputs.items() if node.dtype.is_float and node.type.elements == 1]
        if kind not in scalars:
            raise InputError(f"unknown loss {kind!r}", needed=" or ".join([CROSS_ENTROPY, MSE, *map(repr, scalars)]))
        return losses.weighted_sum(b, b.reshape(b.cast(outputs[kind], _SINGLE), [1]), shares)

    def _accumulated(self, name: str, gradient: Node, is_last: Node) -> Node:
        if self._settings.rows == self._settings.batch:
            return gradient
        total = self._b.call("add", self._state(SUM + name, gradient.shape), gradient)
        self._next[SUM + name] = self._b.map(lambda total, is_last: sc.where(is_last, 0, total), total, is_last)
        return total

    def _update(self, found: Mapping[str, Node], norm: Node, applies: Node) -> None:
        b, settings, rate = self._b, self._settings, self._b.input(RATE, _SINGLE, ())
        if limit := settings.clip:
            factor = b.map(lambda norm: sc.call("minimum", limit / (norm + 1e-6), 1), norm)
            found = {name: b.call("multiply", gradient, factor) for name, gradient in found.items()}

        def advance(name: str, old: Node, formula: Callable[..., sc.Scalar], *others: Node) -> Node:
            """One formula of the old value, so that it is written in place."""

            def guarded(applies: sc.Scalar, own: sc.Scalar, *rest: sc.Scalar) -> sc.Scalar:
                return sc.where(applies, formula(own, *rest), own)

            self._next[name] = b.map(guarded, applies, old, *others)
            return self._next[name]

        momentum, decay = settings.momentum, settings.decay
        corrections = () if settings.optimizer == SGD else self._bias_corrections(applies)
        for name, gradient in found.items():
            weight, first = self._weights[name], self._state(f"first/{name}", gradient.shape)
            if settings.optimizer == SGD:
                decayed = b.map(lambda g, w: g + w * decay, gradient, weight) if decay else gradient
                first = advance(f"first/{name}", first, lambda m, g: m * momentum + g, decayed)
                advance(WEIGHT + name, weight, lambda w, m, rate: w - rate * m, first, rate)
                continue

            second = self._state(f"second/{name}", gradient.shape)
            first = advance(f"first/{name}", first, lambda m, g: m * momentum + g * (1 - momentum), gradient)
            second = advance(
                f"second/{name}", second, lambda v, g: v * _SECOND_DECAY + g * g * (1 - _SECOND_DECAY), gradient
            )
            advance(WEIGHT + name, weight, _adam(decay), first, second, rate, *corrections)

    def _bias_corrections(self, applies: Node) -> Sequence[Node]:
        """Adam's moments start at 0, and so are too small by these factors."""
        updates = self._b.cast(self._count("updates", applies), DType.FLOAT64)
        powers = (
            self._b.call("power", self._b.full((), x, updates.dtype), updates)
            for x in (self._settings.momentum, _SECOND_DECAY)
        )
        return [self._b.map(lambda power: sc.cast(1 / (1 - power), _SINGLE), power) for power in powers]

    def _rescale(self, scale: Node, is_last: Node, is_good: Node) -> None:
        """An overflow halves the loss's scale, and a long calm doubles it."""
        b, calm = self._b, self._state("calm", ())
        longer = b.map(lambda calm, is_good: sc.where(is_good, calm + 1, 0), calm, is_good)

        def rescaled(scale: sc.Scalar, calm: sc.Scalar) -> sc.Scalar:
            return sc.where(calm < 1, scale * 0.5, sc.where(calm < _GROWTH_STEPS, scale, scale * 2))

        self._next["scale"] = b.call("where", is_last, b.map(rescaled, scale, longer), scale)
        self._next["calm"] = b.call(
            "where", is_last, b.map(lambda x: sc.call("remainder", x, _GROWTH_STEPS), longer), calm
        )


def _adam(decay: float) -> Callable[..., sc.Scalar]:
    def formula(
        weight: sc.Scalar, first: sc.Scalar, second: sc.Scalar, rate: sc.Scalar, *factors: sc.Scalar
    ) -> sc.Scalar:
        change = first * factors[0] / (sc.call("sqrt", second * factors[1]) + _EPSILON)
        return weight * (1 - rate * decay) - rate * change

    return formula


def _is_finite(x: sc.Scalar) -> sc.Scalar:
    return sc.call("abs", x) < float("inf")
