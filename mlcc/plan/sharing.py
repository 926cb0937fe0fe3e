"""Has a plan read its weights in the one layout that all of a backend's templates can, so another plan can too."""

from __future__ import annotations

from dataclasses import replace

from mlcc.plan.kernels import Kernel, Plan
from mlcc.problems import Gemm, Operand, Weights


def with_shared_weights(plan: Plan) -> Plan:
    """Quantised weights have only one layout as it is."""
    return replace(plan, steps=tuple(map(_sharing, plan.kernels)))


def _sharing(kernel: Kernel) -> Kernel:
    gemm = kernel.problem
    if not isinstance(gemm, Gemm) or gemm.windows or gemm.batch != 0 or gemm.matrix != 0:
        return kernel
    return replace(kernel, problem=replace(gemm, rights=tuple(map(_shared, gemm.rights))))


def _shared(right: Operand) -> Operand:
    return replace(right, layout=replace(right.layout, shared=True)) if isinstance(right.layout, Weights) else right
