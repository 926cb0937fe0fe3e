"""Records the steps of the procedure that is being imported."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Check, Let, Statement, Step, defined_by, sizes_in, walk
from mlcc.ir.index import Dim, Size


@dataclass
class OpenBody:
    """The model's own steps, or those of a branch or a loop inside it."""

    steps: list[Statement | Step[Statement]] = field(default_factory=list)
    sizes: set[Size] = field(default_factory=set)  # Those that are defined here.
    known: dict[Hashable, Dim] = field(default_factory=dict)  # What has been read, named or checked here already.


class Recorder:
    def __init__(self) -> None:
        self.bodies = [OpenBody()]
        self.measured: set[Size] = set()  # Those that are read from the device.
        self.ceilings: dict[Size, tuple[Dim, ...]] = {}  # Some sizes never exceed the largest of these.
        self._names: set[str] = set()

    def declare(self, sizes: Iterable[Size], steps: Iterable[Let | Check]) -> None:
        """Starts with the inputs' sizes, and the steps that say what is known of them."""
        self._names.update(size.name for size in sizes)
        self.bodies[0].steps += steps

    @property
    def is_nested(self) -> bool:
        return len(self.bodies) > 1

    def add(self, *steps: Statement | Step[Statement]) -> None:
        self.bodies[-1].steps += steps
        self.bodies[-1].sizes.update(size for step in walk(steps) for size in defined_by(step))

    def body(self, sizes: Iterable[Size] = ()) -> AbstractContextManager[OpenBody]:
        """Collects steps apart. Nothing that they define is known outside, unless they are then spliced there."""
        return self.reopened(OpenBody(sizes=set(sizes)))

    @contextmanager
    def reopened(self, body: OpenBody) -> Iterator[OpenBody]:
        self.bodies.append(body)
        try:
            yield body
        finally:
            self.bodies.pop()

    def splice(self, body: OpenBody) -> None:
        """Takes the body's steps here, unconditionally."""
        self.add(*body.steps)
        self.bodies[-1].known |= body.known

    def is_measured(self, dim: Dim) -> bool:
        return not self.measured.isdisjoint(ix.leaves(dim))

    def upper(self, dim: Dim) -> int:
        """A bound that also uses the ceilings, so it can tell how much a size has grown."""
        for size in reversed(self.ceilings):
            if size in ix.leaves(dim) and size not in ix.leaves(rest := dim - size.expression):
                return min(ix.upper(dim), max(self.upper(rest + ceiling) for ceiling in self.ceilings[size]))
        return ix.upper(dim)

    def new_size(self, name: str, low: int, usual: int, high: int) -> Size:
        """A size under this name or, if that is taken, with a number after it."""
        numbered = (f"{name}#{number}" for number in itertools.count(2))
        free = next(option for option in itertools.chain([name], numbered) if option not in self._names)
        self._names.add(free)
        return Size(free, low, min(max(usual, low), high), high)

    def recall(self, key: Hashable) -> Dim | None:
        return next((body.known[key] for body in self.bodies if key in body.known), None)

    def remember(self, key: Hashable, dim: Dim) -> None:
        self.bodies[-1].known[key] = dim

    def let(self, name: str, value: sc.Scalar, low: int, usual: int, high: int) -> Dim:
        """A size for a formula that is always in this range. It is defined as far outside as its operands allow."""
        if (known := self.recall(value)) is not None:
            return known
        if low == high:
            return low

        size, used = self.new_size(name, low, usual, high), sizes_in(value)
        home = next((body for body in reversed(self.bodies) if not body.sizes.isdisjoint(used)), self.bodies[0])
        home.steps.append(Let(size, value))
        home.sizes.add(size)
        home.known[value] = size.expression
        return size.expression


def defines_any(body: OpenBody, *dims: Dim) -> bool:
    """Whether these depend on a size that exists only inside the body."""
    return any(leaf in body.sizes for dim in dims for leaf in ix.leaves(dim))
