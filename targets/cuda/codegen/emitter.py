"""Spells out scalar expressions as CUDA. A thread's vector is a few registers, which loads and stores move at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import DType
from mlcc.problems import Problem, Store
from mlcc.targets.common.emitter import BaseEmitter, VectorAccess
from mlcc.targets.common.widths import summands
from mlcc.targets.cuda.codegen.source import C_TYPES, braced, method, struct


class _Spelling(NamedTuple):
    """The parts of a call of `load` or `store` for a vector."""

    suffix: str  # The rest of the function's name, and its template arguments.
    address: str
    mask: str  # A last argument with its comma, or nothing.


class Emitter(BaseEmitter):
    def __init__(self, problem: Problem, lane: Index = 0) -> None:
        super().__init__(problem, lane)
        self._pinned: dict[tuple[int, Index], str] = {}

    def bind_members(self, holder: str, loads: Sequence[sc.Scalar]) -> None:
        """Says that the values are already in `holder`, a struct from `load_method`."""
        for number, node in enumerate(loads):
            self.bind(node, f"{holder}.x{number}", vector=self.varies(node))

    def as_vector(self, node: sc.Scalar) -> str:
        """The name of something that holds the value and is indexed by lane."""
        text = self.value(node)
        name = text.removesuffix("[lane]")
        return name if name != text and name.replace(".", "_").isidentifier() else self._define_vector(node.dtype, text)

    def _define_vector(self, dtype: DType, text: str) -> str:
        name = self.fresh_name()
        self.write(f"Vector<{C_TYPES[dtype]}, {self.width}> {name};")
        self.each_lane(f"{name}[lane] = {text};")
        return name

    def _define_lanes(self, dtype: DType, text: str) -> str:
        return f"{self._define_vector(dtype, text)}[lane]"

    # ---- Addresses ----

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

    def _base_address(self, buffer: int, offset: Index) -> tuple[str, Index]:
        base = self._shared_terms(offset)
        pinned = self._pinned.get((buffer, base))
        return (pinned, offset - base) if pinned else super()._base_address(buffer, offset)

    # ---- Loads and stores ----

    def _store_vector(self, store: Store, access: VectorAccess) -> None:
        call = self._spell_vector(store.buffer, access)
        self.write(f"mlcc::store{call.suffix}({call.address}, {self.as_vector(store.value)}{call.mask});")

    def _load(self, node: sc.Load) -> str:
        name = self.load(node)[1]
        return f"{name}[lane]" if self.varies(node) else name

    def load(self, node: sc.Load) -> tuple[str, str]:
        """Loads into a new variable, and returns its type and name. A vector stays packed until a lane is read."""
        if access := self.vector_of_lanes(node.buffer, node.offset, node.mask):
            call = self._spell_vector(node.buffer, access)
            name = self.fresh_name()
            self.write(f"const auto {name} = load{call.suffix}({call.address}{call.mask});")
            return self._packed_type(node.buffer, self.width), name

        name = self._load_each_lane(node).removesuffix("[lane]")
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

    def _packed_type(self, buffer: int, width: int) -> str:
        return f"Packed<{C_TYPES[self.problem.slots[buffer].dtype]}, {width}>"

    def _spell_vector(self, buffer: int, access: VectorAccess) -> _Spelling:
        arguments = f"<{access.width}, {access.aligned}>"
        address = self.address(buffer, access.start)
        wanted = self.conditions(access.conditions)
        if not access.counts:
            return _Spelling(arguments, address, f", {wanted}" if access.conditions else "")

        count = self._active_lanes(access)
        mask = f", {wanted} ? {count} : 0" if access.conditions else f", {count}"
        return _Spelling(f"_first{arguments}", address, mask)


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


def load_method(
    problem: Problem,
    lane: Index,
    loads: Sequence[sc.Load],
    holder: str,
    head: str,
    more: Mapping[str, str] = MappingProxyType({}),
) -> list[str]:
    """A struct `holder` with a member for each load, and the function `head` that fills one. See `bind_members`.

    `more` has the values of further members, by their declarations.
    """
    emitter = Emitter(problem, lane)
    members, names = [], []
    for number, node in enumerate(loads):
        kind, name = emitter.load(node)
        emitter.bind(node, name, vector=emitter.varies(node))
        members.append(f"{kind} x{number};")
        names.append(name)

    emitter.write(f"return {braced([*names, *more.values()])};")
    return [struct(holder, [*members, *(f"{member};" for member in more)]), method(f"{holder} {head}", emitter.lines)]
