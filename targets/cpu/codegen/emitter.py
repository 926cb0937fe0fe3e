"""Spells out scalar expressions as C++ on the level's vectors.

A value that differs between lanes is a whole vector wherever simd.h has its operation. Anything else is a loop over the
lanes, which is slow and always right.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import reduce

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.fallbacks import split_fallback
from mlcc.ir.index import Index
from mlcc.ir.primitives import QUANTISING, identity_of
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import Problem, Store, extent_of
from mlcc.targets.common.emitter import BaseEmitter, VectorAccess, spell_literal
from mlcc.targets.common.source import C_TYPES, block
from mlcc.targets.common.widths import index_type, is_wide

_ON_MASKS = {"bit_and", "bit_or", "bit_xor", "bit_not", "equal", "where", "cast"}
_ON_NUMBERS = _ON_MASKS | {
    "add",
    "subtract",
    "multiply",
    "negate",
    "less",
    "less_equal",
    "is_nan",
    "maximum",
    "minimum",
}
_ON_FLOATS = _ON_NUMBERS | {
    "divide", "unfused_multiply", "abs", "sqrt", "rsqrt", "floor", "ceil", "round", "exp", "sigmoid", "tanh", "erf",
    "log", "sin", "cos", "round_to_float16", "round_to_bfloat16", *QUANTISING,
}  # fmt: skip
_CLAMPS = {"maximum": "at_least", "minimum": "at_most"}
_COMBINING_MASKS = {"add": "bit_or", "maximum": "bit_or", "multiply": "bit_and", "minimum": "bit_and"}


def has_vector_form(call: sc.Call) -> bool:
    dtype = call.arguments[-1].dtype
    return call.name in (_ON_FLOATS if dtype is DType.FLOAT32 else _ON_MASKS if dtype is DType.BOOL else _ON_NUMBERS)


def vector_function(combine: str, dtype: DType) -> str:
    return f"simd::{_COMBINING_MASKS[combine] if dtype is DType.BOOL else combine}"


def split_skips(lane: Index, mask: sc.Conditions) -> tuple[list[Index], sc.Conditions]:
    """The conditions that turn off the first lanes, as how many they turn off; and the others."""
    rising = [condition for condition in mask if lane != 0 and not ix.depends_on(condition - lane, lane)]
    return [lane - condition for condition in rising], tuple(condition for condition in mask if condition not in rising)


def count_of(variable: Index) -> ix.Dim:
    """Its extent, which a window that does not fit its input makes negative."""
    return ix.maximum(extent_of(variable), 0)


class Emitter(BaseEmitter):
    def __init__(self, problem: Problem, lane: Index = 0) -> None:
        super().__init__(problem, lane)
        self._vectors: dict[str, str] = {}  # The name of each, by the text of one of its lanes.

    def bind(self, node: sc.Scalar, name: str, *, vector: bool = False) -> None:
        super().bind(node, name, vector=vector)
        if vector:
            self._text[node] = self._lane_of(name, node.dtype)

    def vector(self, node: sc.Scalar) -> str:
        """The value in all lanes."""
        if node not in self._text:
            self.value(node)
        if not self.varies(node):
            return f"splat({self._text[node]})"
        if self._text[node] not in self._vectors:
            self._text[node] = self._define_lanes(node.dtype, self._text[node])
        return self._vectors[self._text[node]]

    def between(self, variable: Index, first: Index, end: Index) -> AbstractContextManager[None]:
        """A scope that runs once for each of these values of the variable."""
        if variable == 0:
            return nullcontext()
        start, last = self.offset(first), self.fresh_name("end")
        kind = index_type(extent_of(variable))
        return self.scope(
            f"for ({kind} {variable} = {start}, {last} = {self.offset(end)}; {variable} < {last}; ++{variable})"
        )

    def declare_digits(self, position: Index, variables: Sequence[Index]) -> None:
        """Declares the variables as the digits of a row-major position."""
        digits = ix.unflatten(position, [extent_of(variable) for variable in variables])
        for variable, digit in zip(variables, digits, strict=True):
            if variable != 0:
                self.write(f"const {index_type(variable)} {variable} = {self.offset(digit)};")

    # ---- Vectors ----

    def _lane_of(self, name: str, dtype: DType) -> str:
        text = f"bool({name}[lane])" if dtype is DType.BOOL else f"{name}[lane]"
        self._vectors[text] = name
        return text

    def _define_vector(self, dtype: DType, text: str) -> str:
        name = self.fresh_name()
        self.write(f"Vector<{C_TYPES[dtype]}> {name} = {text};")
        return self._lane_of(name, dtype)

    def _define_lanes(self, dtype: DType, text: str) -> str:
        if text in self._vectors:
            return self._define_vector(dtype, self._vectors[text])
        name = self._vectors[self._define_vector(dtype, "{}")]
        self.each_lane(f"{name}[lane] = -int({text});" if dtype is DType.BOOL else f"{name}[lane] = {text};")
        return self._lane_of(name, dtype)

    def _compute(self, node: sc.Scalar) -> str:
        text = self._as_vector(node) if self.varies(node) else None
        return self._define_vector(node.dtype, text) if text else super()._compute(node)

    def _as_vector(self, node: sc.Scalar) -> str | None:
        match node:
            case sc.IndexValue(index=index) if node.dtype is not DType.BOOL and (ramp := self._ramp(index)):
                return f"convert<{C_TYPES[node.dtype]}>({ramp})"
            case sc.Holds(conditions=conditions) if all(ramps := list(map(self._ramp, conditions))):
                return " & ".join(f"({ramp} >= 0)" for ramp in ramps)
            case sc.Call(name="cast", arguments=(operand,)):
                return _converted(self.vector(operand), operand.dtype, node.dtype)
            case sc.Call(name="maximum" | "minimum", arguments=(x, sc.Literal(value=limit) as literal)) if (
                has_vector_form(node) and not math.isnan(limit)
            ):
                return f"simd::{_CLAMPS[node.name]}({self.vector(x)}, {self.vector(literal)})"
            case sc.Call() if has_vector_form(node) and not split_fallback(node):
                return f"simd::{node.name}({', '.join(map(self.vector, node.arguments))})"
        return None

    def _ramp(self, index: Index) -> str | None:
        """The index in all lanes, if it changes from each to the next by the same amount."""
        along = stride_along(index, self.lane)
        if along is None or is_wide(index) or self._index_varies(along[0]):
            return None
        return f"(LANE_NUMBERS * ({self.offset(along[1])}) + ({self.offset(along[0])}))"

    def accumulator(self, combine: str, dtype: DType, *, vector: bool) -> str:
        if vector:
            return self._define_vector(dtype, f"splat({spell_literal(identity_of(combine, dtype), dtype)})")
        return super().accumulator(combine, dtype, vector=False)

    def combine_into(self, total: str, combine: str, term: sc.Scalar) -> None:
        """`total` is from `accumulator`."""
        if name := self._vectors.get(total):
            self.write(f"{name} = {vector_function(combine, term.dtype)}({name}, {self.vector(term)});")
        else:
            self.write(f"{total} = {self.spell_call(combine, term.dtype, [total, self.value(term)])};")

    def name_of(self, lanes: str) -> str:
        """The vector that this is the text of a lane of."""
        return self._vectors[lanes]

    def _accumulate(self, node: sc.Reduction, total: str, term: str) -> None:
        self.combine_into(total, node.combine, node.body)

    # ---- Loads and stores ----

    def _load(self, node: sc.Load) -> str:
        skips, rest = split_skips(self.lane, node.mask)
        access = self.vector_of_lanes(node.buffer, node.offset, rest)
        if access is None or any(map(self._index_varies, skips)):
            return self._load_each_lane(node)

        address = self.address(node.buffer, access.start)
        if access.counts or skips:
            first = self._lane_count(reduce(ix.maximum, skips), self.width) if skips else 0
            return self._define_vector(node.dtype, f"load_between({address}, {first}, {self._count(access)})")
        wanted = f", {self.conditions(access.conditions)}" if access.conditions else ""
        return self._define_vector(node.dtype, f"load_vector({address}{wanted})")

    def _store_vector(self, store: Store, access: VectorAccess) -> None:
        arguments = f"{self.address(store.buffer, access.start)}, {self.vector(store.value)}"
        if access.counts:
            self.write(f"store_first({arguments}, {self._count(access)});")
        else:
            guard = f"if ({self.conditions(access.conditions)}) " if access.conditions else ""
            self.write(f"{guard}store_vector({arguments});")

    def _count(self, access: VectorAccess) -> str:
        count = self._active_lanes(access) if access.counts else "LANES"
        return f"{self.conditions(access.conditions)} ? {count} : 0" if access.conditions else count


def _converted(vector: str, source: DType, target: DType) -> str:
    """As `math::cast` does it."""
    if target is DType.BOOL:
        return f"convert<bool>({vector} != 0)"
    if source is DType.BOOL:
        vector = f"-{vector}"
    elif min(source.bytes, target.bytes) < 4 and (source.is_float or target.is_float):
        vector = f"convert<int32_t>({vector})"
    return f"convert<{C_TYPES[target]}>({vector})"


# ---- The members of a generated struct ----


def method(result: str, name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    """A parameter that is only a name is an `int`."""
    declared = "".join(f", {parameter}" if " " in parameter else f", int {parameter}" for parameter in parameters)
    return block(f"static INLINE {result} {name}(const Parameters& p{declared})", lines)


def index_method(problem: Problem, name: str, index: Index, *parameters: str, result: str = "int") -> str:
    emitter = Emitter(problem)
    text = emitter.offset(index)
    declared = "".join(f", int {parameter}" for parameter in parameters)
    body = " ".join([*emitter.lines, f"return {text};"])
    return f"static INLINE {result} {name}(const Parameters& p{declared}) {{ {body} }}"


def value_method(emitter: Emitter, name: str, value: sc.Scalar, *parameters: str) -> str:
    """It returns a vector if the emitter has lanes."""
    is_vector = emitter.lane != 0
    text = emitter.vector(value) if is_vector else emitter.value(value)
    result = f"Vector<{C_TYPES[value.dtype]}>" if is_vector else C_TYPES[value.dtype]
    return method(result, name, parameters, [*emitter.lines, f"return {text};"])
