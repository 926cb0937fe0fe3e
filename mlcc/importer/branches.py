"""A choice between two computations: folded if the condition is known, a `where` if both are small, else a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlcc.errors import ModelError, ShapeError
from mlcc.importer.agreement import assume_zero
from mlcc.importer.lowering import Lowering, Packed, Value, require
from mlcc.importer.packing import pack, pack_like
from mlcc.importer.recorder import OpenBody, defines_any
from mlcc.ir import DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, Branch, Let, sizes_in
from mlcc.ir.index import Dim

_CHEAP_OPERATORS = (ops.Stored, ops.Generate, ops.Elementwise, ops.View, ops.Concat, ops.Gather, ops.Reduce)
_CHEAP_ELEMENTS = 1 << 16  # In all. Computing these in vain takes less time than choosing not to.
_LONGEST_SHAPE = 8


@dataclass
class _Side:
    body: OpenBody
    results: list[Value]

    @property
    def is_straight(self) -> bool:
        return all(isinstance(step, Node) for step in self.body.steps)

    @property
    def is_cheap(self) -> bool:
        nodes = [step for step in self.body.steps if isinstance(step, Node) and isinstance(step.op, _CHEAP_OPERATORS)]
        computed = (node for node in nodes if not isinstance(node.op, ops.Stored | ops.View))
        touched = sum(max(ix.upper(x.type.elements) for x in (node, *node.inputs)) for node in computed)
        return len(nodes) == len(self.body.steps) and touched <= _CHEAP_ELEMENTS


def verdict_of(b: Lowering, condition: Node) -> bool | None:
    """The condition's value, if that is the same in every run."""
    require(condition.type.elements == 1 and condition.dtype is DType.BOOL, "a condition must be one boolean")
    dims = b.dims(condition) if b.is_constant(condition) else b.varies(condition) and b.values.try_dims(condition)
    return bool(dims[0]) if dims and isinstance(dims[0], int) else None


def flag_of(b: Lowering, condition: Node) -> Dim:
    """The condition as a size of 0 or 1, which the host reads if it has to."""
    return b.measured(b.cast(condition, DType.INT64), 1)


def have_one_type(first: Value, second: Value) -> bool:
    return first is second or (isinstance(first, Node) and isinstance(second, Node) and first.type == second.type)


def select(b: Lowering, condition: Node, taken: Sequence[Value], skipped: Sequence[Value]) -> list[Value]:
    """`taken` where the condition holds, for values that `have_one_type`."""
    scalar = b.reshape(condition, ())
    return [
        b.settle(b.map(sc.where, scalar, x, y)) if isinstance(x, Node) and isinstance(y, Node) and x is not y else x
        for x, y in zip(taken, skipped, strict=True)
    ]


def choose(b: Lowering, condition: Node, *builders: Callable[[], list[Value]]) -> list[Value]:
    """The results of the first builder where the condition holds, and otherwise those of the second."""
    if (verdict := verdict_of(b, condition)) is not None:
        return builders[not verdict]()

    taken, otherwise = (_try_side(b, build) for build in builders)
    if isinstance(taken, ShapeError):
        if isinstance(otherwise, ShapeError):
            raise taken
        return _assume_side(b, condition, False, otherwise, f"does not fit these shapes ({taken.message})")
    if isinstance(otherwise, ShapeError):
        return _assume_side(b, condition, True, taken, f"does not fit these shapes ({otherwise.message})")

    require(len(taken.results) == len(otherwise.results), "the branches have different numbers of outputs")
    pairs = list(zip(taken.results, otherwise.results, strict=True))
    if any(isinstance(x, Node) and isinstance(y, Node) and x.rank != y.rank for x, y in pairs):
        usually = _usual_verdict(b, condition)
        return _assume_side(b, condition, usually, taken if usually else otherwise, "gives a result of another rank")

    is_small = all(side.is_straight if b.flattens else side.is_cheap for side in (taken, otherwise))
    if is_small and all(have_one_type(*pair) for pair in pairs):
        b.steps.splice(taken.body)
        b.steps.splice(otherwise.body)
        return select(b, condition, taken.results, otherwise.results)
    return _Merge(b, flag_of(b, condition), taken, otherwise).results()


def _try_side(b: Lowering, build: Callable[[], list[Value]]) -> _Side | ShapeError:
    try:
        with b.steps.body() as body:
            return _Side(body, build())
    except ShapeError as error:
        return error


def _usual_verdict(b: Lowering, condition: Node) -> bool:
    """Ranks are fixed when compiling, so one side has to serve. Only sizes say which is meant."""
    flag = b.measurer.known(condition)
    return bool(b.array(condition).item() if flag is None else ix.concrete(flag))


def _assume_side(b: Lowering, condition: Node, verdict: bool, side: _Side, reason: str) -> list[Value]:
    dropped = f"its {'else' if verdict else 'then'} branch"
    if not b.is_data(condition) or b.values.needs_data(condition) or not b.values.defaults_used:
        assume_zero(b, flag_of(b, condition) - int(verdict), f"{dropped} cannot be taken, since it {reason}")
        b.notices.append(f"{b.site.title}: a run that takes {dropped} is refused, since it {reason}")
    b.steps.splice(side.body)
    return side.results


class _Merge:
    """A real branch. Each side assigns its results to the same locals, and a size in which they differ gets a name."""

    def __init__(self, b: Lowering, flag: Dim, *sides: _Side) -> None:
        self._b, self._flag, self._sides = b, flag, sides
        self._dims: dict[tuple[Dim, ...], Dim] = {}

    def results(self) -> list[Value]:
        pairs = zip(*(side.results for side in self._sides), strict=True)
        fetches = [self._value(*pair) for pair in pairs]
        taken, otherwise = (tuple(side.body.steps) for side in self._sides)
        self._b.steps.add(Branch(self._flag, taken, otherwise))
        return [fetch() for fetch in fetches]

    def _value(self, first: Value, second: Value) -> Callable[[], Value]:
        """Adds what the sides have to do. The result makes the merged value, once the branch has been added."""
        if first == second:
            return lambda: first
        if isinstance(first, Node) and isinstance(second, Node):
            return self._tensor(first, second)
        if isinstance(first, Node) or isinstance(second, Node):
            raise ModelError("one branch gives a tensor where the other gives a sequence")

        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            items = [self._tensor(*pair) for pair in zip(first, second, strict=True)]
            return lambda: tuple(item() for item in items)
        packed = self._packed(first, second)
        tensor = self._tensor(*(sequence.tensor for sequence in packed))
        return lambda: Packed(tensor(), packed[0].ragged)

    def _packed(self, *sequences: tuple[Node, ...] | Packed) -> list[Packed]:
        b, examples = self._b, []
        for side, sequence in zip(self._sides, sequences, strict=True):
            with b.steps.reopened(side.body):
                if isinstance(sequence, Packed) or sequence:
                    is_unstable = partial(defines_any, side.body)
                    examples.append(sequence if isinstance(sequence, Packed) else pack(b, sequence, is_unstable))

        example, packed = max(examples, key=lambda option: option.ragged is not None), []
        for side, sequence in zip(self._sides, sequences, strict=True):
            with b.steps.reopened(side.body):
                packed.append(pack_like(b, sequence, example))
        return packed

    def _tensor(self, first: Node, second: Node) -> Callable[[], Node]:
        b = self._b
        if first is second:
            return lambda: first
        if (first.dtype, first.rank) != (second.dtype, second.rank):
            raise ModelError("the branches give results of different types", found=f"{first.type} and {second.type}")

        if first.shape == second.shape and (lists := self._as_sizes(first)) and (others := self._as_sizes(second)):
            dims = [self._dim(*pair) for pair in zip(lists, others, strict=True)]
            return lambda: b.from_dims(dims, first.shape, first.dtype)

        shape = tuple(self._dim(*pair) for pair in zip(first.shape, second.shape, strict=True))
        local = ops.Local(first.dtype, max(ix.upper(x.type.elements) for x in (first, second)))
        for side, value in zip(self._sides, (first, second), strict=True):
            side.body.steps.append(Assign(local, value))
        return lambda: b.add(ops.Fetch(local, shape), first, second)

    def _as_sizes(self, node: Node) -> list[Dim] | None:
        """The elements of what may be a shape, so that it can still be used as one."""
        b = self._b
        if node.dtype.is_float or b.is_data(node) or ix.upper(node.type.elements) > _LONGEST_SHAPE:
            return None
        dims = b.values.try_dims(node) or []
        return dims if all(max(map(abs, ix.bounds(dim))) < 2**31 for dim in dims) else None

    def _dim(self, *dims: Dim) -> Dim:
        if dims[0] == dims[1]:
            return dims[0]
        if dims not in self._dims:
            steps, name, values = self._b.steps, self._b.site.tensors[0], [*map(sc.index_value, dims)]
            low, high = min(ix.bounds(dim)[0] for dim in dims), max(map(ix.upper, dims))
            usual = ix.concrete(dims[not ix.concrete(self._flag)])

            if any(defines_any(side.body, *dims) for side in self._sides):
                size = steps.new_size(name, low, usual, high)
                for side, value in zip(self._sides, values, strict=True):
                    side.body.steps.append(Let(size, value))
                self._dims[dims] = size.expression
            else:
                self._dims[dims] = steps.let(name, sc.where(sc.holds([self._flag - 1]), *values), low, usual, high)
            steps.ceilings |= dict.fromkeys(sizes_in(self._dims[dims]), dims)
        return self._dims[dims]
