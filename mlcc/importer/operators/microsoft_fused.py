"""The fused operators that onnxruntime's optimisers write, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from inspect import signature
from typing import Any

from mlcc.importer.lowering import Lowering, require
from mlcc.importer.operators.activations import clamp, gelu, swish
from mlcc.importer.operators.convolution import conv
from mlcc.importer.operators.matrices import gemm
from mlcc.importer.operators.movement import cut
from mlcc.importer.operators.normalisation import group_norm, layer_norm, rms_norm
from mlcc.importer.operators.recurrent import activation_formula, named_activation
from mlcc.importer.registry import MICROSOFT, operator
from mlcc.ir import DType, Node

microsoft = partial(operator, domain=MICROSOFT)


def plus(b: Lowering, x: Node, *terms: Node | None) -> Node:
    """`x` and those of the terms that are given, added in order."""
    for term in filter(None, terms):
        x = b.call("add", x, term)
    return x


@microsoft("Gelu", "BiasGelu")
def biased_gelu(b: Lowering, x: Node, bias: Node | None = None) -> Node:
    return b.map(gelu, plus(b, x, bias))


@microsoft("FastGelu")
def fast_gelu(b: Lowering, x: Node, bias: Node | None = None) -> Node:
    return b.map(partial(gelu, approximate="tanh"), plus(b, x, bias))


@microsoft("QuickGelu")
def quick_gelu(b: Lowering, x: Node, *, alpha: float = 1.702) -> Node:
    return b.map(partial(swish, alpha=alpha), x)


@microsoft("BiasSplitGelu")
def gated_gelu(b: Lowering, x: Node, bias: Node) -> Node:
    return b.map(lambda value, gate: value * gelu(gate), *cut(b, plus(b, x, bias), -1, [x.shape[-1] // 2] * 2))


@microsoft("BiasAdd")
def biased_sum(b: Lowering, x: Node, bias: Node, skip: Node) -> Node:
    return plus(b, x, bias, skip)


@microsoft("SkipLayerNormalization")
def skip_layer_norm(
    b: Lowering,
    x: Node,
    skip: Node,
    scale: Node,
    shift: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    total = plus(b, x, bias, skip)
    return [*layer_norm(b, total, scale, shift, epsilon=epsilon), total]


@microsoft("SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    b: Lowering, x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total = plus(b, x, bias, skip)
    result, inverse = rms_norm(b, total, scale, epsilon=epsilon)
    return [result, b.full(inverse.shape, 0, DType.FLOAT32), inverse, total]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(
    b: Lowering,
    tokens: Node,
    segments: Node | None,
    token_table: Node,
    position_table: Node,
    segment_table: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    batch, length = tokens.shape
    placed = b.take(position_table, positions or b.arange(length), 0)
    total = plus(
        b, b.take(token_table, tokens, 0), placed, segments and segment_table and b.take(segment_table, segments, 0)
    )
    lengths = b.reshape(b.reduce("add", mask, [1]), [batch]) if mask else b.full([batch], 0, DType.INT32)
    return [layer_norm(b, total, scale, shift, epsilon=epsilon)[0], lengths, total]


@microsoft("GroupNorm")
def activated_group_norm(
    b: Lowering,
    x: Node,
    scale: Node,
    shift: Node,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Node:
    result = group_norm(
        b, b.move_axis(x, -1, 1) if channels_last else x, scale, shift, num_groups=groups, epsilon=epsilon
    )
    result = b.move_axis(result, 1, -1) if channels_last else result
    return b.map(swish, result) if activation else result


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    b: Lowering,
    left: Node,
    right: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    def arranged(x: Node, batch_second: int, transposed: int) -> Node:
        x = b.move_axis(x, 0, -2) if batch_second else x
        return b.swap_last(x) if transposed and x.rank > 1 else x

    product = b.matmul(arranged(left, transBatchA, transA), arranged(right, transBatchB, transB))
    return product if alpha == 1 else b.map(lambda value: value * alpha, product)


def _activated(b: Lowering, x: Node, name: str, parameters: Sequence[float]) -> Node:
    if name == "Clip":
        require(len(parameters) == 2, "Clip needs two parameters")
        return b.map(lambda value: clamp(value, parameters[0], parameters[1]), x)
    return b.map(named_activation(name, iter(parameters[:1]), iter(parameters[1:])), x) if name else x


@microsoft("FusedGemm", like=gemm)
def fused_gemm(
    b: Lowering,
    *operands: Node,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Node:
    """Each parameter is the activation's attribute of that name. One that it does not have is ignored."""
    product = gemm(b, *operands, **attributes)
    if not activation:
        return product

    formula = activation_formula(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: given[name] for name in signature(formula).parameters if given.get(name) is not None}
    return b.map(partial(formula, **parameters), product)


@microsoft("FusedConv", like=conv)
def fused_conv(
    b: Lowering,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    skip: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Node:
    return _activated(b, plus(b, conv(b, x, weights, bias, **window), skip), activation, activation_params)


@microsoft("NhwcConv", like=conv)
def channels_last_conv(b: Lowering, x: Node, weights: Node, bias: Node | None = None, **window: Any) -> Node:
    return b.move_axis(conv(b, b.move_axis(x, -1, 1), b.move_axis(weights, -1, 1), bias, **window), 1, -1)
