"""A template is a family of kernels. It says what it absorbs, which knobs it has, their times, and their code."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeAlias

from typing_extensions import TypeVar

from mlcc.ir import Array, Node
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.scalar import Scalar
from mlcc.plan.absorption import Absorption
from mlcc.problems import Format, Problem

Knobs: TypeAlias = Mapping[str, int | str]
Packing: TypeAlias = Callable[[Array], Array]  # Rearranges weights. Equal packings must compare equal.

CLIFF = 1.5  # How many times faster a form that no device has timed must be predicted to be, to replace one that works.


class ReadablePacking(ABC):
    """One from which a formula can still read a single matrix, as the gather of a tied embedding does."""

    @abstractmethod
    def __call__(self, weights: Array) -> Array: ...

    @abstractmethod
    def read(self, load: Callable[[Index], Scalar], shape: tuple[int, int], column: Index, depth: Index) -> Scalar:
        """One element of the array `[column, depth]` that was packed, from loads of the result."""


class ElementPacking(ReadablePacking):
    """One that moves elements without changing them."""

    @abstractmethod
    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index: ...

    def read(self, load: Callable[[Index], Scalar], shape: tuple[int, int], column: Index, depth: Index) -> Scalar:
        return load(self.locate(shape, column, depth))


@dataclass(frozen=True)
class Schedule:
    """How to compute a problem, as plain data."""

    template: str
    knobs: Knobs

    def __hash__(self) -> int:
        return hash((self.template, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return " ".join([self.template, *(f"{name}={value}" for name, value in self.knobs.items())])


@dataclass(frozen=True, kw_only=True)
class KernelCode(ABC):
    """What a template generates. Each backend adds what it needs to compile and launch it."""

    blocks: Dim  # The parts of one launch that run side by side.
    packing: Mapping[int, Packing] = field(default_factory=dict)  # By slot.
    preamble: str = ""  # Lines that come before mlcc's header.
    libraries: tuple[str, ...] = ()  # The vendors' that it calls, as `--library` names them.

    @property
    @abstractmethod
    def digest(self) -> str:
        """Equal for kernels that compile to the same thing."""

    @abstractmethod
    def source(self, symbol: str) -> str:
        """A file that defines the kernel under this name."""

    @property
    def may_spill(self) -> bool:
        """Whether only compiling it can tell."""
        return False

    def symbol(self, stem: str) -> str:
        return f"{stem}_{self.digest[:8]}"


Solved = TypeVar("Solved", bound=Problem, default=Any)
Code = TypeVar("Code", bound=KernelCode, default=Any)


class Template(ABC, Generic[Solved, Code]):
    """`sizes` says what to be fast at. The generated code is right at every size within the problem's bounds."""

    name: ClassVar[str]
    version: ClassVar[int] = 1  # Raised when the code changes enough to outdate measured times.
    solves: type[Solved]
    handicap: ClassVar[float] = 1  # Until it is measured, its estimates rank as if they were this many times longer.

    # Records that users keep may have these spellings.
    former_names: ClassVar[tuple[str, ...]] = ()
    former_knobs: ClassVar[Mapping[str, str]] = {}

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        """An offer to compute a matrix operator whose operands would be rounded to `format`.

        The template must then have a candidate for any problem that fusion makes of its offer. Others may compete
        for that problem, whether or not they made an offer.
        """
        return None

    @abstractmethod
    def candidates(self, problem: Solved, sizes: Sizes) -> Iterable[Knobs]:
        """Every legal setting of the knobs that is worth considering; none if the template does not apply."""

    @abstractmethod
    def estimate(self, problem: Solved, knobs: Knobs, sizes: Sizes) -> float:
        """The predicted microseconds that the kernel adds to a run."""

    def features(self, problem: Solved, knobs: Knobs, sizes: Sizes) -> Mapping[str, float]:
        """For the tuner's cost model, in place of the knobs: figures that mean the same at any shape."""
        return {}

    @abstractmethod
    def generate(self, problem: Solved, knobs: Knobs) -> Code: ...
