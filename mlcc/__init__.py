"""mlcc compiles ONNX models into self-contained CUDA libraries.

`compile` and `load` are imported when first used, so that a program which only runs models never pays for the compiler.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlcc.api import compile, load

__all__ = ["compile", "load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name in __all__:
        from mlcc import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
