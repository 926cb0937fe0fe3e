"""The `--keep-fp32` patterns that would cure the first kernel that goes wrong."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlcc.verify.kernels import KernelCheck


def patterns_to_keep(first: KernelCheck, checks: Sequence[KernelCheck]) -> list[str]:
    # Overflow is judged by the right values, so one run finds every tensor that has it.
    if first.overflows:
        return list(dict.fromkeys(name for check in checks if check.overflows for name in check.remedy))

    # Rounding errors add up and are amplified on the way, so all that comes before has to be kept too.
    before = [check for check in checks if check.launch <= first.launch and check.node.dtype.is_float]
    names = dict.fromkeys(name for check in before for name in check.kernel.origins)
    products = (check.kernel for check in checks if check.kernel.problem.multiply_adds())
    spared = {name for kernel in products for name in kernel.origins} - names.keys()
    return list(dict.fromkeys(_widest_pattern(name, spared) for name in names))


def _widest_pattern(name: str, spared: Collection[str]) -> str:
    """Exporters name nodes by their modules, so a few prefixes stand for thousands of names."""
    for separator in re.finditer(r"(?<=.)[/._]", name):
        prefix = name[: separator.end()]
        if not any(other.startswith(prefix) for other in spared):
            return glob.escape(prefix) + "*"
    return name
