"""Gathers the files of a model's library."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlcc.plan.kernels import Plan
from mlcc.targets.backend import Emitted
from mlcc.targets.host.header import RUNTIME_FOLDER, header_source
from mlcc.targets.host.model_source import BaseModelSource
from mlcc.targets.toolchain.linking import WEIGHTS_FILE, weights_assembly
from mlcc.targets.toolchain.sources import included_headers, read_files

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
    """Ends the weights. `kernels` has their source by path, and `backend_folder` has `include/` and `runtime/`."""
    digest = source.weights.finish()
    separate_file = f"{name}.weights" if source.weights.bytes > MOST_EMBEDDED_BYTES else None
    headers = included_headers(kernels.values(), backend_folder / "include")
    files = {
        f"{name}.h": header_source(name, plan, target),
        "src/model.cpp": source.text(name, target, separate_file, digest),
        "src/weights.S": weights_assembly(not separate_file, digest),
        **kernels,
        **{f"src/include/{path}": text for path, text in headers.items()},
        **{f"src/{path}": text for path, text in runtime_sources(backend_folder).items()},
    }
    return Emitted(files, separate_file or f"src/{WEIGHTS_FILE}", source.weights.bytes, entries)


def runtime_sources(backend_folder: Path) -> dict[str, str]:
    """The host code that is the same for every model, by its paths in a source folder."""
    patterns = "runtime/*.h", "runtime/*.cpp"
    return read_files(RUNTIME_FOLDER.parent, *patterns) | read_files(backend_folder, *patterns)
