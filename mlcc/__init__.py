"""mlcc compiles ONNX models into self-contained libraries, for NVIDIA GPUs and for CPUs.

Its functions are imported when first used, so that a program which only runs models never pays for the compiler.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlcc.api import compile, load
    from mlcc.quantiser.api import quantize

__all__ = ["compile", "load", "quantize"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module("mlcc.quantiser.api" if name == "quantize" else "mlcc.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
