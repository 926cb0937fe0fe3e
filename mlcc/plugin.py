"""What a plugin imports, to give mlcc an operator of its own. Later releases keep all that is here working.

A plugin is a Python file with some `Composite`s or `Kernel`s among its globals. docs/plugins.md has the whole contract.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

__all__ = ["ENTRY_POINTS", "OPSET", "Composite", "Kernel", "Launch", "Size", "Tensor", "composite"]

ENTRY_POINTS = "mlcc.plugins"  # The group in which an installed package names its modules.
OPSET = 21  # That of the operators which a composite is stated in, unless it names another.

Size: TypeAlias = Any  # An int, or a formula of the sizes that vary at run time. Either has +, -, *, // and %.


class Tensor(NamedTuple):
    """What is known of a dense, row-major tensor when compiling."""

    dtype: DTypeLike
    shape: Sequence[Size]


class Launch(NamedTuple):
    """A kernel's `run` is called once for each of its `blocks`: on a GPU by all the `threads` of one."""

    blocks: Size
    arguments: Sequence[Size | float] = ()  # Each reaches `run` as an int or a float.
    threads: int = 128
    shared_bytes: int = 0


@dataclass(frozen=True)
class Composite:
    """An operator that is stated in terms of ONNX's. See `composite`."""

    domain: str
    name: str
    function: Callable[..., Any]
    opset: int = OPSET


@dataclass(frozen=True)
class Kernel:
    """An operator of one result, with code of its own. Each function takes the inputs, and the attributes by name."""

    domain: str
    name: str
    _: KW_ONLY
    shape: Callable[..., Tensor]  # From `Tensor`s.
    launch: Callable[..., Launch]  # Likewise.
    reference: Callable[..., np.ndarray[Any, Any]]  # From arrays. `mlcc verify` holds the code to it.
    cuda: Path | None = None
    cpp: Path | None = None


def composite(domain: str, name: str, *, opset: int = OPSET) -> Callable[[Callable[..., Any]], Composite]:
    """Decorates a function of `op`, the node's inputs, and its attributes by name. It returns one tensor, or several.

    `op.Tanh(x)` and the like are ONNX's operators. Tensors have arithmetic, comparisons and `@`, with each other and
    with numbers.
    """
    return lambda function: Composite(domain, name, function, opset)
