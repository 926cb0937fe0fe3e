"""Finds OpenBLAS: in the `scipy-openblas32` wheel, or else in the system."""

from __future__ import annotations

import ctypes.util
import importlib.util
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mlcc.errors import ToolchainError

NAME = "blas"


@dataclass(frozen=True)
class OpenBlas:
    file: str
    prefix: str  # Of its symbols.
    folder: Path | None = None  # If the system's loader would not find it.

    @property
    def link_flags(self) -> tuple[str, ...]:
        """A copy beside the model's library comes first."""
        places = "$ORIGIN" if self.folder is None else f"$ORIGIN:{self.folder}"
        search = () if self.folder is None else (f"-L{self.folder}",)
        return *search, f"-l:{self.file}", "-Xlinker", f"-rpath={places}"


@cache
def find_openblas() -> OpenBlas:
    if (wheel := importlib.util.find_spec("scipy_openblas32")) and wheel.origin:
        return OpenBlas("libscipy_openblas.so", "scipy_", Path(wheel.origin).with_name("lib"))
    if file := ctypes.util.find_library("openblas"):
        return OpenBlas(file, "")
    raise ToolchainError("--library blas needs OpenBLAS", hint="pip install 'mlcc[blas]'")
