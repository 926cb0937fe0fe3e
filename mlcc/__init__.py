"""mlcc compiles ONNX models into self-contained libraries, for NVIDIA GPUs and for CPUs.

Its functions are imported when first used, so that a program which only runs models never pays for the compiler.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlcc.api import compile, load, refit
    from mlcc.generation import generate
    from mlcc.quantiser.api import quantize
    from mlcc.training import Trainer, train

__all__ = ["Trainer", "compile", "generate", "load", "quantize", "refit", "train"]
__version__ = "0.1.0"

_HOMES = {
    "generate": "mlcc.generation",
    "quantize": "mlcc.quantiser.api",
    "train": "mlcc.training",
    "Trainer": "mlcc.training",
}


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "mlcc.api")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
