"""Gathers the files of a model's library."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlcc.plan.kernels import Plan
from mlcc.targets.backend import Emitted
from mlcc.targets.host.header import RUNTIME_FOLDER, header_source
from mlcc.targets.host.model_source import BaseModelSource
from mlcc.targets.toolchain.linking import assembly, data_symbol
from mlcc.targets.toolchain.sources import included_headers, read_files

WEIGHTS_FILE, WEIGHTS_ASSEMBLY = "src/weights.bin", "src/weights.S"
MOST_EMBEDDED_BYTES = 1 << 30  # Code must reach all of a library's data with 32-bit offsets.


def gather_files(
    name: str,
    target: str,
    plan: Plan,
    source: BaseModelSource[Any],
    kernels: Mapping[str, str],
    backend_folder: Path,
    entries: Mapping[str, Mapping[str, Any]],
) -> Emitted:
    """`kernels` has their source by path, and `backend_folder` has `include/` and `runtime/`."""
    source.weights.finish()
    headers = included_headers(kernels.values(), backend_folder / "include")
    files = {
        f"{name}.h": header_source(name, plan, target),
        "src/model.cpp": source.text(name, target),
        **kernels,
        **{f"src/include/{path}": text for path, text in headers.items()},
        **{f"src/{path}": text for path, text in runtime_sources(backend_folder).items()},
    }
    return Emitted(files, source.weights.bytes, entries, host_bytes=source.host_weights.bytes + plan.host_arena.bytes)


def weights_path(name: str, stored_bytes: int) -> str:
    """Where the weights belong in a build's folder: among the source that embeds them, or beside the library."""
    return WEIGHTS_FILE if stored_bytes <= MOST_EMBEDDED_BYTES else f"{name}.weights"


def weights_assembly(path: str, stored_bytes: int, digest: str, folder: str = ".") -> str:
    """`weights.S`, for the source of the target whose `folder` is somewhere in the build's."""
    is_embedded = path == WEIGHTS_FILE
    relative = posixpath.relpath(f"/{path}", f"/{folder}/src")
    values = {
        "mlcc_weights": f'.incbin "{relative}"' if is_embedded else f'.ascii "{digest}"',
        "mlcc_weights_bytes": f".quad {stored_bytes}",
        "mlcc_weights_file": ".byte " + ", ".join(map(str, b"\0" if is_embedded else os.fsencode(path) + b"\0")),
    }
    lines = [x for name, value in values.items() for x in (*data_symbol(name, '.rodata.mlcc_weights, "a"', 256), value)]
    return assembly(f"The weights, of digest {digest}.", lines)


def runtime_sources(backend_folder: Path) -> dict[str, str]:
    """The host code that is the same for every model, by its paths in a source folder."""
    patterns = "runtime/*.h", "runtime/*.cpp"
    return read_files(RUNTIME_FOLDER.parent, *patterns) | read_files(backend_folder, *patterns)
