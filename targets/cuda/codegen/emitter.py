"""Spells out scalar expressions as CUDA statements, a vector of lanes at a time.

A template vectorises by substituting `chunk * width + lane` for a loop variable. Index simplification then shows
which values are the same in all lanes, and which loads and stores are adjacent and aligned.
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import split_fallback
from mlcc.ir.index import Atom, Index
from mlcc.ir.primitives import identity_of
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import Problem, Store, extent_of
from mlcc.targets.cuda.codegen.source import C_TYPES, braced, method, struct
from mlcc.targets.cuda.codegen.widths import index_type, is_wide, summands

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


class _Spelling(NamedTuple):
    """The parts of a call of `load` or `store` for a vector."""

    suffix: str  # The rest of the function's name, and its template arguments.
    address: str
    mask: str  # A last argument with its comma, or nothing.


def _needs(node: sc.Scalar) -> list[sc.Scalar]:
    return [*node.operands, *(atom.value for atom in sc.lookups_in(node))]


class Emitter:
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
        self._pinned: dict[tuple[int, Index], str] = {}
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

    def bind_members(self, holder: str, loads: Sequence[sc.Load]) -> None:
        """Says that the loads are already in `holder`, a struct from `load_method`."""
        for number, node in enumerate(loads):
            self.bind(node, f"{holder}.x{number}", vector=self.varies(node))

    def stores(self, stores: Sequence[Store]) -> None:
        """All loads come before the first store, since the compiler may not move them past one."""
        values = self.values([store.value for store in stores])
        for store, text in zip(stores, values, strict=True):
            if call := self._spell_lanes(store.buffer, store.offset, store.mask):
                self.write(f"mlcc::store{call.suffix}({call.address}, {self.as_vector(store.value)}{call.mask});")
                continue

            assignment = f"mlcc::store({self.address(store.buffer, store.offset)}, {text});"
            guarded = f"if ({self.conditions(store.mask)}) {assignment}" if store.mask else assignment
            place_varies = any(map(self._index_varies, (store.offset, *store.mask)))
            self.each_lane(guarded, place_varies or self.varies(store.value))

    def as_vector(self, node: sc.Scalar) -> str:
        """The name of something that holds the value and is indexed by lane."""
        text = self.value(node)
        name = text.removesuffix("[lane]")
        return name if name != text and name.replace(".", "_").isidentifier() else self._define_vector(node.dtype, text)

    # ---- Indices ----

    def index(self, index: Index) -> str:
        """An `int`, for an index that is known to fit in one although its terms may not: a coordinate or an extent."""
        return f"int({self.offset(index)})" if is_wide(index) else self.offset(index)

    def offset(self, index: Index) -> str:
        """Any index, in the type that its bounds need."""
        return ix.spell(index, (lambda atom: f"int64_t({self._atom(atom)})") if is_wide(index) else self._atom)

    def address(self, buffer: int, offset: Index) -> str:
        """The constant term is added last, so that accesses which differ only in it share a register."""
        base = self._shared_terms(offset)
        if (buffer, base) in self._pinned:
            text, offset = self._pinned[buffer, base], offset - base
        else:
            text = f"p.b{buffer}"

        constant = ix.terms_of(offset).get((), 0)
        moving = offset - constant
        if moving != 0:
            text += f" + {self.offset(moving)}" if ix.as_atom(moving) else f" + ({self.offset(moving)})"
        return f"{text} {'-' if constant < 0 else '+'} {abs(constant)}" if constant else text

    def pin(self, buffer: int, offset: Index) -> None:
        """Computes here, outside any scope, what later addresses share with this offset, instead of at their use."""
        base = self._shared_terms(offset)
        if base != 0 and (buffer, base) not in self._pinned:
            text = self.address(buffer, base)
            name = self._pinned[buffer, base] = self.fresh_name("at")
            self.write(f"auto* const {name} = pinned({text});")

    def _shared_terms(self, offset: Index) -> Index:
        """Those that are neither constant nor different for each lane."""
        return ix.total(term for term in summands(offset) if not isinstance(term, int) and not self._index_varies(term))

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
                name = self.load(node)[1]
                return f"{name}[lane]" if self.varies(node) else name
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
            return f"{self._define_vector(node.dtype, text)}[lane]"
        name = self.fresh_name()
        # Not const: nvcc would try to fold it through each use of each operand, which takes exponential time.
        self.write(f"{C_TYPES[node.dtype]} {name} = {text};")
        return name

    def _define_vector(self, dtype: DType, text: str) -> str:
        name = self.fresh_name()
        self.write(f"Vector<{C_TYPES[dtype]}, {self.width}> {name};")
        self.each_lane(f"{name}[lane] = {text};")
        return name

    def load(self, node: sc.Load) -> tuple[str, str]:
        """Loads into a new variable, and returns its type and name. A vector stays packed until a lane is read."""
        if call := self._spell_lanes(node.buffer, node.offset, node.mask):
            name = self.fresh_name()
            self.write(f"const auto {name} = load{call.suffix}({call.address}{call.mask});")
            return self._packed_type(node.buffer, self.width), name

        mask = f", {self.conditions(node.mask)}" if node.mask else ""
        name = self._define(node, f"load({self.address(node.buffer, node.offset)}{mask})").removesuffix("[lane]")
        scalar = C_TYPES[node.dtype]
        return f"Vector<{scalar}, {self.width}>" if self.varies(node) else scalar, name

    def load_vector(self, buffer: int, access: VectorAccess) -> str:
        """Loads a vector that does not follow the lanes. Returns the text of a `Packed`, perhaps one for each lane."""
        call = self._spell_vector(buffer, access)
        name, text = self.fresh_name(), f"load{call.suffix}({call.address}{call.mask})"
        if not self._vector_varies(access):
            self.write(f"const auto {name} = {text};")
            return name

        self.write(f"{self._packed_type(buffer, access.width)} {name}[{self.width}];")
        self.each_lane(f"{name}[lane] = {text};")
        return f"{name}[lane]"

    def vector_of_lanes(self, buffer: int, offset: Index, mask: sc.Conditions) -> VectorAccess | None:
        """The one access that serves all lanes, if there is one."""
        access = vector_along(self.lane, offset, mask, self.problem.slots[buffer].dtype)
        return None if access is None or self._vector_varies(access) else access

    def _packed_type(self, buffer: int, width: int) -> str:
        return f"Packed<{C_TYPES[self.problem.slots[buffer].dtype]}, {width}>"

    def _vector_varies(self, access: VectorAccess) -> bool:
        return any(map(self._index_varies, (access.start, *access.conditions, *access.counts)))

    def _spell_lanes(self, buffer: int, offset: Index, mask: sc.Conditions) -> _Spelling | None:
        access = self.vector_of_lanes(buffer, offset, mask)
        return self._spell_vector(buffer, access) if access else None

    def _spell_vector(self, buffer: int, access: VectorAccess) -> _Spelling:
        arguments = f"<{access.width}, {access.aligned}>"
        address = self.address(buffer, access.start)
        wanted = self.conditions(access.conditions)
        if not access.counts:
            return _Spelling(arguments, address, f", {wanted}" if access.conditions else "")

        count = self._lane_count(access.counts[0], access.width)
        for other in access.counts[1:]:
            count = f"min({count}, {self._lane_count(other, access.width)})"
        mask = f", {wanted} ? {count} : 0" if access.conditions else f", {count}"
        return _Spelling(f"_first{arguments}", address, mask)

    def _lane_count(self, count: Index, width: int) -> str:
        return f"wide::lanes_within({self.offset(count)}, {width})" if is_wide(count) else self.offset(count)

    def accumulator(self, combine: str, dtype: DType, *, vector: bool) -> str:
        """Declares a variable that holds the result of reducing nothing, and returns its text."""
        start = spell_literal(identity_of(combine, dtype), dtype)
        if vector:
            return f"{self._define_vector(dtype, start)}[lane]"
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
                combined = self.spell_call(node.combine, node.dtype, [total, term])
                self.each_lane(f"{total} = {combined};", self.varies(node))
        self._text.update(zip(nodes, totals, strict=True))


def _unrolling(variables: Sequence[Index], operations: int, bodies: Sequence[sc.Scalar]) -> int:
    """How far to unroll the outermost of these loops: enough to overlap loads, but not so far that code explodes."""
    if any(isinstance(node, sc.Reduction) and node.depends_on(*variables) for node in sc.walk(*bodies)):
        return 1
    iterations = ix.product(map(extent_of, variables))
    if isinstance(iterations, int) and iterations * max(operations, 4) <= _MOST_UNROLLED:
        return ix.concrete(extent_of(variables[0]))
    return 4 if len(variables) == 1 and operations <= 16 else 1


def index_method(
    problem: Problem, name: str, index: Index, parameters: Mapping[str, str] | None = None, result_type: str = "int"
) -> str:
    """A static member function that returns an index of the sizes and of the named `int` or typed parameters."""
    emitter = Emitter(problem)
    result = emitter.index(index) if result_type == "int" else emitter.offset(index)
    declared = "".join(f", {kind} {parameter}" for parameter, kind in (parameters or {}).items())
    head = f"static DEVICE {result_type} {name}(const Parameters& p{declared})"
    body = " ".join([*emitter.lines, f"return {result};"])
    return f"{head} {{ {body} }}"


def load_method(problem: Problem, lane: Index, loads: Sequence[sc.Load], holder: str, head: str) -> list[str]:
    """A struct `holder` with a member for each load, and the function `head` that fills one. See `bind_members`."""
    emitter = Emitter(problem, lane)
    members, names = [], []
    for number, node in enumerate(loads):
        kind, name = emitter.load(node)
        emitter.bind(node, name, vector=emitter.varies(node))
        members.append(f"{kind} x{number};")
        names.append(name)

    emitter.write(f"return {braced(names)};")
    return [struct(holder, members), method(f"{holder} {head}", emitter.lines)]
