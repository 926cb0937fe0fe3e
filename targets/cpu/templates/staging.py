"""Evaluates an operand once, into scratch memory and in the layout that the micro-kernel reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.ir.ops import Tensor
from mlcc.ir.types import TensorType
from mlcc.problems import Store
from mlcc.targets.cpu.codegen.writer import KernelWriter
from mlcc.targets.cpu.templates.loop_nest import best_tiling

CYCLES_PER_VECTOR = 8  # Roughly, with its way to L2 and back.


def stage(writer: KernelWriter, lanes: int, shape: Sequence[Dim], element: Callable[..., sc.Scalar]) -> Tensor:
    """Adds a phase that stores `element(*index)` as a dense tensor, and returns that."""
    axes = ix.axes_of(shape, "staged")
    value = element(*axes)
    slot = writer.scratch(value.dtype, ix.product(shape))
    tiling = best_tiling((Store(slot, ix.flatten(axes, shape), value),), axes, lanes)
    writer.add_phase(f"Nest<Stage{slot}>", tiling.definition(writer.problem, f"Stage{slot}"))
    return Tensor(TensorType(value.dtype, tuple(shape)), lambda at: sc.load(value.dtype, slot, ix.flatten(at, shape)))
