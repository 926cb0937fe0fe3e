"""Recognises addresses that are strided once each axis is split into digits."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.ir.index import Atom, Dim, Index, Shape


@dataclass(frozen=True)
class Digit:
    """`index[axis] // weight % extent`, which moves the address by `stride`."""

    axis: int
    weight: Dim
    extent: Dim
    stride: Dim


@dataclass(frozen=True)
class Digits:
    """An address as `offset` plus a stride for each digit. Digits go axis by axis, the most significant first."""

    offset: Index
    digits: tuple[Digit, ...]


def split_into_digits(address: Index, shape: Shape) -> Digits | None:
    """Splits an address in terms of `axes_of(shape)`. Reshapes, transposes, slices and broadcasts mostly allow it."""
    digits: list[Digit] = []
    parts: list[Index] = []
    index: list[Index] = []
    for axis, (variable, extent) in enumerate(zip(ix.axes_of(shape), shape, strict=True)):
        cuts = {1: None, **dict.fromkeys(_cuts(address, variable)), extent: None}
        weights = sorted(cuts, key=lambda cut: sum(other != cut and ix.divides(other, cut) for other in cuts))
        position: Index = 0
        for weight, limit in reversed(list(itertools.pairwise(weights))):
            if not ix.divides(weight, limit) or weights[-1] != extent:
                return None
            parts.append(ix.variable(f"digit{len(parts)}", limit // weight))
            digits.append(Digit(axis, weight, limit // weight, 0))
            position += parts[-1] * weight
        index.append(position)
    rest = ix.substitute(address, ix.bind(ix.axes_of(shape), index))
    for number, (digit, part) in enumerate(zip(digits, parts, strict=True)):
        if (linear := stride_along(rest, part)) is None:
            return None
        rest, stride = linear
        digits[number] = Digit(digit.axis, digit.weight, digit.extent, stride)
    return Digits(rest, tuple(digits))


def stride_along(address: Index, variable: Index) -> tuple[Index, Dim] | None:
    """`(start, stride)` such that `address == start + variable * stride`, if the address is that simple."""
    atom = ix.as_atom(variable)
    stride: Index = 0
    for atoms, factor in ix.terms_of(address).items():
        if atom in atoms:
            stride += ix.product([factor, *(other.expression for other in atoms if other != atom)])
    start = address - stride * variable
    return (start, stride) if ix.is_dim(stride) and not ix.depends_on(start, variable) else None


def _cuts(address: Index, variable: Index) -> list[Dim]:
    """The places at which the address divides the variable."""
    atoms: list[Atom] = [atom for factors in ix.terms_of(address) for atom in factors]
    cuts: list[Dim] = []
    for atom in atoms:
        if isinstance(atom, ix.Quotient | ix.Remainder):
            inner = ix.as_atom(atom.left)
            if atom.left == variable:
                cuts.append(atom.right)
            elif isinstance(inner, ix.Quotient) and inner.left == variable:
                cuts += [inner.right, inner.right * atom.right]
    return cuts
