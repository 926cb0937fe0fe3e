"""Spells out scalar expressions as C++ statements, a vector of lanes at a time.

A template vectorises by substituting `chunk * width + lane` for a loop variable. Index simplification then shows
which values are the same in all lanes, and which loads and stores are adjacent and aligned.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import split_fallback
from mlcc.ir.index import Atom, Index
from mlcc.ir.primitives import identity_of
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import Problem, Store, extent_of
from mlcc.targets.common.source import C_TYPES
from mlcc.targets.common.widths import index_type, is_wide, summands

_INFIX = {"add": "+", "subtract": "-", "multiply": "*"}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}
_MOST_UNROLLED = 400  # Operations in the unrolled body of a reduction's loop.
_LONGEST_INLINE = 70  # Characters of an expression, past which it gets a name.


def spell_literal(value: sc.Number, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return str(bool(value)).lower()
    if dtype.is_integer:  # The least int64 has no literal of its own.
        return f"{C_TYPES[dtype]}({value})" if abs(value) < 2**31 else f"{C_TYPES[dtype]}({int(value) % 2**64}ull)"
    if not math.isfinite(value):
        name = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
        return f"{C_TYPES[dtype]}({name})"
    text = str(dtype.numpy.type(value)) + ("f" if dtype is DType.FLOAT32 else "")
    return f"({text})" if text.startswith("-") else text


def split_into_lanes(variable: Index, width: int, name: str = "chunk") -> tuple[Index, Index, sc.Conditions]:
    """`(chunk, lane, in_bounds)`, such that `chunk * width + lane` covers the variable."""
    extent = extent_of(variable)
    chunk, lane = ix.variable(name, ix.ceil_divide(extent, width)), ix.variable("lane", width)
    return chunk, lane, () if ix.divides(width, extent) else (extent - 1 - (chunk * width + lane),)


@dataclass(frozen=True)
class VectorAccess:
    """Adjacent elements from `start`, a multiple of `aligned`: the first `min(counts)`, if `conditions` hold."""

    start: Index
    width: int
    aligned: int
    conditions: sc.Conditions
    counts: tuple[Index, ...]


def vector_along(variable: Index, offset: Index, mask: sc.Conditions, dtype: DType) -> VectorAccess | None:
    """The accesses for all values of the variable as one, if they are adjacent and the mask keeps a prefix of them."""
    along = stride_along(offset, variable) if variable != 0 else None
    if along is None or along[1] != 1:
        return None

    uniform = tuple(condition for condition in mask if not ix.depends_on(condition, variable))
    counts = tuple(condition + variable + 1 for condition in mask if ix.depends_on(condition, variable))
    if any(ix.depends_on(count, variable) for count in counts):
        return None

    start, width = along[0], ix.concrete(extent_of(variable))
    aligned = math.gcd(ix.common_factor(start), width, 16 // dtype.bytes)
    return VectorAccess(start, width, aligned, uniform, counts)


def _needs(node: sc.Scalar) -> list[sc.Scalar]:
    return [*node.operands, *(atom.value for atom in sc.lookups_in(node))]


class BaseEmitter(ABC):
    """Accumulates the `lines` of one function.

    Free variables are spelled by their names, so the function must declare them. The text for a value that depends
    on `lane` is valid inside `EACH_LANE`. Parameters are `p`.
    """

    def __init__(self, problem: Problem, lane: Index = 0) -> None:
        self.problem, self.lane = problem, lane
        self.width = ix.concrete(extent_of(lane))
        self.lines: list[str] = []
        self._sizes = {size: f"p.size{position}" for position, size in enumerate(problem.sizes)}
        self._text: ChainMap[sc.Scalar | Atom, str] = ChainMap()
        self._bound_vectors: set[sc.Scalar] = set()
        self._varies: dict[sc.Scalar, bool] = {}
        self._uses: Counter[sc.Scalar] = Counter()
        self._names = self._depth = 0

    # ---- Statements ----

    def write(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    @contextmanager
    def scope(self, head: str) -> Iterator[None]:
        """A braced block. What is computed inside is forgotten after it."""
        self.write(f"{head} {{")
        self._text = self._text.new_child()
        self._depth += 1
        yield
        self._depth -= 1
        self._text = self._text.parents
        self.write("}")

    def loop(self, variable: Index, unrolling: int) -> AbstractContextManager[None]:
        """A scope that runs once for each value of the variable."""
        extent = extent_of(variable)
        head = f"for ({index_type(extent)} {variable} = 0; {variable} < {self.offset(extent)}; ++{variable})"
        self.write(f"UNROLL({unrolling})")
        return self.scope(head)

    def fresh_name(self, stem: str = "v") -> str:
        self._names += 1
        return f"{stem}{self._names - 1}"

    def each_lane(self, statement: str, varies: bool = True) -> None:
        self.write(f"EACH_LANE({self.width}) {statement}" if varies else statement)

    def bind(self, node: sc.Scalar, name: str, *, vector: bool = False) -> None:
        """Says that a value is already in a variable, which if `vector` is indexed by lane."""
        self._text[node] = f"{name}[lane]" if vector else name
        if vector:
            self._bound_vectors.add(node)
            self._varies.clear()

    def varies(self, node: sc.Scalar) -> bool:
        """Whether the value differs between lanes."""
        if node not in self._varies:
            for inner in sc.walk(node):
                own = inner in self._bound_vectors or inner.depends_on(self.lane)
                self._varies[inner] = own or any(self._varies[needed] for needed in _needs(inner))
        return self._varies[node]

    def stores(self, stores: Sequence[Store]) -> None:
        """All loads come before the first store, since the compiler may not move them past one."""
        values = self.values([store.value for store in stores])
        for store, text in zip(stores, values, strict=True):
            if access := self.vector_of_lanes(store.buffer, store.offset, store.mask):
                self._store_vector(store, access)
                continue

            assignment = f"mlcc::store({self.address(store.buffer, store.offset)}, {text});"
            guarded = f"if ({self.conditions(store.mask)}) {assignment}" if store.mask else assignment
            place_varies = any(map(self._index_varies, (store.offset, *store.mask)))
            self.each_lane(guarded, place_varies or self.varies(store.value))

    @abstractmethod
    def _store_vector(self, store: Store, access: VectorAccess) -> None: ...

    # ---- Indices ----

    def index(self, index: Index) -> str:
        """An `int`, for an index that is known to fit in one although its terms may not: a coordinate or an extent."""
        return f"int({self.offset(index)})" if is_wide(index) else self.offset(index)

    def offset(self, index: Index) -> str:
        """Any index, in the type that its bounds need."""
        return ix.spell(index, (lambda atom: f"int64_t({self._atom(atom)})") if is_wide(index) else self._atom)

    def address(self, buffer: int, offset: Index) -> str:
        """The constant term is added last, so that accesses which differ only in it share a register."""
        text, offset = self._base_address(buffer, offset)
        constant = ix.terms_of(offset).get((), 0)
        moving = offset - constant
        if moving != 0:
            text += f" + {self.offset(moving)}" if ix.as_atom(moving) else f" + ({self.offset(moving)})"
        return f"{text} {'-' if constant < 0 else '+'} {abs(constant)}" if constant else text

    def _base_address(self, buffer: int, offset: Index) -> tuple[str, Index]:
        """A pointer, and the offset from it."""
        return f"p.b{buffer}", offset

    def conditions(self, conditions: Iterable[Index]) -> str:
        return " && ".join(map(self._comparison, conditions)) or "true"

    def _comparison(self, condition: Index) -> str:
        """`condition >= 0`, with its negative terms moved to the right."""
        factors = ix.terms_of(condition).values()
        left = ix.total(term for term, factor in zip(summands(condition), factors, strict=True) if factor > 0)
        return f"{self.offset(left)} >= {self.offset(left - condition)}"

    def _index_varies(self, index: Index) -> bool:
        looked_up = (leaf.value for leaf in ix.leaves(index) if isinstance(leaf, sc.Lookup))
        return ix.depends_on(index, self.lane) or any(map(self.varies, looked_up))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, ix.Size):
            return self._sizes[atom]
        if isinstance(atom, ix.Variable):
            return atom.name
        if atom not in self._text:
            # A size may be nested as deeply as the model has layers, which is too deep to recurse.
            for inner in ix.operations(atom.expression, self._text) if ix.is_dim(atom.expression) else [atom]:
                self._text[inner] = self._named(inner, self._compound(inner))
        return self._text[atom]

    def _named(self, atom: Atom, text: str) -> str:
        if self._index_varies(atom.expression):
            return text
        name = self.fresh_name("j")
        self.write(f"{index_type(atom.expression)} {name} = {text};")
        return name

    def _compound(self, atom: Atom) -> str:
        """Computed as wide as its operands are, and then held in the type that its own bounds need."""
        if isinstance(atom, sc.Lookup):
            space = "wide::" if is_wide(atom.extent) else ""
            text = f"{space}wrap_and_clamp({self.value(atom.value)}, {self.offset(atom.extent)})"
        elif isinstance(atom, ix.Binary):
            space = "wide::" if is_wide(atom.left) or is_wide(atom.right) else ""
            text = self._operation(atom, space)
        else:
            raise TypeError(atom)
        return f"int({text})" if space and not is_wide(atom.expression) else text

    def _operation(self, atom: ix.Binary, space: str) -> str:
        left, right = self.offset(atom.left), self.offset(atom.right)
        if isinstance(atom, ix.Minimum):
            return f"{space}min({left}, {right})"
        if ix.bounds(atom.right)[0] < 1:
            right = f"{space}max({right}, 1)"
        function = "quotient" if isinstance(atom, ix.Quotient) else "remainder_of"
        return f"{space}{function if ix.never_negative(atom.left) else 'signed_' + function}({left}, {right})"

    # ---- Values ----

    def value(self, root: sc.Scalar) -> str:
        return self.values([root])[0]

    def values(self, roots: Sequence[sc.Scalar]) -> list[str]:
        """Writes what the values need, and returns an expression for each."""
        pending = list(self._pending(roots))
        self._uses.update(operand for node in pending for operand in node.operands)
        self._uses.update(roots)

        # Reductions of equal depth cannot need each other. Over the same variables they share a loop, and its loads.
        depths: dict[sc.Scalar, int] = {}
        for node in sc.walk(*pending):
            below = max((depths[needed] for needed in _needs(node)), default=0)
            depths[node] = below + 1 if isinstance(node, sc.Reduction) else below

        reductions = [node for node in pending if isinstance(node, sc.Reduction)]
        for node in sorted(pending, key=lambda node: (depths[node], not isinstance(node, sc.Reduction))):
            if node in self._text:
                continue
            if isinstance(node, sc.Reduction):
                loop = depths[node], node.variables
                self._reduce([sibling for sibling in reductions if (depths[sibling], sibling.variables) == loop])
            else:
                self._text[node] = self._compute(node)
        return [self._text[root] for root in roots]

    def _pending(self, roots: Sequence[sc.Scalar]) -> Iterator[sc.Scalar]:
        """What is not yet computed, operands first. Of a reduction's body, only what stays the same in its loop."""
        seen: set[tuple[sc.Scalar, tuple[Index, ...]]] = set()
        stack: list[tuple[sc.Scalar, tuple[Index, ...], bool]] = [(root, (), False) for root in reversed(roots)]
        while stack:
            node, looping, expanded = stack.pop()
            if expanded:
                yield node
                continue

            in_loop = node.depends_on(*looping)
            looping = looping if in_loop else ()
            if node in self._text or (node, looping) in seen:
                continue
            seen.add((node, looping))

            if not in_loop:
                stack.append((node, (), True))
            inner = looping + node.variables if isinstance(node, sc.Reduction) else looping
            fast_and_slow = split_fallback(node)
            needs = fast_and_slow[:1] if fast_and_slow else _needs(node)
            stack.extend((operand, inner, False) for operand in reversed(needs))

    def _compute(self, node: sc.Scalar) -> str:
        match node:
            case sc.Literal():
                return spell_literal(node.value, node.dtype)
            case sc.IndexValue():
                return f"{C_TYPES[node.dtype]}({self.offset(node.index)})"
            case sc.Holds():
                return f"({self.conditions(node.conditions)})"
            case sc.Load():
                return self._load(node)
            case sc.Call() if choice := split_fallback(node):
                return self._fall_back(node, *choice)
            case sc.Call():
                text = self.spell_call(node.name, node.dtype, [self._text[argument] for argument in node.arguments])
                return text if self._uses[node] <= 1 and len(text) < _LONGEST_INLINE else self._define(node, text)
        raise TypeError(f"{node} was not bound")

    def _fall_back(self, node: sc.Scalar, fast: sc.Scalar, slow: sc.Reduction) -> str:
        """Computes the slow value behind a branch, which is taken only if a lane is NaN."""
        result = self._define(node, self._text[fast])
        has_nan = self.fresh_name()
        self.write(f"bool {has_nan} = false;")
        self.each_lane(f"{has_nan} |= math::is_nan({result});", self.varies(node))
        with self.scope(f"if (__builtin_expect({has_nan}, 0))"):
            self._reduce([slow], unrolls=False)  # It must not take registers from the usual path.
            self.each_lane(f"if (math::is_nan({result})) {result} = {self._text[slow]};", self.varies(node))
        return result

    @staticmethod
    def spell_call(name: str, dtype: DType, arguments: Sequence[str]) -> str:
        if name in _COMPARISONS or (name in _INFIX and dtype.is_float):
            return f"({arguments[0]} {(_INFIX | _COMPARISONS)[name]} {arguments[1]})"
        if name == "where":
            return f"({arguments[0]} ? {arguments[1]} : {arguments[2]})"
        function = f"math::cast<{C_TYPES[dtype]}>" if name == "cast" else f"math::{name}"
        return f"{function}({', '.join(arguments)})"

    def _define(self, node: sc.Scalar, text: str) -> str:
        if self.varies(node):
            return self._define_lanes(node.dtype, text)
        name = self.fresh_name()
        # Not const: nvcc would try to fold it through each use of each operand, which takes exponential time.
        self.write(f"{C_TYPES[node.dtype]} {name} = {text};")
        return name

    @abstractmethod
    def _define_lanes(self, dtype: DType, text: str) -> str:
        """Declares a vector with the text's value in each lane, and returns the text of a lane."""

    @abstractmethod
    def _load(self, node: sc.Load) -> str: ...

    def _load_each_lane(self, node: sc.Load) -> str:
        mask = f", {self.conditions(node.mask)}" if node.mask else ""
        return self._define(node, f"load({self.address(node.buffer, node.offset)}{mask})")

    def vector_of_lanes(self, buffer: int, offset: Index, mask: sc.Conditions) -> VectorAccess | None:
        """The one access that serves all lanes, if there is one."""
        access = vector_along(self.lane, offset, mask, self.problem.slots[buffer].dtype)
        return None if access is None or self._vector_varies(access) else access

    def _vector_varies(self, access: VectorAccess) -> bool:
        return any(map(self._index_varies, (access.start, *access.conditions, *access.counts)))

    def _active_lanes(self, access: VectorAccess) -> str:
        count = self._lane_count(access.counts[0], access.width)
        for other in access.counts[1:]:
            count = f"min({count}, {self._lane_count(other, access.width)})"
        return count

    def _lane_count(self, count: Index, width: int) -> str:
        return f"wide::lanes_within({self.offset(count)}, {width})" if is_wide(count) else self.offset(count)

    def accumulator(self, combine: str, dtype: DType, *, vector: bool) -> str:
        """Declares a variable that holds the result of reducing nothing, and returns its text."""
        start = spell_literal(identity_of(combine, dtype), dtype)
        if vector:
            return self._define_lanes(dtype, start)
        name = self.fresh_name()
        self.write(f"{C_TYPES[dtype]} {name} = {start};")
        return name

    def _reduce(self, nodes: Sequence[sc.Reduction], *, unrolls: bool = True) -> None:
        """Computes reductions over the same variables in one nest of loops."""
        totals = [self.accumulator(node.combine, node.dtype, vector=self.varies(node)) for node in nodes]
        bodies, variables = [node.body for node in nodes], nodes[0].variables
        operations = sum(node.depends_on(*variables) for node in sc.walk(*bodies))
        with ExitStack() as loops:
            for position, variable in enumerate(variables):
                unrolling = _unrolling(variables[position:], operations, bodies) if unrolls else 1
                loops.enter_context(self.loop(variable, unrolling))
            for node, total, term in zip(nodes, totals, self.values(bodies), strict=True):
                self._accumulate(node, total, term)
        self._text.update(zip(nodes, totals, strict=True))

    def _accumulate(self, node: sc.Reduction, total: str, term: str) -> None:
        self.each_lane(f"{total} = {self.spell_call(node.combine, node.dtype, [total, term])};", self.varies(node))


def _unrolling(variables: Sequence[Index], operations: int, bodies: Sequence[sc.Scalar]) -> int:
    """How far to unroll the outermost of these loops: enough to overlap loads, but not so far that code explodes."""
    if any(isinstance(node, sc.Reduction) and node.depends_on(*variables) for node in sc.walk(*bodies)):
        return 1
    iterations = ix.product(map(extent_of, variables))
    if isinstance(iterations, int) and iterations * max(operations, 4) <= _MOST_UNROLLED:
        return ix.concrete(extent_of(variables[0]))
    return 4 if len(variables) == 1 and operations <= 16 else 1
