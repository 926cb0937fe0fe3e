"""Activation functions, as formulas of one scalar. Recurrent layers use them too."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from mlcc.importer.lowering import Lowering, one_of
from mlcc.importer.registry import Function, operator
from mlcc.ir import Node
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar


def activation(op_type: str) -> Callable[[Function], Function]:
    """Registers a formula whose parameters after the first are the operator's attributes."""

    def register(formula: Function) -> Function:
        def lower(b: Lowering, x: Node, **attributes: Any) -> Node:
            return b.map(partial(formula, **attributes), x)

        operator(op_type, like=formula)(lower)
        return formula

    return register


def clamp(x: Scalar, low: sc.Operand, high: sc.Operand) -> Scalar:
    return sc.call("minimum", sc.call("maximum", x, low), high)


@activation("Relu")
def relu(x: Scalar) -> Scalar:
    return sc.call("maximum", x, 0)


@activation("LeakyRelu")
def leaky_relu(x: Scalar, alpha: sc.Operand = 0.01) -> Scalar:
    return sc.where(x < 0, x * alpha, x)


@activation("ThresholdedRelu")
def thresholded_relu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return sc.where(x > alpha, x, 0)


@activation("Elu")
def elu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return sc.where(x < 0, sc.call("expm1", x) * alpha, x)


@activation("Selu")
def selu(x: Scalar, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Scalar:
    return elu(x, alpha) * gamma


@activation("Celu")
def celu(x: Scalar, alpha: float = 1.0) -> Scalar:
    return sc.where(x < 0, sc.call("expm1", x / alpha) * alpha, x)


@activation("HardSigmoid")
def hard_sigmoid(x: Scalar, alpha: float = 0.2, beta: float = 0.5) -> Scalar:
    return clamp(x * alpha + beta, 0, 1)


@activation("HardSwish")
def hard_swish(x: Scalar) -> Scalar:
    return x * hard_sigmoid(x, 1 / 6, 0.5)


@activation("Softplus")
def softplus(x: Scalar) -> Scalar:
    """Arranged so that the exponential cannot overflow."""
    return relu(x) + sc.call("log1p", sc.call("exp", -sc.call("abs", x)))


@activation("Softsign")
def softsign(x: Scalar) -> Scalar:
    return x / (sc.call("abs", x) + 1)


@activation("Mish")
def mish(x: Scalar) -> Scalar:
    return x * sc.call("tanh", softplus(x))


@activation("Swish")
def swish(x: Scalar, alpha: float = 1.0) -> Scalar:
    return x * sc.call("sigmoid", x if alpha == 1 else x * alpha)


@activation("Gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    one_of(approximate, "approximate", "none", "tanh")
    if approximate == "none":
        return x * 0.5 * (sc.call("erf", x * math.sqrt(0.5)) + 1)
    root = math.sqrt(2 / math.pi)
    return x * 0.5 * (sc.call("tanh", x * (x * x * (0.044715 * root) + root)) + 1)


@operator("PRelu")
def parametric_relu(b: Lowering, x: Node, slope: Node) -> Node:
    return b.map(leaky_relu, x, slope)
