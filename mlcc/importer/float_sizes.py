"""A size that the file computes in floats is computed in those same floats, by the host."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from mlcc.importer.exhaustive import SizeGrid
from mlcc.importer.intervals import interval_of_formula
from mlcc.importer.limits import MAX_EXTENT
from mlcc.importer.symbolic import NotSymbolic
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import HOST_PRIMITIVES
from mlcc.ir.evaluate import Evaluator

if TYPE_CHECKING:
    from mlcc.importer.lowering import Lowering

_LONGEST_FORMULA = 40  # Operations.


def name_float_size(b: Lowering, formula: sc.Scalar) -> ix.Dim:
    """A size for a whole number or a condition that follows from other sizes, or `NotSymbolic`."""
    parts = list(sc.walk(formula))
    if len(parts) > _LONGEST_FORMULA or not all(map(_suits_host, parts)):
        raise NotSymbolic

    grid = SizeGrid(formula)
    if grid.complete:
        values = grid.scalar(formula)
        low, high = int(values.min()), int(values.max())
    else:  # The interval is that of exact arithmetic, which rounding may just miss.
        low, high = map(int, interval_of_formula(formula))
        low, high = (low, high) if formula.dtype is DType.BOOL else (low - (low != 0), high + 1)
    if max(-low, high) > MAX_EXTENT:
        raise NotSymbolic
    return b.steps.let(b.site.tensors[0], formula, low, int(Evaluator().scalar(formula)), high)


def _suits_host(value: sc.Scalar) -> bool:
    match value:
        case sc.Literal():
            return math.isfinite(value.value)
        case sc.IndexValue() | sc.Holds():
            return all(map(ix.is_dim, value.indices))
        case sc.Call(name=name):  # A host traps where an integer is divided by 0.
            return name in HOST_PRIMITIVES and (value.dtype.is_float or name != "divide")
    return False
