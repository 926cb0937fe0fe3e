"""Normalisations. Statistics are kept in float32 or wider, whatever `stash_type` says."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.reductions import sum_of_squares
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis


def _inverse_rms(b: Lowering, x: Node, axes: Sequence[int], epsilon: float) -> Node:
    mean_square = b.mean(b.wide(lambda value: value * value, x), axes)
    return b.map(lambda value: sc.call("rsqrt", value + epsilon), mean_square)


def _standardise(b: Lowering, x: Node, axes: Sequence[int], epsilon: float) -> tuple[Node, Node, Node]:
    """`(x - mean) / deviation`, the mean, and the inverse of the deviation."""
    mean = b.mean(x, axes)
    centred = b.wide(lambda value, centre: value - centre, x, mean)
    inverse = _inverse_rms(b, centred, axes, epsilon)
    return b.call("multiply", centred, inverse), mean, inverse


def _affine(b: Lowering, x: Node, scale: Node, shift: Node | None, dtype: DType) -> Node:
    def formula(value: sc.Scalar, factor: sc.Scalar, offset: sc.Scalar | None = None) -> sc.Scalar:
        value = value * sc.cast(factor, value.dtype)
        return sc.cast(value if offset is None else value + sc.cast(offset, value.dtype), dtype)

    result = b.map(formula, x, scale, *([shift] if shift else []), dtype=dtype)
    require(result.shape == x.shape, "the shape of the scale or bias does not broadcast to that of the input")
    return result


@operator("LayerNormalization")
def layer_norm(
    b: Lowering,
    x: Node,
    scale: Node,
    shift: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    standard, *statistics = _standardise(b, x, range(normalise_axis(axis, x.rank), x.rank), epsilon)
    result = _affine(b, standard, scale, shift, x.dtype)
    return [result, *(b.cast(statistic, dtype_of(stash_type)) for statistic in statistics)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")  # The second is onnxruntime's, in the standard domain.
def rms_norm(
    b: Lowering, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    inverse = _inverse_rms(b, x, range(normalise_axis(axis, x.rank), x.rank), epsilon)
    return [_affine(b, b.wide(lambda value, factor: value * factor, x, inverse), scale, None, scale.dtype), inverse]


@operator("InstanceNormalization")
def instance_norm(b: Lowering, x: Node, scale: Node, shift: Node, *, epsilon: float = 1e-5) -> Node:
    require(x.rank >= 3, "the input needs a batch, channels and at least one more axis")
    standard = _standardise(b, x, range(2, x.rank), epsilon)[0]
    return _affine(b, standard, b.along(scale, 1, x.rank), b.along(shift, 1, x.rank), x.dtype)


@operator("GroupNormalization")
def group_norm(
    b: Lowering, x: Node, scale: Node, shift: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    """The scale and shift are per channel, or in opset 18 per group."""
    require(x.rank >= 2 and num_groups > 0 and ix.divides(num_groups, x.shape[1]), "the groups do not fit the channels")
    last = b.move_axis(x, 1, -1)
    grouped = b.reshape(last, (x.shape[0], ix.product(x.shape[2:]), num_groups, x.shape[1] // num_groups))
    scale, shift = (b.reshape(vector, (num_groups, vector.type.elements // num_groups)) for vector in (scale, shift))
    result = _affine(b, _standardise(b, grouped, (1, 3), epsilon)[0], scale, shift, x.dtype)
    return b.move_axis(b.reshape(result, last.shape), -1, 1)


@operator("BatchNormalization")
def batch_norm(
    b: Lowering,
    x: Node,
    scale: Node,
    shift: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node | list[Node]:
    if training_mode and b.learns:
        return _by_the_batch(b, x, scale, shift, (mean, variance), epsilon, momentum)
    if training_mode or any(b.wanted[1:]):
        raise ModelError("training mode is only for training", hint="call eval() on the model before exporting it")
    statistics = [scale, shift, mean, variance]
    if x.rank < 2 or not spatial:  # One channel, or statistics for each element of an image.
        rows = b.reshape(x, (x.shape[0], ix.product(x.shape[1:])))
        vectors = (b.reshape(statistic, [statistic.type.elements]) for statistic in statistics)
        return b.reshape(b.add(ops.BatchNorm(epsilon), rows, *vectors), x.shape)
    return b.move_axis(b.add(ops.BatchNorm(epsilon), b.move_axis(x, 1, -1), *statistics), -1, 1)


def _by_the_batch(
    b: Lowering, x: Node, scale: Node, shift: Node, running: tuple[Node, Node], epsilon: float, momentum: float
) -> list[Node]:
    """It is channels-last, as the convolution before it is."""
    x = b.move_axis(x, 1, -1)
    mean = b.mean(x, range(x.rank - 1))
    centred = b.wide(lambda value, middle: value - middle, x, mean)
    variance = b.mean(b.call("multiply", centred, centred), range(x.rank - 1))
    gain = b.map(lambda gain, spread: gain * sc.call("rsqrt", spread + epsilon), b.cast(scale, mean.dtype), variance)
    y = b.map(lambda value, gain, shift: value * gain + shift, centred, gain, b.cast(shift, mean.dtype), dtype=x.dtype)

    for old, new in zip(running, (mean, variance), strict=True):
        blended = b.map(lambda old, new: old * momentum + new * (1 - momentum), b.cast(old, new.dtype), new)
        b.updates[old] = b.cast(b.reshape(blended, old.shape), old.dtype)
    return [b.move_axis(y, -1, 1), *(b.updates[old] for old in running)]


@operator("LpNormalization")
def lp_norm(b: Lowering, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    one_of(p, "p", 1, 2)
    norm = b.reduce("add", b.call("abs", x), [axis]) if p == 1 else b.call("sqrt", sum_of_squares(b, x, [axis]))
    return b.map(lambda value, size: sc.where(sc.call("equal", size, 0), 0, value / size), x, norm, dtype=x.dtype)


@operator("LRN")
def local_response_norm(
    b: Lowering, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    last = b.move_axis(x, 1, -1)
    squares = b.reshape(b.wide(lambda value: value * value, last), (ix.product(last.shape[:-1]), x.shape[1], 1))
    before, after = (min(reach, ix.upper(x.shape[1])) for reach in ((size - 1) // 2, size // 2))
    sums = b.add(ops.Pool("add", (ops.Window(before + after + 1, before=before, after=after),)), squares)

    def formula(value: sc.Scalar, total: sc.Scalar) -> sc.Scalar:
        return value * sc.call("power", total * (alpha / size) + bias, -beta)

    return b.move_axis(b.map(formula, last, b.reshape(sums, last.shape), dtype=x.dtype), -1, 1)
