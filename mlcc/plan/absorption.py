"""What a template takes into its kernel along with a matrix operator. Templates say it, and fusion arranges it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mlcc.ir import scalar as sc
from mlcc.problems import Format


@dataclass(frozen=True)
class InMemory:
    """The kernel copies the operand in bulk.

    `is_addressable` is shown the load of the element at `axes_of(shape)` that some way of storing it would give. If
    no way will do, fusion adds a copy whose rows are aligned.
    """

    is_addressable: Callable[[sc.Scalar], bool]


@dataclass(frozen=True)
class Prologue:
    """The kernel evaluates the operand's formula itself, so the operand need not be in memory."""

    most_cost: int | None = None  # The scalar operations that an element may take, past which it is stored after all.
    reduces_rows: bool = False  # Even a norm or a softmax over the operand's rows is evaluated.
    reads_once: bool = False  # Repeating or concatenating what is in memory costs it nothing.
    reads_appended: bool = False  # It evaluates a cache's newest entries apart, so they need not be written first.


@dataclass(frozen=True)
class Absorption:
    """A template's offer to compute a node. Every template also takes any epilogue."""

    format: Format
    operands: tuple[InMemory | Prologue, ...]  # One for each of the node's inputs.
    alignment: int  # The bytes that its bulk copies need lines to start at multiples of.
    most_products: int = 1  # Up to this many MatMuls of one operand by like constants share the kernel.
    tile_depth: int = 1  # A shorter sum takes as long as one of this many terms.
    leaves_moments: bool = False  # Whether its epilogue can also compute `Moments` of a half result.

    @property
    def reach(self) -> tuple[int, ...]:
        """Greater for an offer that saves more kernels. Fusion takes the greatest."""
        prologues = [operand for operand in self.operands if isinstance(operand, Prologue)]
        return len(prologues), sum(prologue.reduces_rows for prologue in prologues), self.most_products
