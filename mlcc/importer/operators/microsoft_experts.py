"""onnxruntime's mixtures of experts, as products by gathered weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.activations import gelu, swish
from mlcc.importer.operators.microsoft_fused import microsoft, plus
from mlcc.importer.operators.microsoft_quantised import unpacked
from mlcc.importer.operators.quantisation import rescaled, spread
from mlcc.importer.operators.reductions import top_k
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc

_ACTIVATIONS: dict[str, Callable[[sc.Scalar], sc.Scalar]] = {
    "relu": lambda x: sc.call("maximum", x, 0),
    "relu2": lambda x: sc.call("maximum", x, 0) * sc.call("maximum", x, 0),
    "gelu": partial(gelu, approximate="tanh"),
    "geglu": partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}


class _Layer(NamedTuple):
    weights: Node  # [experts, outputs, inputs]
    bias: Node | None


def _mix(
    b: Lowering,
    x: Node,
    logits: Node,
    layers: Sequence[_Layer],
    shares: Node | None = None,
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Node:
    """The layers are the first, the last, and perhaps one whose results the first's gate."""
    one_of(activation_type, "activation_type", *_ACTIVATIONS, "swiglu")
    one_of(swiglu_fusion, "swiglu_fusion", 0, 1, 2)
    one_of(swiglu_limit_after_activation, "swiglu_limit_after_activation", 0)
    one_of(use_sparse_mixer, "use_sparse_mixer", 0)
    require(logits.rank == 2 and all(layer.weights.rank == 3 for layer in layers), "an operand has the wrong rank")
    require(all(x.weights.shape[0] == logits.shape[1] for x in layers), "the weights do not fit the router's experts")

    _, picks = top_k(b, logits, k)
    shares = b.take_along(
        b.cast(shares, DType.FLOAT32) if shares else b.softmax(b.cast(logits, DType.FLOAT32)), picks, 1
    )
    if normalize_routing_weights:
        shares = b.call("divide", shares, b.reduce("add", shares, [1]))

    def apply(layer: _Layer, rows: Node) -> Node:
        product = b.squeeze(b.matmul(b.unsqueeze(rows, [2]), b.swap_last(b.take(layer.weights, picks, 0))), [2])
        return plus(b, product, layer.bias and b.take(layer.bias, picks, 0))

    def swiglu(gate: sc.Scalar, linear: sc.Scalar) -> sc.Scalar:
        clamped = sc.call("maximum", sc.call("minimum", linear, swiglu_limit), -swiglu_limit)
        return swish(sc.call("minimum", gate, swiglu_limit), activation_alpha) * (clamped + activation_beta)

    rows = b.reshape(x, (logits.shape[0], 1, x.shape[-1]))
    parts = [apply(layer, rows) for layer in (layers[0], *layers[2:])]
    is_gated = activation_type in ("swiglu", "geglu")
    if is_gated and len(parts) == 1:
        width, is_interleaved = parts[0].shape[-1] // 2, swiglu_fusion != 2
        parts = [
            b.slice(parts[0], -1, start, width, 1 + is_interleaved) for start in (0, 1 if is_interleaved else width)
        ]

    activation = _ACTIVATIONS.get(activation_type)
    if activation is None:
        hidden = b.map(swiglu, *parts)
    else:
        hidden = b.map(lambda gate, linear=None: activation(gate) * linear if linear else activation(gate), *parts)
    weighted = b.wide(lambda result, share: result * share, apply(layers[1], hidden), b.unsqueeze(shares, [2]))
    return b.reshape(b.cast(b.reduce("add", weighted, [1]), x.dtype), x.shape)


@microsoft("MoE", like=_mix)
def experts(
    b: Lowering,
    x: Node,
    logits: Node,
    first: Node,
    first_bias: Node | None,
    last: Node,
    last_bias: Node | None = None,
    gated: Node | None = None,
    gated_bias: Node | None = None,
    **attributes: Any,
) -> Node:
    layers = [_Layer(first, first_bias), _Layer(last, last_bias), *([_Layer(gated, gated_bias)] if gated else [])]
    return _mix(b, x, logits, layers, **attributes)


@microsoft("QMoE", like=_mix)
def quantised_experts(
    b: Lowering,
    x: Node,
    logits: Node,
    first: Node,
    first_scales: Node,
    first_bias: Node | None,
    last: Node,
    last_scales: Node,
    last_bias: Node | None = None,
    gated: Node | None = None,
    gated_scales: Node | None = None,
    gated_bias: Node | None = None,
    first_zeros: Node | None = None,
    last_zeros: Node | None = None,
    gated_zeros: Node | None = None,
    shares: Node | None = None,
    *float_scales: Node | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Node:
    """The weights are taken as onnxruntime's CPU provider takes them: in rows, and not interleaved for a GPU."""
    one_of(quant_type, "quant_type", "int")
    one_of(weights_prepacked, "weights_prepacked", -1, 0)
    require(not any(float_scales), "global and activation scales are for float formats, which are not supported")

    def layer(packed: Node, scales: Node, zeros: Node | None, bias: Node | None, own_bits: int) -> _Layer:
        bits = own_bits or expert_weight_bits
        codes = unpacked(b, packed, bits, packed.shape[-1] * 8 // bits)
        require(codes.rank == 3 and scales.shape[:2] == codes.shape[:2], "the scales do not fit the weights")

        def per_weight(parameter: Node) -> Node:
            if parameter.rank == 2:
                return b.unsqueeze(parameter, [2])
            return spread(b, parameter, codes, 2, ix.upper(codes.shape[2] // scales.shape[2]))

        middle = (
            per_weight(unpacked(b, zeros, bits, scales.shape[-1])) if zeros else b.constant(1 << bits - 1, DType.UINT8)
        )
        return _Layer(rescaled(b, codes, per_weight(scales), middle, x.dtype), bias)

    layers = [
        layer(first, first_scales, first_zeros, first_bias, fc1_expert_weight_bits),
        layer(last, last_scales, last_zeros, last_bias, fc2_expert_weight_bits),
    ]
    layers += (
        [layer(gated, gated_scales, gated_zeros, gated_bias, fc3_expert_weight_bits)] if gated and gated_scales else []
    )
    return _mix(b, x, logits, layers, shares, **attributes)
