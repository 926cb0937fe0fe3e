"""Random draws. Each node has its own stream, in which every run and every trip of a loop starts somewhere else.

The place comes from state on the device, so a run that is replayed from a CUDA graph still draws afresh.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mlcc.errors import ModelError
from mlcc.importer.lowering import Float, Lowering, require
from mlcc.importer.registry import operator
from mlcc.importer.tensors import code_of, dtype_of
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign
from mlcc.ir.index import Dim

Seed = float | None

_STRIDE = 0x9E3779B97F4A7C15  # Odd, and its multiples are spread evenly over 64 bits.


def _state(b: Lowering) -> Node:
    return b.add(ops.Fetch(b.random_state, (2,)))


def count_run(b: Lowering) -> None:
    """The last step of a model. It is dropped if nothing draws."""
    b.origins = ()
    counted = b.call("add", _state(b), b.arange(2, dtype=DType.UINT64))
    b.steps.add(Assign(b.random_state, counted, is_last=True))


def _draw(
    b: Lowering, shape: Sequence[Dim], formula: Callable[..., sc.Scalar], count: int, dtype: DType, seed: Seed
) -> Node:
    """`formula` of `count` independent uniform numbers, for each element. The file's own seed replaces the key."""
    streams = [sc.literal(b.new_stream(seed), DType.INT64) for _ in range(count)]

    def element(position: sc.Scalar, key: sc.Scalar, runs: sc.Scalar) -> sc.Scalar:
        start = runs * _STRIDE
        for trip in b.trips:
            start = (start + sc.index_value(trip, DType.UINT64)) * _STRIDE
        place = sc.cast(position + start + key if seed is None else position + start, DType.INT64)
        return sc.cast(formula(*(sc.call("random", stream, place) for stream in streams)), dtype)

    positions = b.generate(shape, lambda *index: sc.index_value(ix.flatten(index, shape), DType.UINT64))
    state = _state(b)
    return b.map(element, positions, b.pick(state, 0, 0), b.pick(state, 0, 1), dtype=dtype)


@operator("RandomUniform")
def uniform(
    b: Lowering, *, shape: Sequence[Dim], dtype: int = 1, high: float = 1.0, low: float = 0.0, seed: Seed = None
) -> Node:
    return _draw(b, b.shape(shape), lambda draw: draw * (high - low) + low, 1, dtype_of(dtype), seed)


@operator("RandomNormal")
def normal(
    b: Lowering, *, shape: Sequence[Dim], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: Seed = None
) -> Node:
    def box_muller(radius: sc.Scalar, angle: sc.Scalar) -> sc.Scalar:
        return sc.call("sqrt", sc.call("log", 1 - radius) * -2) * sc.call("cos", angle * math.tau) * scale + mean

    return _draw(b, b.shape(shape), box_muller, 2, dtype_of(dtype), seed)


@operator("RandomUniformLike")
def uniform_like(
    b: Lowering, x: Node, *, dtype: int = 0, high: float = 1.0, low: float = 0.0, seed: Seed = None
) -> Node:
    return uniform(b, shape=x.shape, dtype=dtype or code_of(x.dtype), high=high, low=low, seed=seed)


@operator("RandomNormalLike")
def normal_like(
    b: Lowering, x: Node, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: Seed = None
) -> Node:
    return normal(b, shape=x.shape, dtype=dtype or code_of(x.dtype), mean=mean, scale=scale, seed=seed)


@operator("Bernoulli")
def bernoulli(b: Lowering, chance: Node, *, dtype: int = 0, seed: Seed = None) -> Node:
    drawn = b.map(
        lambda draw, limit: sc.cast(draw, limit.dtype) < limit, uniform(b, shape=chance.shape, seed=seed), chance
    )
    return b.cast(drawn, dtype_of(dtype) if dtype else chance.dtype)


@operator("Multinomial")
def multinomial(b: Lowering, logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: Seed = None) -> Node:
    """A sample is the number of classes whose cumulative probability a uniform draw reaches."""
    require(logits.rank == 2, "the input must be a matrix")
    batch, classes = logits.shape
    limits = b.add(ops.Scan("add", 1), b.softmax(b.cast(logits, DType.FLOAT32)))
    limits = b.unsqueeze(b.slice(limits, 1, 0, classes - 1), [1])
    passed = b.cast(b.call("less_equal", limits, uniform(b, shape=(batch, sample_size, 1), seed=seed)), dtype_of(dtype))
    return b.squeeze(b.reduce("add", passed, [2]), [2])


@operator("Dropout")
def dropout(
    b: Lowering, x: Node, ratio: Float | None = None, training_mode: Node | None = None, *, seed: int = 0
) -> list[Node]:
    if training_mode is None or not b.array(training_mode).any() or (ratio is not None and not b.array(ratio).any()):
        return [x, b.full(x.shape, 1, DType.BOOL if b.opset >= 10 else x.dtype)]
    if not b.learns:
        raise ModelError("training mode is only for training", hint="call eval() on the model before exporting it")

    dropped = 0.5 if ratio is None else float(b.array(ratio).item())
    require(0 < dropped < 1, "the ratio must be at least 0, and below 1")
    kept = _draw(b, x.shape, lambda draw: draw >= dropped, 1, DType.BOOL, None)
    return [b.map(lambda value, is_kept: sc.where(is_kept, value * (1 / (1 - dropped)), 0), x, kept), kept]
