"""Scalar expressions: one output element in terms of input elements.

Fusing two operators is substituting one such expression into another. Expressions are interned, so equal ones are
the same object and common subexpressions are shared by construction.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from mlcc.errors import ShapeError
from mlcc.ir import index as ix
from mlcc.ir.index import Atom, Bindings, Dim, Index
from mlcc.ir.primitives import FIXED_RESULTS, PREDICATES, REFERENCES, REINTERPRETED, identity_of
from mlcc.ir.types import DType

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Scalar | Number"
Conditions: TypeAlias = tuple[Index, ...]  # They hold where every index is at least 0.


class _Interned(type):
    _instances: ClassVar[WeakValueDictionary[Any, Any]] = WeakValueDictionary()

    def __call__(cls, *values: Any) -> Any:
        # By their text, NaN equals itself and 0.0 differs from -0.0.
        key = (cls, *(repr(value) if isinstance(value, float) else value for value in values))
        if (instance := cls._instances.get(key)) is None:
            instance = cls._instances[key] = super().__call__(*values)
        return instance


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=_Interned):
    """A value of an arithmetic type (never a half type). Fields are passed by position."""

    tag: ClassVar[str]  # Tuning records are keyed by it and by the values of the fields, in order.
    dtype: DType

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def indices(self) -> tuple[Index, ...]:
        """The indices that this node itself holds."""
        return ()

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        """This node on other operands, with `change` applied to its indices."""
        return self

    @cached_property
    def leaves(self) -> tuple[Atom, ...]:
        """The sizes and free variables that the value depends on."""
        _compute_below(self, "leaves")
        found = [*(ix.leaves(index) for index in self.indices), *(operand.leaves for operand in self.operands)]
        # What is looked up with a reduction's own variables has no value outside its loop either.
        bound = self.variables if isinstance(self, Reduction) else ()
        distinct = dict.fromkeys(itertools.chain(*found))
        return tuple(leaf for leaf in distinct if not bound or not ix.depends_on(leaf.expression, *bound))

    @cached_property
    def digest(self) -> str:
        """A name for the structure that is the same in every process."""
        _compute_below(self, "digest")

        def text(value: object) -> str:
            if isinstance(value, tuple):
                return f"({','.join(map(text, value))})"
            if isinstance(value, Scalar):
                return value.digest
            return value.key if isinstance(value, ix.Expression) else repr(value)

        parts = self.tag + text(tuple(getattr(self, field.name) for field in fields(self)))
        return hashlib.blake2b(parts.encode(), digest_size=12).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling interns too."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def depends_on(self, *variables: Index) -> bool:
        return any(ix.as_atom(variable) in self.leaves for variable in variables)

    def __add__(self, other: Operand) -> Scalar:
        return call("add", self, other)

    def __sub__(self, other: Operand) -> Scalar:
        return call("subtract", self, other)

    def __mul__(self, other: Operand) -> Scalar:
        return call("multiply", self, other)

    def __truediv__(self, other: Operand) -> Scalar:
        return call("divide", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return call("subtract", other, self)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return call("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Scalar:
        return call("negate", self)

    def __lt__(self, other: Operand) -> Scalar:
        return call("less", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return call("less_equal", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return call("less", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return call("less_equal", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return call("bit_and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return call("bit_or", self, other)

    def __invert__(self) -> Scalar:
        return call("bit_not", self)


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    tag = "Literal"
    value: Number


@dataclass(frozen=True, eq=False)
class Argument(Scalar):
    """A value supplied from outside: an elementwise operator's input, or a matrix kernel's accumulator."""

    tag = "Argument"
    position: int


@dataclass(frozen=True, eq=False)
class IndexValue(Scalar):
    """An index as a number."""

    tag = "IndexValue"
    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        return index_value(change(self.index), self.dtype)


@dataclass(frozen=True, eq=False)
class Holds(Scalar):
    """Whether the conditions hold."""

    tag = "Holds"
    conditions: Conditions

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.conditions

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        return holds(map(change, self.conditions))


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """Element `offset` of buffer number `buffer`. Where `mask` fails, memory is not touched and the value is 0."""

    tag = "Load"
    buffer: int
    offset: Index
    mask: Conditions

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        return load(self.dtype, self.buffer, change(self.offset), map(change, self.mask))


@dataclass(frozen=True, eq=False)
class Call(Scalar):
    """A primitive applied to arguments."""

    tag = "Call"
    name: str
    arguments: tuple[Scalar, ...]

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        return cast(operands[0], self.dtype) if self.name == "cast" else call(self.name, *operands)


@dataclass(frozen=True, eq=False)
class Reduction(Scalar):
    """`body` combined over all values of `variables`, in any order."""

    tag = "Reduction"
    combine: str
    variables: tuple[Index, ...]
    body: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def extents(self) -> ix.Shape:
        return tuple(ix.span(variable)[1] + 1 for variable in self.variables)

    def rebuild(self, operands: Sequence[Scalar], change: Callable[[Index], Index]) -> Scalar:
        return Reduction(self.dtype, self.combine, self.variables, operands[0])


@dataclass(frozen=True, eq=False)
class Lookup(Atom):
    """An index read from data. Negative values count from the end, and the rest are clamped into `range(extent)`."""

    value: Scalar
    extent: Dim

    @cached_property
    def key(self) -> str:
        return f"~Lookup({self.value.digest},{ix.key_of(self.extent)})"

    def span(self) -> tuple[Dim, Dim]:
        return 0, self.extent - 1

    def leaves(self) -> tuple[Atom, ...]:
        return (self, *self.value.leaves, *ix.leaves(self.extent))

    def rebuild(self, change: Callable[[Index], Index]) -> Index:
        return lookup(transform(self.value, change=change), change(self.extent))

    def __str__(self) -> str:
        return f"lookup({self.value.digest[:6]})"


# ---- Constructors. They check types and fold what is already known. -----------------------------------------------


def literal(value: Number, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        return Literal(dtype.arithmetic, np.asarray(value).astype(dtype.arithmetic.numpy).item())


def argument(position: int, dtype: DType) -> Scalar:
    return Argument(dtype.arithmetic, position)


def index_value(index: Index, dtype: DType = DType.INT64) -> Scalar:
    return literal(index, dtype) if isinstance(index, int) else IndexValue(dtype.arithmetic, index)


def lookup(value: Scalar, extent: Dim) -> Index:
    if extent in (0, 1):
        return 0
    if isinstance(value, Literal):
        position = int(value.value)
        return ix.maximum(0, ix.minimum(position + extent if position < 0 else position, extent - 1))
    if isinstance(value, IndexValue) and ix.never_negative(value.index):
        return ix.minimum(value.index, extent - 1)
    return Lookup(value, extent).expression


def open_conditions(conditions: Iterable[Index]) -> Conditions | None:
    """Those that are not known to hold, in a normal form; None if one is known to fail."""
    remaining = set()
    for condition in conditions:
        if ix.never_negative(-1 - condition):
            return None
        if not ix.never_negative(condition):
            remaining.add(_without_low_digits(condition))
    return tuple(sorted(remaining, key=ix.key_of))


def _without_low_digits(condition: Index) -> Index:
    """`8 * chunk + lane - 64 >= 0` is `chunk - 8 >= 0`, which is the same for a whole vector."""
    for factor in sorted({abs(factor) for atoms, factor in ix.terms_of(condition).items() if atoms}, reverse=True):
        if factor > 1 and len(ix.leaves(coarse := condition // factor)) < len(ix.leaves(condition)):
            return _without_low_digits(coarse)
    return condition


def in_range(index: Index, extent: Dim) -> Conditions:
    return index, extent - 1 - index


def holds(conditions: Iterable[Index]) -> Scalar:
    remaining = open_conditions(conditions)
    return Holds(DType.BOOL, remaining) if remaining else literal(remaining is not None, DType.BOOL)


def load(dtype: DType, buffer: int, offset: Index, mask: Iterable[Index] = ()) -> Scalar:
    remaining = open_conditions(mask)
    return literal(0, dtype) if remaining is None else Load(dtype.arithmetic, buffer, offset, remaining)


def call(name: str, *operands: Operand) -> Scalar:
    """Applies a primitive. Python numbers take the type of the other operands, which must agree."""
    typed = operands[1:] if name == "where" else operands
    dtypes = list(dict.fromkeys(operand.dtype for operand in typed if isinstance(operand, Scalar)))
    if len(dtypes) != 1:
        raise ShapeError(f"{name} needs operands of one type", found=" and ".join(map(str, dtypes)))
    arguments = tuple(operand if isinstance(operand, Scalar) else literal(operand, dtypes[0]) for operand in operands)
    dtype = DType.BOOL if name in PREDICATES else FIXED_RESULTS.get(name, dtypes[0])
    if name in ("to_bits", "from_bits"):
        dtype = REINTERPRETED[dtype]
    if name == "where" and isinstance(arguments[0], Literal):
        return arguments[1] if arguments[0].value else arguments[2]
    if all(isinstance(operand, Literal) for operand in arguments):
        values = [
            np.asarray(operand.value, operand.dtype.numpy) for operand in arguments if isinstance(operand, Literal)
        ]
        with np.errstate(all="ignore"):
            return literal(REFERENCES[name](*values), dtype)
    return Call(dtype, name, arguments)


def where(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    return call("where", condition, if_true, if_false)


def cast(value: Scalar, dtype: DType) -> Scalar:
    """Converts to the arithmetic type of `dtype`. Only `round_to_float16` and its siblings round to a narrow type."""
    dtype = dtype.arithmetic
    if value.dtype is dtype:
        return value
    return literal(value.value, dtype) if isinstance(value, Literal) else Call(dtype, "cast", (value,))


def guard(conditions: Iterable[Index], inside: Callable[[], Scalar], outside: Scalar) -> Scalar:
    """`inside()` where the conditions hold and `outside` elsewhere. Elsewhere, `inside` touches no memory."""
    remaining = open_conditions(conditions)
    if remaining is None:
        return outside
    if not remaining:
        return inside()
    value = masked(inside(), remaining)
    if isinstance(value, Load) and outside is literal(0, value.dtype):
        return value
    return where(holds(remaining), value, outside)


def masked(root: Scalar, conditions: Conditions) -> Scalar:
    """The expression with every load made only where the conditions hold."""

    def restrict(node: Scalar) -> Scalar:
        return load(node.dtype, node.buffer, node.offset, node.mask + conditions) if isinstance(node, Load) else node

    return transform(root, restrict)


_unique_numbers = itertools.count()


def reduction(combine: str, extents: Sequence[Dim], body: Callable[[tuple[Index, ...]], Scalar]) -> Scalar:
    """Combines `body(index)` over every index within `extents`.

    The variables end up named by how many reductions are nested inside. So an inner one never captures an outer
    one, and equal reductions are the same object.
    """
    temporaries = ix.axes_of(extents, f"unnamed{next(_unique_numbers)}_")
    value = body(temporaries)
    if 0 in extents:
        return literal(identity_of(combine, value.dtype), value.dtype)
    variables = ix.axes_of(extents, f"r{_nesting(value)}_")
    value = substitute(value, ix.bind(temporaries, variables))
    looped = tuple(variable for variable in variables if variable != 0)
    return Reduction(value.dtype, combine, looped, value) if looped else value


def _nesting(root: Scalar) -> int:
    names = [str(node.variables[0]) for node in walk(root) if isinstance(node, Reduction)]
    return max((int(name[1:].split("_")[0]) + 1 for name in names), default=0)


# ---- Traversal ------------------------------------------------------------------------------------------------


def lookups_in(node: Scalar) -> list[Lookup]:
    return [leaf for index in node.indices for leaf in ix.leaves(index) if isinstance(leaf, Lookup)]


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each distinct subexpression once, after its operands and after the values that its indices look up."""
    seen: set[Scalar] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            needed = [*node.operands, *(atom.value for atom in lookups_in(node))]
            stack.extend((operand, False) for operand in reversed(needed))


def _compute_below(root: Scalar, cached: str) -> None:
    """Fills in a cached property from the leaves up, so that no depth of expression makes it recurse."""
    stack = list(root.operands)
    while stack:
        if cached in vars(stack[-1]):
            stack.pop()
        elif missing := [operand for operand in stack[-1].operands if cached not in vars(operand)]:
            stack += missing
        else:
            getattr(stack.pop(), cached)


def transform(
    root: Scalar,
    rule: Callable[[Scalar], Scalar] = lambda node: node,
    change: Callable[[Index], Index] = lambda index: index,
) -> Scalar:
    """Rebuilds from the leaves up, applying `change` to every index and then `rule` to every node."""
    rebuilt: dict[Scalar, Scalar] = {}

    def rebuild_atom(atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return lookup(rebuilt[atom.value], change(atom.extent))
        return change(atom.expression) if atom.leaves() == (atom,) else atom.rebuild(rebuild_index)

    def rebuild_index(index: Index) -> Index:
        has_lookup = any(isinstance(leaf, Lookup) for leaf in ix.leaves(index))
        return ix.map_atoms(index, rebuild_atom) if has_lookup else change(index)

    for node in walk(root):
        operands = tuple(rebuilt[operand] for operand in node.operands)
        unchanged = operands == node.operands and not node.indices
        result = node if unchanged else node.rebuild(operands, rebuild_index)
        rebuilt[node] = result if result in operands else rule(result)  # An operand has had the rule already.
    return rebuilt[root]


def substitute(root: Scalar, bindings: Bindings) -> Scalar:
    """The expression with sizes or free variables replaced."""
    if not any(leaf.expression in bindings for leaf in root.leaves):
        return root
    return transform(root, change=lambda index: ix.substitute(index, bindings))


def apply(root: Scalar, arguments: Sequence[Scalar]) -> Scalar:
    """The expression with `arguments[i]` in place of each `Argument(i)`."""
    return transform(root, lambda node: arguments[node.position] if isinstance(node, Argument) else node)
