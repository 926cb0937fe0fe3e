"""Symbolic integers. One algebra serves tensor dimensions and the indices that address them.

An `Index` is a plain `int`, or an `Expression`: a polynomial over atoms, kept in a normal form so that equal
expressions usually compare equal. Every atom has bounds, and division uses them. That is how a reshape
followed by its inverse simplifies to nothing, and how a kernel learns that eight loads are adjacent.

A size that has been through many layers may use its predecessor several times, so as a tree it grows exponentially.
Whatever looks inside atoms must therefore visit each just once, as `operations` does.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, TypeAlias

from mlcc.ir.polynomials import Monomial, Terms, accumulate, divide, in_reading_order, infix, multiply, subtract

Index: TypeAlias = "int | Expression"
Dim: TypeAlias = Index  # An index whose only leaves are `Size`s.
Shape: TypeAlias = tuple[Dim, ...]
Bindings: TypeAlias = Mapping["Expression", Index]

_LONGEST_KEY = 4096  # Characters, past which a digest stands in. Keys are part of tuning records, so this is fixed.
_LONGEST_UNNAMED = 100  # Characters of an operation's text.
_MOST_CASE_SPLITS = 6  # Nested, in one proof. Each may double its time.


class Atom(ABC):
    """A factor that the polynomial does not look inside. `key` identifies and orders atoms."""

    @property
    @abstractmethod
    def key(self) -> str: ...

    @abstractmethod
    def span(self) -> tuple[Dim, Dim]:
        """The least and greatest value, in terms of sizes."""

    def limits(self) -> tuple[int, int]:
        """The least and greatest value at any size."""
        low, high = self.span()
        return bounds(low)[0], bounds(high)[1]

    def leaves(self) -> tuple[Atom, ...]:
        """The sizes and variables that the value depends on."""
        return (self,)

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        """This atom with `change` applied to each index inside it."""
        return self.expression

    @cached_property
    def expression(self) -> Expression:
        return Expression((((self,), 1),))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key


@dataclass(frozen=True, eq=False)
class Size(Atom):
    """A dimension chosen at run time, between `low` and `high` inclusive."""

    name: str
    low: int
    usual: int
    high: int

    @cached_property
    def key(self) -> str:
        return f"${self.name!r}:{self.low}:{self.usual}:{self.high}"

    def span(self) -> tuple[Dim, Dim]:
        return self.expression, self.expression

    def limits(self) -> tuple[int, int]:
        return self.low, self.high

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Variable(Atom):
    """A loop index in `range(extent)`."""

    name: str
    extent: Dim

    @cached_property
    def key(self) -> str:
        return f"{self.name}<{key_of(self.extent)}>"

    def span(self) -> tuple[Dim, Dim]:
        return 0, (max(self.extent - 1, 0) if isinstance(self.extent, int) else self.extent - 1)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    """An operation on two indices that did not simplify away."""

    tag: ClassVar[str]  # Tuning records are keyed by it, so it outlasts any renaming.
    left: Index
    right: Index

    @cached_property
    def key(self) -> str:
        operands = f"{key_of(self.left)},{key_of(self.right)}"
        # Only sizes are abridged. Passes limit the growth of other indices, which they measure by their keys.
        if len(operands) > _LONGEST_KEY and is_dim(self.left) and is_dim(self.right):
            operands = hashlib.blake2b(operands.encode(), digest_size=16).hexdigest()
        return f"~{self.tag}({operands})"

    def leaves(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys((*leaves(self.left), *leaves(self.right))))

    def span(self) -> tuple[Dim, Dim]:
        return (self.expression, self.expression) if is_dim(self.expression) else self.varying_span()

    def varying_span(self) -> tuple[Dim, Dim]:
        return self.limits()

    @abstractmethod
    def format(self, left: str, right: str) -> str:
        """The operation as text, given that of its operands."""

    def _infix(self, left: str, operator: str, right: str) -> str:
        operands = ((self.left, left), (self.right, right))
        left, right = (text if isinstance(index, int) or as_atom(index) else f"({text})" for index, text in operands)
        return f"({left} {operator} {right})"

    def __repr__(self) -> str:
        return repr(self.expression)


class Quotient(Binary):
    """`left // right`, rounded down, for a positive divisor."""

    tag = "Quotient"

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return floor_divide(change(self.left), change(self.right))

    def varying_span(self) -> tuple[Dim, Dim]:
        low, high = span(self.left)
        return floor_divide(low, self.right), floor_divide(high, self.right)

    def limits(self) -> tuple[int, int]:
        corners = [top // max(bottom, 1) for top in bounds(self.left) for bottom in bounds(self.right)]
        return min(corners), max(corners)

    def format(self, left: str, right: str) -> str:
        return self._infix(left, "//", right)


class Remainder(Binary):
    """`left % right`, never negative, for a positive divisor."""

    tag = "Remainder"

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return modulo(change(self.left), change(self.right))

    def varying_span(self) -> tuple[Dim, Dim]:
        return 0, self.right - 1

    def limits(self) -> tuple[int, int]:
        return 0, max(bounds(self.right)[1] - 1, 0)

    def format(self, left: str, right: str) -> str:
        return self._infix(left, "%", right)


class Minimum(Binary):
    tag = "Minimum"

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return minimum(change(self.left), change(self.right))

    def limits(self) -> tuple[int, int]:
        (left_low, left_high), (right_low, right_high) = bounds(self.left), bounds(self.right)
        return min(left_low, right_low), min(left_high, right_high)

    def format(self, left: str, right: str) -> str:
        return f"min({left}, {right})"


@dataclass(frozen=True, eq=False)
class Expression:
    """A sum of products of atoms that is not a constant. Build one with the operators, not directly."""

    terms: tuple[tuple[Monomial, int], ...]

    @cached_property
    def key(self) -> str:
        return "+".join("*".join([str(factor), *(atom.key for atom in atoms)]) for atoms, factor in self.terms)

    @cached_property
    def leaves(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(leaf for atoms, _ in self.terms for atom in atoms for leaf in atom.leaves()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Index) -> Index:
        return _sum(self, other)

    def __mul__(self, other: Index) -> Index:
        return _times(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return floor_divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return modulo(self, other)

    def __rmod__(self, other: Index) -> Index:
        return modulo(other, self)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        speller = Speller(str, lambda operation, left, right: operation.format(left, right), "s{}")
        text = speller.spell(self)
        if not speller.definitions:
            return text
        return f"({text} where {', '.join(f's{number} = {value}' for number, value in enumerate(speller.definitions))})"


# ---- Text ----------------------------------------------------------------------------------------------------


def spell(index: Index, spell_atom: Callable[[Atom], str]) -> str:
    """The polynomial as infix text, which both the IR printer and C understand."""
    return infix(terms_of(index), spell_atom)


class Speller:
    """Spells indices in text that grows only as their distinct operations do, by numbering the long ones.

    `reference` is the format of such a number, and `definitions` has what each stands for, operands first.
    """

    def __init__(
        self, spell_leaf: Callable[[Atom], str], spell_operation: Callable[[Binary, str, str], str], reference: str
    ) -> None:
        self.definitions: list[str] = []
        self._spell_leaf, self._spell_operation, self._reference = spell_leaf, spell_operation, reference
        self._texts: dict[Atom, str] = {}

    def spell(self, index: Index) -> str:
        for operation in operations(index, self._texts):
            left, right = spell(operation.left, self._atom), spell(operation.right, self._atom)
            text = self._spell_operation(operation, left, right)
            if len(text) > _LONGEST_UNNAMED:
                self.definitions.append(text)
                text = self._reference.format(len(self.definitions) - 1)
            self._texts[operation] = text
        return spell(index, self._atom)

    def _atom(self, atom: Atom) -> str:
        return self._texts[atom] if isinstance(atom, Binary) else self._spell_leaf(atom)


# ---- Making and inspecting indices ---------------------------------------------------------------------------


def size(name: str, low: int, usual: int, high: int) -> Dim:
    """A run-time dimension, or a plain integer if it has only one value."""
    return low if low == high else Size(name, low, usual, high).expression


def variable(name: str, extent: Dim) -> Index:
    """A loop index, or 0 if that is its only value."""
    return 0 if extent == 1 else Variable(name, extent).expression


def axes_of(shape: Sequence[Dim], prefix: str = "i") -> tuple[Index, ...]:
    """The variables `i0, i1, ...` that range over a shape."""
    return tuple(variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def bind(variables: Sequence[Index], values: Sequence[Index]) -> dict[Expression, Index]:
    """Bindings for `substitute`, passing over variables that collapsed to 0."""
    return {old: new for old, new in zip(variables, values, strict=True) if isinstance(old, Expression)}


def terms_of(index: Index) -> Terms:
    """The coefficient of each product of atoms; the constant is that of the empty product."""
    return dict(index.terms) if isinstance(index, Expression) else {(): int(index)} if index else {}


def key_of(index: Index) -> str:
    return index.key if isinstance(index, Expression) else str(index)


def as_atom(index: Index) -> Atom | None:
    """The atom, if the index is exactly one."""
    match index:
        case Expression(terms=(((atom,), 1),)):
            return atom
    return None


def leaves(index: Index) -> tuple[Atom, ...]:
    return index.leaves if isinstance(index, Expression) else ()


def atoms_of(index: Index) -> list[Atom]:
    """The factors of every term, with repeats, as they are spelled."""
    return [atom for atoms, _ in in_reading_order(terms_of(index)) for atom in atoms]


def operations(index: Index, known: Container[object] = ()) -> Iterator[Binary]:
    """Each distinct operation once, after those in its operands. It does not enter one that is `known`."""
    seen: set[Atom] = set()
    stack = [(atom, False) for atom in reversed(atoms_of(index))]
    while stack:
        atom, expanded = stack.pop()
        if not isinstance(atom, Binary):
            continue
        if expanded:
            yield atom
        elif atom not in seen and atom not in known:
            seen.add(atom)
            stack.append((atom, True))
            stack.extend((inner, False) for inner in reversed(atoms_of(atom.left) + atoms_of(atom.right)))


def is_dim(index: Index) -> bool:
    """Whether the index is the same for every element: it depends on sizes alone."""
    return all(isinstance(leaf, Size) for leaf in leaves(index))


def depends_on(index: Index, *variables: Index) -> bool:
    return any(as_atom(loop) in leaves(index) for loop in variables)


def substitute(index: Index, bindings: Bindings) -> Index:
    """The index with sizes or variables replaced, all at once, and simplified again."""
    replaced: dict[Atom, Index] = {}

    def replace(atom: Atom) -> Index:
        if atom not in replaced:
            replaced[atom] = bindings[atom.expression] if atom.expression in bindings else atom.rebuild(change)
        return replaced[atom]

    def change(inner: Index) -> Index:
        return map_atoms(inner, replace) if any(leaf.expression in bindings for leaf in leaves(inner)) else inner

    return change(index)


def map_atoms(index: Index, replace: Callable[[Atom], Index]) -> Index:
    return total(product([factor, *map(replace, atoms)]) for atoms, factor in terms_of(index).items())


def concrete(dim: Dim, sizes: Mapping[str, int] | None = None) -> int:
    """The value of a dimension at the given sizes. A size that is not given takes its usual value."""
    if not isinstance(dim, Expression):
        return dim
    given = sizes or {}
    named = tuple((leaf, given.get(leaf.name, leaf.usual)) for leaf in leaves(dim) if isinstance(leaf, Size))
    return _evaluate(dim, named)


@lru_cache(maxsize=1 << 16)
def _evaluate(dim: Expression, sizes: tuple[tuple[Size, int], ...]) -> int:
    values: dict[Atom, Index] = dict(sizes)

    def value_of(index: Index) -> Index:
        return map_atoms(index, lambda atom: values.get(atom, atom.expression))

    for operation in operations(dim):
        values[operation] = operation.rebuild(value_of)

    value = value_of(dim)
    if not isinstance(value, int):
        raise TypeError(f"{dim} depends on a loop variable")
    return value


def upper(index: Index) -> int:
    """A bound that the index never exceeds."""
    return bounds(index)[1]


@lru_cache(maxsize=1 << 16)
def bounds(index: Index) -> tuple[int, int]:
    """Inclusive bounds, by interval arithmetic. They may be loose."""
    low = high = 0
    for atoms, factor in terms_of(index).items():
        corners = [factor]
        for atom in atoms:
            corners = [corner * limit for corner in (min(corners), max(corners)) for limit in atom.limits()]
        low, high = low + min(corners), high + max(corners)
    return low, high


@lru_cache(maxsize=1 << 16)
def span(index: Index) -> tuple[Dim, Dim]:
    """Inclusive bounds in terms of sizes, which can show that `j < seq` where numbers cannot."""
    low: Dim = 0
    high: Dim = 0
    for atoms, factor in terms_of(index).items():
        if len(atoms) > 1 and any(atom.limits()[0] < 0 for atom in atoms):
            return bounds(index)
        least, most = (product([factor, *(atom.span()[end] for atom in atoms)]) for end in (0, 1))
        low, high = (low + least, high + most) if factor > 0 else (low + most, high + least)
    return low, high


@lru_cache(maxsize=1 << 16)
def never_negative(index: Index, splits: int = _MOST_CASE_SPLITS) -> bool:
    """True only if that is proved."""
    if bounds(index)[0] >= 0 or bounds(span(index)[0])[0] >= 0:
        return True

    # -min(a, b) is at least -a and at least -b.
    subtracted = [
        (atoms[0], factor)
        for atoms, factor in terms_of(index).items()
        if factor < 0 and len(atoms) == 1 and isinstance(atoms[0], Minimum)
    ]
    if not 0 < len(subtracted) <= splits:
        return False
    least, factor = subtracted[0]
    rest = index - factor * least.expression
    return any(never_negative(rest + factor * option, splits - 1) for option in (least.left, least.right))


def common_factor(index: Index) -> int:
    """The largest integer known to divide the index; 0 for 0."""
    return math.gcd(*terms_of(index).values())


def divides(divisor: Dim, index: Index) -> bool:
    """True only if that is proved."""
    return divisor != 0 and modulo(index, divisor) == 0


# ---- Arithmetic ----------------------------------------------------------------------------------------------


def total(indices: Iterable[Index]) -> Index:
    terms: Terms = {}
    for index in indices:
        accumulate(terms, terms_of(index))
    return _normalise(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def ceil_divide(top: Index, bottom: Dim) -> Index:
    return floor_divide(top + bottom - 1, bottom)


def round_up(index: Index, multiple: int) -> Index:
    return ceil_divide(index, multiple) * multiple


def minimum(left: Index, right: Index) -> Index:
    if never_negative(right - left):
        return left
    if never_negative(left - right):
        return right
    if is_dim(left) and is_dim(right):
        low, high = bounds(_with_remainders(right - left))
        if low >= 0 or high <= 0:
            return left if low >= 0 else right
        for nested, other in ((left, right), (right, left)):
            if (reduced := _without_larger_option(nested, other)) is not None:
                return minimum(reduced, other)
    return Minimum(*sorted((left, right), key=key_of)).expression


def _with_remainders(dim: Dim) -> Dim:
    """Writes `x // b * b` as `x - x % b`. Where `x` then cancels, as in padding to a multiple, the bounds are tight."""
    terms = terms_of(dim)
    for atoms, factor in terms_of(dim).items():
        match atoms:
            case (Quotient(left=inner, right=int(stride)),) if (bottom := math.gcd(factor, stride)) > 1:
                top = inner // (stride // bottom)  # Several strides may have become one quotient.
                accumulate(terms, {atoms: factor}, -1)
                accumulate(terms, subtract(terms_of(top), terms_of(top % bottom)), factor // bottom)
    return _from_terms(terms)


def _without_larger_option(nested: Dim, other: Dim) -> Dim | None:
    """`min(min(a, b) + c, other)` needs only `a + c` if `b + c` is never below `other`. So clamps do not pile up."""
    for atoms, factor in terms_of(nested).items():
        if factor > 0 and len(atoms) == 1 and isinstance(least := atoms[0], Minimum):
            rest = nested - factor * least.expression
            for kept, dropped in ((least.left, least.right), (least.right, least.left)):
                if never_negative(rest + factor * dropped - other):
                    return rest + factor * kept
    return None


def maximum(left: Index, right: Index) -> Index:
    return -minimum(-left, -right)


def floor_divide(top: Index, bottom: Dim) -> Index:
    return _divide(top, bottom)[0]


def modulo(top: Index, bottom: Dim) -> Index:
    return _divide(top, bottom)[1]


def strides_of(shape: Sequence[Dim]) -> Shape:
    """Row-major strides, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Index], shape: Sequence[Dim]) -> Index:
    """The row-major position of an element."""
    return total(digit * stride for digit, stride in zip(index, strides_of(shape), strict=True))


def unflatten(position: Index, shape: Sequence[Dim]) -> tuple[Index, ...]:
    """The index of the element at a row-major position, which must lie within the shape."""
    index: list[Index] = []
    for axis, extent in reversed(list(enumerate(shape))):
        if all(outer == 1 for outer in shape[:axis]):
            return (*[0] * axis, position if extent != 1 else 0, *index)
        position, digit = _divide(position, extent)
        index.insert(0, digit)
    return ()


# ---- The normal form -----------------------------------------------------------------------------------------


@lru_cache(maxsize=1 << 16)
def _sum(left: Index, right: Index) -> Index:
    return total((left, right))


@lru_cache(maxsize=1 << 16)
def _times(left: Index, right: Index) -> Index:
    return _normalise(multiply(terms_of(left), terms_of(right)))


def _from_terms(terms: Terms) -> Index:
    return Expression(tuple(sorted(terms.items()))) if any(terms) else terms.get((), 0)


def _normalise(terms: Terms) -> Index:
    while any(_join_digit(terms, atoms, atom) for atoms in list(terms) for atom in atoms):
        pass
    while _cancel_minima(terms):
        pass
    return _from_terms(terms)


def _cancel_minima(terms: Terms) -> bool:
    """Rewrites `min(a + c, b + c) - min(a, b)` as `c`, in place. So the slices of an axis add up to it again."""
    minima = [atoms[0] for atoms in terms if len(atoms) == 1 and isinstance(atoms[0], Minimum)]
    for first, second in itertools.combinations(minima, 2):
        factor = terms[first,]
        if factor != -terms[second,] or not is_dim(first.expression):
            continue
        for left, right in ((second.left, second.right), (second.right, second.left)):
            shift = subtract(terms_of(first.left), terms_of(left))
            if shift == subtract(terms_of(first.right), terms_of(right)):
                del terms[first,], terms[second,]
                accumulate(terms, shift, factor)
                return True
    return False


def _join_digit(terms: Terms, atoms: Monomial, low: Atom) -> bool:
    """Rewrites `x % b + x // b * b` as `x`, and `x % b + x // b % c * b` as `x % (b * c)`, in place."""
    if not isinstance(low, Remainder) or len(terms) < 2:
        return False
    position = atoms.index(low)
    scale = {atoms[:position] + atoms[position + 1 :]: terms[atoms]}
    carried = floor_divide(low.left, low.right)
    options = [(carried, low.left)]
    for high in (atom for others in terms for atom in others):
        if isinstance(high, Remainder) and high is not low and modulo(carried, high.right) == high.expression:
            joined = modulo(low.left, low.right * high.right)
            if as_atom(joined):
                options.append((high.expression, joined))
    for upper_digits, whole in options:
        wanted = multiply(scale, multiply(terms_of(upper_digits), terms_of(low.right)))
        if wanted and atoms not in wanted and all(terms.get(key) == factor for key, factor in wanted.items()):
            accumulate(terms, {atoms: terms[atoms], **wanted}, -1)
            accumulate(terms, multiply(scale, terms_of(whole)))
            return True
    return False


def _split_multiples(top: Index, bottom: Dim) -> tuple[Index, Index]:
    """`(q, r)` with `top == q * bottom + r`, where `q` takes the terms that `bottom` divides exactly."""
    quotient, rest = divide(terms_of(top), terms_of(bottom))
    if len(rest) > len(terms_of(top)):
        return 0, top
    return _from_terms(quotient), _from_terms(rest)


def _shared_factors(top: Index, bottom: Dim) -> Iterator[Dim]:
    """Proper factors of `bottom` that some term of `top` also has, largest first."""
    if len(terms_of(bottom)) != 1:
        return
    ((sizes, number),) = terms_of(bottom).items()
    found = {
        _from_terms({tuple(sorted((Counter(atoms) & Counter(sizes)).elements())): math.gcd(factor, number)}): None
        for atoms, factor in terms_of(top).items()
        if atoms
    }
    yield from sorted((factor for factor in found if factor not in (1, bottom)), key=upper, reverse=True)


def _within(index: Index, extent: Dim) -> bool:
    return never_negative(index) and never_negative(extent - 1 - index)


@lru_cache(maxsize=1 << 16)
def _divide(top: Index, bottom: Dim) -> tuple[Index, Index]:
    """Floor division and remainder. Dividing by 0 gives 0: it happens only in tensors with no elements."""
    if bottom == 0:
        return 0, 0
    if isinstance(top, int) and isinstance(bottom, int):
        return divmod(top, bottom)
    if upper(bottom) < 0:
        quotient, remainder = _divide(-top, -bottom)
        return quotient, -remainder
    whole, rest = _split_multiples(top, bottom)
    if rest == 0:
        return whole, 0
    # Shift the rest by a whole number of divisors, to where it may fit below one.
    if isinstance(bottom, int):
        low, high = bounds(rest)
        carry = (low if low // bottom == high // bottom else terms_of(rest).get((), 0)) // bottom
    else:
        carry = -1 if _within(rest + bottom, bottom) else 0
    whole, rest = whole + carry, rest - carry * bottom
    if _within(rest, bottom):
        return whole, rest
    quotient, remainder = _divide_irreducible(rest, bottom)
    return whole + quotient, remainder


def _divide_irreducible(top: Index, bottom: Dim) -> tuple[Index, Index]:
    for factor in _shared_factors(top, bottom):  # (f x + y) // (f b) is x // b when 0 <= y < f.
        scaled, small = _split_multiples(top, factor)
        if isinstance(factor, int):
            carry = bounds(small)[0] // factor
            scaled, small = scaled + carry, small - carry * factor
        if _within(small, factor):
            quotient, remainder = _divide(scaled, _split_multiples(bottom, factor)[0])
            return quotient, remainder * factor + small
    for atoms, factor in terms_of(top).items() if is_dim(top) else ():  # (x - x % b) // b is x // b.
        if len(atoms) == 1 and isinstance(low := atoms[0], Remainder) and low.right == bottom:
            unreduced = top + factor * (low.left - low.expression)
            if isinstance(_split_multiples(unreduced, bottom)[1], int):
                quotient, remainder = _divide(unreduced, bottom)
                return quotient - factor * floor_divide(low.left, bottom), remainder
    # (x // a + c) // b is (x + a c) // (a b), so a size has one form after any number of strides.
    shift = terms_of(top).get((), 0) if is_dim(top) else 0
    match as_atom(top - shift):
        case Quotient(left=inner, right=first):
            return floor_divide(inner + first * shift, first * bottom), Remainder(top, bottom).expression
        case Remainder(left=inner, right=first) if not shift and divides(bottom, first):
            quotient, remainder = _divide(inner, bottom)
            return modulo(quotient, floor_divide(first, bottom)), remainder
    return Quotient(top, bottom).expression, Remainder(top, bottom).expression
