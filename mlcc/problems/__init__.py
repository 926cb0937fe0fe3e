"""What a kernel has to compute, with nothing said about how.

A problem names its buffers by position and nothing else, so the equal layers of a model are equal problems: they
share one schedule, one tuning record and one compiled kernel. Offsets are in elements. A loop variable of extent 1 is
the integer 0; `extent_of` works for both.
"""

from mlcc.problems.attention import AttentionProblem
from mlcc.problems.base import ACCUMULATOR, Access, Problem, Slot, Store, Work, accumulator, extent_of
from mlcc.problems.chains import Chain
from mlcc.problems.custom import CustomProblem
from mlcc.problems.formats import Format
from mlcc.problems.gemm import Gemm
from mlcc.problems.nests import LoopNest, RowNest
from mlcc.problems.operands import Codes, Image, Operand, Patches, Strided, Weights
from mlcc.problems.recurrence import RecurrenceProblem
from mlcc.problems.sequences import (
    ScanProblem,
    ScatterProblem,
    SearchProblem,
    SequenceProblem,
    SortProblem,
    SuppressionProblem,
)
from mlcc.problems.stencils import Stencil

__all__ = [
    "ACCUMULATOR",
    "Access",
    "AttentionProblem",
    "Chain",
    "Codes",
    "CustomProblem",
    "Format",
    "Gemm",
    "Image",
    "LoopNest",
    "Operand",
    "Patches",
    "Problem",
    "RecurrenceProblem",
    "RowNest",
    "ScanProblem",
    "ScatterProblem",
    "SearchProblem",
    "SequenceProblem",
    "Slot",
    "SortProblem",
    "Stencil",
    "Store",
    "Strided",
    "SuppressionProblem",
    "Weights",
    "Work",
    "accumulator",
    "extent_of",
]
