"""Turns integers that the device computes into sizes. The host reads each, and memory is planned at its bound."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from shlex import quote
from typing import TYPE_CHECKING

from mlcc.errors import InputError
from mlcc.importer.intervals import interval_of
from mlcc.importer.masks import counted_mask
from mlcc.importer.symbolic import NotSymbolic, as_index
from mlcc.importer.values import SMALL
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, Message, Read
from mlcc.ir.index import Dim, Index, Size

if TYPE_CHECKING:
    from mlcc.importer.lowering import Lowering

LARGEST_OWN_CAP = 1 << 24  # A greater limit, such as that of a type, only says that there is none.
_DEEPEST = 24  # Nodes that an element is followed through.


class Measurer:
    def __init__(self, b: Lowering, bounds: Mapping[str, int]) -> None:
        self._b, self._bounds = b, bounds
        self._opaque: dict[Node, int] = {}
        self._offered: dict[str, None] = {}  # The tensors that `--bound` could have named.

    # ---- Bounds ----

    def named_bound(self) -> int | None:
        """What `--bound` says of a result or an operand of the current node."""
        self._offered.update(dict.fromkeys(self._b.site.tensors))
        return next((self._bounds[name] for name in self._b.site.tensors if name in self._bounds), None)

    def bound(self) -> int | None:
        return self.named_bound() or self._bounds.get("")

    @property
    def flag(self) -> str:
        return "--bound " + quote(f"{self._b.site.tensors[0]}=N")

    @property
    def advice(self) -> str:
        """How a complaint about passing a bound ends."""
        return f". For more, compile with a larger {self.flag}"

    def missing_bound(self, source: Node, what: str = "a size") -> InputError:
        error = self._b.values.data_error(source)
        error.message = f"{what} depends on data, and nothing bounds it"
        error.found = error.found if self._b.is_data(source) else ""
        error.needed = "the most that it can be, to plan memory for"
        error.hint = f"add {self.flag}, or --bound N for all such sizes"
        return error

    def check_names(self) -> None:
        """Refuses a `--bound` that named nothing."""
        if unused := [name for name in self._bounds if name and name not in self._offered]:
            needed = f"one of {list(self._offered)[:12]}" if self._offered else "no --bound: no size depends on data"
            raise InputError(f"--bound names {unused[0]!r}, which has no size that depends on data", needed=needed)

    # ---- Sizes ----

    def capped(self, count: Node, most: Dim) -> Dim:
        """A count that cannot exceed `most`."""
        if (known := self.known(count)) is not None:
            return known
        size = self._read(count, min(ix.upper(most), self.named_bound() or ix.upper(most)))
        self._b.steps.ceilings[size] = (most,)
        return size.expression

    def bounded(self, count: Node, most: Dim | None = None) -> Dim:
        """A count that the file computes, which needs a bound unless the way that it is computed limits it."""
        if (known := self.known(count)) is not None:
            return known
        if (clamped := self._b.steps.recall(sc.call("maximum", self.formula(count), 0))) is not None:
            return clamped  # It is the same wherever the count is valid.

        own = int(interval_of(count).high) if most is None else min(int(interval_of(count).high), ix.upper(most))
        if (bound := self.bound()) is None and own > LARGEST_OWN_CAP and most is None:
            raise self.missing_bound(count)
        return self._read(count, min(own, bound or own)).expression

    def saturated(self, count: Node) -> Dim:
        """A count on which no memory depends, such as a limit on trips. A huge one is only known to be huge."""
        limit = LARGEST_OWN_CAP * 64
        clamped = self._b.map(lambda x: sc.call("minimum", sc.call("maximum", x, 0), limit), count)
        return self._read(clamped, limit).expression if (known := self.known(clamped)) is None else known

    def _read(self, count: Node, most: int) -> Size:
        b, interval = self._b, interval_of(count)
        high = max(min(most, int(interval.high)), 0)
        size = b.steps.new_size(b.site.tensors[0], min(int(interval.low > 0), high), (high + 2) // 3, high)
        complaint: Message = (f"{b.site.title}: a size is ", size.expression, f", but must be {size.low} to {high}")
        complaint += (self.advice,) if high in self._bounds.values() else ()
        b.steps.measured.add(size)

        local = ops.Local(DType.INT64, 1)
        b.steps.add(Assign(local, b.cast(b.reshape(count, ()), DType.INT64)), Read(size, local, complaint))
        b.steps.remember(_without_casts(self.formula(count)), size.expression)
        return size

    # ---- What an element is ----

    def known(self, count: Node) -> Dim | None:
        """The one element of an integer tensor, if it follows from sizes. They may have been read for another node."""
        return self.as_dim(self.formula(count))

    def as_dim(self, formula: sc.Scalar) -> Dim | None:
        try:
            return as_index(formula, self._b.values.name_size)
        except NotSymbolic:
            return None

    def formula(self, node: Node) -> sc.Scalar:
        """The node's first element. Where data comes in, it has a load from the tensor's own number."""
        elements: dict[tuple[Node, tuple[Index, ...]], sc.Scalar] = {}

        def element(node: Node, depth: int, index: tuple[Index, ...]) -> sc.Scalar:
            if (node, index) not in elements:
                value = derive(node, depth, index)
                size = self._b.steps.recall(_without_casts(value)) if value.dtype.is_integer else None
                elements[node, index] = value if size is None else sc.index_value(size, value.dtype)
            return elements[node, index]

        def derive(node: Node, depth: int, index: tuple[Index, ...]) -> sc.Scalar:
            if not self._b.is_data(node) and (value := self._b.values.try_formula(node, index)) is not None:
                return value
            if (mask := counted_mask(node)) and (count := self._b.steps.recall(mask.key)) is not None:
                return sc.index_value(count * mask.repeats, node.dtype)
            if depth and _is_followed(node):
                tensors = [ops.Tensor(x.type, partial(element, x, depth - 1)) for x in node.inputs]
                return node.op.element(tensors, index)
            return sc.load(node.dtype, self._opaque.setdefault(node, len(self._opaque)), ix.flatten(index, node.shape))

        return element(node, _DEEPEST, (0,) * node.rank)


def _is_followed(node: Node) -> bool:
    """Whether the node is the kind of arithmetic or movement that shapes are put together with."""
    if node.dtype.is_float or ix.upper(node.type.elements) > SMALL:
        return False
    if isinstance(node.op, ops.Reduce):
        return node.inputs[0].type.elements == 1
    return isinstance(node.op, ops.View | ops.Concat | ops.Gather | ops.Elementwise)


def _without_casts(value: sc.Scalar) -> sc.Scalar:
    """Widening changes no integer."""
    while isinstance(value, sc.Call) and value.name == "cast" and value.dtype is DType.INT64:
        if not value.arguments[0].dtype.is_integer:
            break
        value = value.arguments[0]
    return value
