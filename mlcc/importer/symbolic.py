"""Turns a scalar formula of sizes into an index, where it is exactly one.

Exporters compute shapes in floats too (`floor(height / 2.0)`), so values on the way are fractions. Booleans are 0 or 1.
Floats round and fractions do not, so a fraction is kept only if it gives the file's own result at every size.
"""

from __future__ import annotations

import fractions
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from mlcc.importer.exhaustive import SizeGrid
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index

_FINEST_FRACTION = 256  # A float with more binary places is a rounded one, whose products would be rounded again.
_FINEST_GUESS = 4096
_LONGEST_REDUCTION = 64

NameSize: TypeAlias = Callable[[sc.Scalar], Index]  # Gives a whole number that is computed in floats a size of its own.


class NotSymbolic(Exception):
    """The value is not a polynomial of sizes, or not provably one."""


class Fraction(NamedTuple):
    top: Index
    bottom: Index = 1  # Always positive.


def indicator(index: Index) -> Index:
    """1 where the index is at least 0, and 0 elsewhere."""
    return ix.maximum(0, ix.minimum(1, index + 1))


def choice(position: Index, options: Sequence[sc.Scalar], dtype: DType) -> sc.Scalar:
    """`options[position]`, for a position that is in range wherever the result is used."""
    if isinstance(position, int) and 0 <= position < len(options):
        return options[position]
    result = options[0] if options else sc.literal(0, dtype)
    for place, option in enumerate(options[1:], 1):
        result = sc.where(sc.holds([position - place]), option, result)
    return result


def as_index(value: sc.Scalar, name_size: NameSize) -> Index:
    """The value as a whole number, or `NotSymbolic`."""
    top, bottom = _Fractions(name_size).of(value)
    if not ix.divides(bottom, top):
        raise NotSymbolic
    return top // bottom


class _Fractions:
    def __init__(self, name_size: NameSize, *, guesses: bool = False) -> None:
        """With `guesses`, a rounded literal such as 0.1 stands for the simple fraction beside it."""
        self._name_size, self._guesses = name_size, guesses
        self._known: dict[sc.Scalar, Fraction] = {}

    def of(self, value: sc.Scalar) -> Fraction:
        if value not in self._known:
            leaves_floats = isinstance(value, sc.Call) and not value.dtype.is_float and value.operands[0].dtype.is_float
            result = self._from_floats(value) if leaves_floats else self._derive(value)
            if value.dtype.is_integer:
                (low, high), limits = ix.bounds(result.top), np.iinfo(value.dtype.numpy)
                if low < limits.min or high > limits.max:  # It might wrap around.
                    raise NotSymbolic
            self._known[value] = result
        return self._known[value]

    def _from_floats(self, value: sc.Scalar) -> Fraction:
        with suppress(NotSymbolic):
            guess = _Fractions(self._name_size, guesses=True)._derive(value)
            if _agrees(value, guess.top):
                return guess
        return Fraction(self._name_size(value))

    def _derive(self, value: sc.Scalar) -> Fraction:
        match value:
            case sc.Literal(value=number) if math.isfinite(number) and (self._guesses or _is_exact(number)):
                return Fraction(*fractions.Fraction(number).limit_denominator(_FINEST_GUESS).as_integer_ratio())
            case sc.IndexValue() if ix.is_dim(value.index):
                return Fraction(value.index)
            case sc.Holds() if all(map(ix.is_dim, value.conditions)):
                return Fraction(ix.product(map(indicator, value.conditions)))
            case sc.Reduction():
                return self.of(_unrolled(value))
            case sc.Call(name="where", arguments=(test, *options)) if isinstance(taken := self.of(test).top, int):
                return self.of(options[1 - taken])
            case sc.Call():
                return _apply(value, [self.of(argument) for argument in value.arguments])
        raise NotSymbolic


def _is_exact(number: sc.Number) -> bool:
    return math.isfinite(number) and number.as_integer_ratio()[1] <= _FINEST_FRACTION


@lru_cache(maxsize=1024)
def _agrees(value: sc.Scalar, index: Index) -> bool:
    """A sample of the sizes can confirm exact arithmetic, but not a guess."""
    parts = list(sc.walk(value))
    if any(isinstance(part, sc.Load) for part in parts):  # It lies on a side that is never chosen.
        return False

    grid = SizeGrid(value, index)
    is_exact = all(_is_exact(part.value) for part in parts if isinstance(part, sc.Literal))
    return (grid.complete or is_exact) and bool(np.all(grid.scalar(value) == grid.dim(index)))


def _unrolled(value: sc.Reduction) -> sc.Scalar:
    count = ix.product(value.extents)
    if not isinstance(count, int) or count > _LONGEST_REDUCTION:
        raise NotSymbolic
    places = itertools.product(*(range(ix.upper(extent)) for extent in value.extents))
    terms = (sc.substitute(value.body, ix.bind(value.variables, place)) for place in places)
    return reduce(lambda left, right: sc.call(value.combine, left, right), terms)


def _apply(call: sc.Call, arguments: list[Fraction]) -> Fraction:
    if len(arguments) == 1:
        return _apply_unary(call, *arguments[0])
    first, second = arguments[-2:]
    bottom = first.bottom if first.bottom == second.bottom else first.bottom * second.bottom
    left, right = first.top * (bottom // first.bottom), second.top * (bottom // second.bottom)
    match call.name:
        case "add":
            return Fraction(left + right, bottom)
        case "subtract":
            return Fraction(left - right, bottom)
        case "multiply":
            return Fraction(first.top * second.top, first.bottom * second.bottom)
        case "divide" if ix.never_negative(right - 1) and call.dtype.is_float:
            return Fraction(left, right)
        case "divide" if call.dtype.is_integer:
            return Fraction(_truncated(left, right))
        case "remainder":
            return Fraction(left - _truncated(left, right) * right, bottom)
        case "power" if bottom == 1 and isinstance(right, int) and 0 <= right <= 8:
            return Fraction(ix.product([left] * right))
        case "maximum":
            return Fraction(ix.maximum(left, right), bottom)
        case "minimum":
            return Fraction(ix.minimum(left, right), bottom)
        case "less":
            return Fraction(indicator(right - left - 1))
        case "less_equal":
            return Fraction(indicator(right - left))
        case "equal":
            return Fraction(indicator(right - left) * indicator(left - right))
        case "where":
            return Fraction(right + arguments[0].top * (left - right), bottom)
        case "bit_and" if call.dtype is DType.BOOL:
            return Fraction(left * right)
        case "bit_or" if call.dtype is DType.BOOL:
            return Fraction(ix.maximum(left, right))
        case "bit_xor" if call.dtype is DType.BOOL:
            return Fraction(left + right - 2 * left * right)
    raise NotSymbolic


def _apply_unary(call: sc.Call, top: Index, bottom: Index) -> Fraction:
    match call.name:
        case "negate":
            return Fraction(-top, bottom)
        case "abs":
            return Fraction(ix.maximum(top, -top), bottom)
        case "floor":
            return Fraction(top // bottom)
        case "ceil":
            return Fraction(ix.ceil_divide(top, bottom))
        case "bit_not" if call.dtype is DType.BOOL:
            return Fraction(1 - top)
        case "cast" if call.dtype is DType.BOOL:
            return Fraction(1 - indicator(top) * indicator(-top))
        case "cast":
            return Fraction(top, bottom) if call.dtype.is_float else Fraction(_truncated(top, bottom))
    raise NotSymbolic


def _truncated(top: Index, bottom: Index) -> Index:
    """Division that rounds towards zero."""
    if ix.upper(bottom) < 0:
        return _truncated(-top, -bottom)
    if not ix.never_negative(bottom):
        raise NotSymbolic
    if ix.divides(bottom, top):
        return top // bottom
    return ix.maximum(top, 0) // bottom - ix.maximum(-top, 0) // bottom
