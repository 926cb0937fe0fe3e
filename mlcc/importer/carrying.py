"""The ways in which a loop carries a value from one trip to the next.

The best way is guessed from the first trip. The body is then built for any trip, and `revised` weakens a guess that
this disproves.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, Packed, Value
from mlcc.importer.packing import pack, pack_like
from mlcc.importer.recorder import OpenBody, defines_any
from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Assign, Carried, Let
from mlcc.ir.index import Dim, Size
from mlcc.ir.ops.memory import ROW_ALIGNMENT


@dataclass
class Frame:
    """One attempt at the body, for any trip."""

    b: Lowering
    index: Dim
    most_trips: int
    body: OpenBody
    before: list[Assign] = field(default_factory=list)
    sizes: list[Carried] = field(default_factory=list)


class Carry(ABC):
    @abstractmethod
    def enter(self, frame: Frame) -> Value:
        """The value at the start of a trip."""

    @abstractmethod
    def revised(self, frame: Frame, current: Value, following: Value) -> Carry:
        """Itself, if a trip that turns `current` into `following` bears it out."""

    def leave(self, frame: Frame, current: Value, following: Value) -> None:  # noqa: B027  Most need no steps.
        """Adds the steps that end a trip."""

    @abstractmethod
    def final(self, b: Lowering, trips: Dim, current: Value, following: Value) -> Value: ...


def guess_carry(b: Lowering, first: Value, second: Value, probe: OpenBody) -> Carry:
    """`second` is what the first trip, whose steps are in `probe`, made of the value."""
    if second == first:
        return Invariant(first)
    if isinstance(first, Node) and isinstance(second, Node):
        start, end = _as_count(b, first), _as_count(b, second)
        if start is not None and end is not None and first.type == second.type and not defines_any(probe, end):
            return Counter(first, start, end - start)
        return Stored(first).grown(b, first, second)
    if isinstance(first, Node) or isinstance(second, Node):
        raise ModelError("a loop turns a tensor into a sequence, or a sequence into a tensor")

    with b.steps.reopened(probe):
        sample = second or first
        example = sample if isinstance(sample, Packed) else pack(b, sample, partial(defines_any, probe))
    packed = pack_like(b, first, example)
    return Stored(packed.tensor, example=packed).grown(b, packed.tensor, example.tensor)


def _as_count(b: Lowering, node: Node) -> Dim | None:
    count = b.measurer.known(node) if node.dtype.is_integer and node.type.elements == 1 else None
    return count if count is not None and max(map(abs, ix.bounds(count))) < 2**31 else None


@dataclass(frozen=True)
class Invariant(Carry):
    value: Value

    def enter(self, frame: Frame) -> Value:
        return self.value

    def revised(self, frame: Frame, current: Value, following: Value) -> Carry:
        if following == current:
            return self
        if not isinstance(self.value, Node):
            raise ModelError("a loop changes a sequence on some trips, but not on its first")
        return Stored(self.value)

    def final(self, b: Lowering, trips: Dim, current: Value, following: Value) -> Value:
        return self.value


@dataclass(frozen=True)
class Counter(Carry):
    """An induction variable. The host knows it, so it can end the loop or give a size with no read."""

    first: Node
    start: Dim
    step: Dim

    def enter(self, frame: Frame) -> Value:
        return self._after(frame.b, frame.index)

    def revised(self, frame: Frame, current: Value, following: Value) -> Carry:
        has_type = isinstance(following, Node) and following.type == self.first.type
        count = _as_count(frame.b, following) if has_type and isinstance(following, Node) else None
        return self if count == self.start + (frame.index + 1) * self.step else Stored(self.first)

    def final(self, b: Lowering, trips: Dim, current: Value, following: Value) -> Value:
        return self._after(b, trips)

    def _after(self, b: Lowering, trips: Dim) -> Node:
        return b.from_dims([self.start + trips * self.step], self.first.shape, self.first.dtype)


@dataclass(frozen=True)
class Stored(Carry):
    """A tensor in a local. Trips write its two halves by turns, or only its end if all that they do is append."""

    first: Node
    growth: Mapping[int, int] = field(default_factory=dict)  # For each axis that changes, the most that a trip adds.
    revisions: int = 0  # Of that. If they go on, the growth is not linear, and only `--bound` can limit it.
    appends: bool = True
    example: Packed | None = None  # If the tensor holds a sequence.

    def grown(self, b: Lowering, current: Node, following: Node) -> Stored:
        if (current.dtype, current.rank) != (following.dtype, following.rank):
            message = "a loop changes the type or the rank of a value that it carries"
            raise ModelError(message, found=f"{current.type}, and then {following.type}")

        changes = {axis: new - old for axis, (old, new) in enumerate(zip(current.shape, following.shape, strict=True))}
        found = {axis: max(b.steps.upper(change), 0) for axis, change in changes.items() if change != 0}
        if found.keys() <= self.growth.keys() and (self._is_unbounded or self._covers(found)):
            return self
        growth = {axis: max(found.get(axis, 0), self.growth.get(axis, 0)) for axis in {*found, *self.growth}}
        return replace(self, growth=growth, revisions=self.revisions + (growth.keys() == self.growth.keys()))

    def _covers(self, growth: Mapping[int, int]) -> bool:
        return all(amount <= self.growth[axis] for axis, amount in growth.items())

    @property
    def grows(self) -> bool:
        return any(self.growth.values())

    @property
    def _is_unbounded(self) -> bool:
        return self.revisions > 1

    @property
    def _is_in_place(self) -> bool:
        return self.appends and self.grows

    def enter(self, frame: Frame) -> Value:
        dims = enumerate(self.first.shape)
        shape = tuple(self._size(frame, axis).expression if axis in self.growth else dim for axis, dim in dims)
        room = ix.upper(ix.round_up(ix.upper(ix.product(shape)), ROW_ALIGNMENT))
        local = ops.Local(self.first.dtype, room if self._is_in_place else 2 * room)

        frame.before.append(Assign(local, self.first))
        return self._wrapped(frame.b.add(ops.Fetch(local, shape, self._offset(local, frame.index)), self.first))

    def _size(self, frame: Frame, axis: int) -> Size:
        b, first = frame.b, self.first.shape[axis]
        high = b.measurer.bound() if self._is_unbounded else ix.upper(first) + self.growth[axis] * frame.most_trips
        if high is None:
            raise b.measurer.missing_bound(self.first, "a size that a loop changes")

        high = max(high, ix.upper(first))
        size = b.steps.new_size(b.site.tensors[0], 0, (ix.concrete(first) + high + 1) // 2, high)
        frame.body.sizes.add(size)
        return size

    def revised(self, frame: Frame, current: Value, following: Value) -> Carry:
        old, new = self._tensor(frame.b, current), self._tensor(frame.b, following)
        grown = self.grown(frame.b, old, new)
        return replace(grown, appends=False) if grown._is_in_place and not _extends_end(old, new) else grown

    def leave(self, frame: Frame, current: Value, following: Value) -> None:
        b = frame.b
        old, new = self._tensor(b, current), self._tensor(b, following)
        for axis in self.growth:
            (size,) = (leaf for leaf in ix.leaves(old.shape[axis]) if isinstance(leaf, Size))
            checked = b.steps.new_size(size.name, size.low, size.usual, size.high)
            complaint = f"{b.site.title}: a carried size has grown to ", checked.expression, f", past {size.high}"
            b.steps.add(Let(checked, sc.index_value(new.shape[axis]), (*complaint, b.measurer.advice)))
            frame.sizes.append(Carried(size, self.first.shape[axis], checked.expression))

        local = _local_of(old)
        if self._is_in_place and isinstance(new.op, ops.Concat):
            b.steps.add(Assign(local, b.concat(new.inputs[1:], new.op.axis), old.type.elements))
        else:
            b.steps.add(Assign(local, new, self._offset(local, frame.index + 1)))

    def final(self, b: Lowering, trips: Dim, current: Value, following: Value) -> Value:
        old = self._tensor(b, current)
        fetch = ops.Fetch(_local_of(old), old.shape, self._offset(_local_of(old), trips))
        sources = [following] if isinstance(following, Node) else []
        return self._wrapped(b.add(fetch, old, *sources))

    def _offset(self, local: ops.Local, trips: Dim) -> Dim:
        return 0 if self._is_in_place else trips % 2 * (local.elements // 2)

    def _wrapped(self, tensor: Node) -> Value:
        return Packed(tensor, self.example.ragged) if self.example else tensor

    def _tensor(self, b: Lowering, value: Value) -> Node:
        if isinstance(value, Node) and not self.example:
            return value
        if isinstance(value, Node) or not self.example:
            raise ModelError("a loop turns a tensor into a sequence, or a sequence into a tensor")
        return pack_like(b, value, self.example).tensor


def _local_of(fetched: Node) -> ops.Local:
    assert isinstance(fetched.op, ops.Fetch)
    return fetched.op.local


def _extends_end(old: Node, new: Node) -> bool:
    """Whether the old elements keep their places, and the new ones start at an aligned address."""
    if not isinstance(new.op, ops.Concat) or new.inputs[0] is not old or ix.product(old.shape[: new.op.axis]) != 1:
        return False
    return ix.divides(ROW_ALIGNMENT, old.type.elements * old.dtype.bytes)
