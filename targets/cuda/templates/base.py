"""What a CUDA template states beyond what every template does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import Array
from mlcc.problems import Store
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs, Solved, Template

VECTOR_BYTES = 16  # The widest load, and the alignment that bulk copies need.

Interval: TypeAlias = tuple[Array, Array]  # The least and the greatest value, for each of some tiles.


@dataclass(frozen=True)
class Coverage:
    """The values that variables take in each of some tiles. One that is not named may take any.

    A template that changes the variables also gives the `stores` in terms of its own. `values` are whatever else it
    evaluates or reads.
    """

    ranges: Mapping[Index, Interval] = field(default_factory=dict)
    stores: tuple[Store, ...] | None = None
    values: tuple[sc.Scalar, ...] = ()

    @staticmethod
    def of_pieces(*axes: tuple[Index, Array, int]) -> Coverage:
        """For each variable: which piece of it each tile has, and the pieces' length."""
        return Coverage({axis: (piece * size, (piece + 1) * size - 1) for axis, piece, size in axes if axis != 0})


class CudaTemplate(Template[Solved, CudaKernel]):
    def __init__(self, target: Target) -> None:
        self.target = target

    def may_release_on_entry(self, problem: Solved) -> bool:
        """Whether its kernel for the problem might let the next one start before it has itself waited."""
        return False

    def coverage(self, problem: Solved, knobs: Knobs, tiles: Array) -> Coverage:
        """What each of these tiles computes, for a problem of fixed sizes and knobs with no cluster.

        A megakernel derives its dependencies from this. The default, that any tile may touch anything, is safe.
        """
        return Coverage()
