"""Bounds a tensor's values by interval arithmetic, to find the cap that a size from data has of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc

_DEEPEST = 16  # Nodes that are looked back through. A cap lies close to the size that it limits.
_RESULTS = {"sigmoid": (0, 1), "tanh": (-1, 1), "sin": (-1, 1), "cos": (-1, 1), "random": (0, 1), "exp": (0, math.inf)}


class Interval(NamedTuple):
    low: float
    high: float


def interval_of(root: Node) -> Interval:
    @cache
    def of(node: Node, depth: int) -> Interval:
        inputs = [of(operand, depth - 1) for operand in node.inputs] if depth else None
        return _fitted(None if inputs is None else _of_operator(node, inputs), node.dtype)

    return of(root, _DEEPEST)


def interval_of_formula(formula: sc.Scalar, arguments: Sequence[Interval] = ()) -> Interval:
    found: dict[sc.Scalar, Interval] = {}
    for value in sc.walk(formula):
        match value:
            case sc.Literal(value=number):
                result: Interval | None = Interval(number, number)
            case sc.Argument(position=position):
                result = arguments[position]
            case sc.IndexValue(index=index):
                result = Interval(*ix.bounds(index))
            case sc.Call():
                result = _of_call(value, [found[operand] for operand in value.arguments])
            case _:
                result = None
        found[value] = _fitted(result, value.dtype)
    return found[formula]


def _of_operator(node: Node, inputs: Sequence[Interval]) -> Interval | None:
    match node.op:
        case ops.Constant(array=array) if array.size and not node.dtype.is_half:
            return Interval(array.min().item(), array.max().item())
        case ops.Elementwise(expression=formula) | ops.Generate(expression=formula):
            return interval_of_formula(formula, inputs)
        case ops.View(fill=fill):
            return _hull([*inputs[0], *(interval_of_formula(fill) if fill else ())])
        case ops.Concat():
            return _hull(end for interval in inputs for end in interval)
        case ops.Gather() | ops.Reduce(combine="maximum" | "minimum"):
            return inputs[0]
        case ops.Reduce(combine="add", axes=axes):
            return _times(inputs[0], Interval(*ix.bounds(ix.product(node.inputs[0].shape[axis] for axis in axes))))
        case ops.Scan(combine="add", axis=axis):
            return _times(inputs[0], Interval(1, ix.upper(node.shape[axis])))
        case ops.Sort(axis=axis):
            return Interval(0, ix.upper(node.inputs[0].shape[axis]) - 1)
    return None


def _of_call(call: sc.Call, operands: Sequence[Interval]) -> Interval | None:
    first, last = operands[0], operands[-1]
    match call.name:
        case "add":
            return Interval(first.low + last.low, first.high + last.high)
        case "subtract":
            return Interval(first.low - last.high, first.high - last.low)
        case "multiply":
            return _times(first, last)
        case "divide" if last.low > 0:
            return _times(first, Interval(1 / last.high, 1 / last.low))
        case "remainder" if last.low > 0:
            return Interval(0 if first.low >= 0 else -last.high, last.high)
        case "negate":
            return Interval(-first.high, -first.low)
        case "abs":
            return Interval(max(first.low, -first.high, 0), max(-first.low, first.high))
        case "minimum":
            return Interval(*map(min, first, last))
        case "maximum":
            return Interval(*map(max, first, last))
        case "sqrt":
            return Interval(math.sqrt(max(first.low, 0)), math.sqrt(max(first.high, 0)))
        case "floor" | "ceil" | "round":
            return Interval(float(np.floor(first.low)), float(np.ceil(first.high)))
        case "where":
            return _hull([*operands[1], *last])
        case "cast" if call.dtype is not DType.BOOL:
            return first
    return Interval(*_RESULTS[call.name]) if call.name in _RESULTS else None


def _times(left: Interval, right: Interval) -> Interval:
    return _hull(a * b if a and b else 0 for a in left for b in right)


def _hull(ends: Iterable[float]) -> Interval:
    listed = list(ends)
    return Interval(min(listed), max(listed))


def _fitted(interval: Interval | None, dtype: DType) -> Interval:
    """Within the type, and whole if that is an integer. Overflow is ignored: a size is checked when it is read."""
    if interval is None or not interval.low <= interval.high:
        interval = Interval(-math.inf, math.inf)
    if dtype.is_float:
        return interval

    least, most = (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)
    return Interval(*(int(min(max(end, least), most)) for end in interval))
