"""The objects of a library whose kernels are data: the machine code that nvcc made of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.toolchain.linking import Gxx, Unlinked, assembly, data_symbol


def image_path(symbol: str) -> str:
    return f"images/{symbol}.fatbin"


def images_assembly(symbols: Sequence[str]) -> str:
    """`images.S`: the fatbins, in the section where cuobjdump and the profilers look, and a table of them."""
    lines = ['.section .nv_fatbin, "a", %progbits']
    for symbol in symbols:
        lines += [".balign 8", f'.L{symbol}: .incbin "{image_path(symbol)}"']
    lines += data_symbol("mlcc_images", '.data.rel.ro, "aw"', 8)
    lines += [*(f".quad .L{symbol}" for symbol in symbols), ".quad 0"]
    return assembly("The kernels' machine code.", lines)


def compile_library(source_folder: Path) -> Unlinked:
    toolchain = find_toolchain()
    gxx = Gxx(toolchain.gxx, toolchain.versions, toolchain.include_flags, (*toolchain.library_flags, "-lcudart_static"))
    return Unlinked(gxx, [*gxx.compile_host_code(source_folder), gxx.assemble(source_folder / "images.S")])
