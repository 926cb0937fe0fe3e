"""Writes a compiled model's folder: the library, its header, the manifest and the readable source."""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlcc.errors import InputError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Plan, Port
from mlcc.targets.cuda import linker
from mlcc.targets.cuda.host import RUNTIME_FOLDER, ModelSource, NamedKernel, header_source, name_kernels
from mlcc.targets.cuda.megakernel.host import MegakernelSource, name_megakernel
from mlcc.targets.cuda.megakernel.tasks import Megakernel
from mlcc.targets.cuda.nvcc import CompiledKernel, compile_kernels, included_headers
from mlcc.targets.cuda.output_folder import MANIFEST, files_in, replacing
from mlcc.targets.cuda.spelling import c_identifier
from mlcc.targets.cuda.template import Launch, Variant
from mlcc.targets.cuda.toolchain import write_files
from mlcc.targets.cuda.weights import WeightWriter
from mlcc.targets.gpus import Target

FORMAT = 1
MOST_EMBEDDED_BYTES = 1 << 30  # Code must reach all of a library's data with 32-bit offsets.

_LONGEST_NAME = 200  # Bytes. File systems allow 255.


class SlowKernelWarning(UserWarning):
    """A kernel spills registers, or ptxas undid its pipelining. Its results are still right."""


def write_library(
    folder: Path,
    name: str,
    plan: Plan,
    launches: Sequence[Launch],
    target: Target,
    manifest: Mapping[str, object],
    *,
    megakernel: Megakernel | None = None,
    link: bool = True,
    extra_files: Mapping[str, bytes] | None = None,
) -> None:
    """Replaces the build in `folder`, all at once.

    `manifest["kernels"]`, if given, has an entry for each launch. Without `link` there is no library and no need for
    nvcc: the folder serves only the emulator. `extra_files` are replaced together with the rest. With a
    `megakernel`, the launches are its parts.
    """
    _check_name(name)
    kernels = name_kernels(launches)
    if megakernel:
        kernels = dict.fromkeys(kernels, name_megakernel(plan, launches, megakernel))
    distinct = list({kernel.symbol: kernel for kernel in kernels.values()}.values())

    def model_source(weights: WeightWriter) -> ModelSource:
        if megakernel:
            return MegakernelSource(plan, launches, megakernel, distinct[0], weights, target)
        return ModelSource(plan, launches, kernels, weights, target)

    with replacing(folder) as staging:
        weights_bytes = _write_source(staging, name, plan, model_source, distinct, target)
        compiled = _build(staging, name, distinct, target) if link else {}
        write_files(staging, extra_files or {})
        entries = _kernel_entries(manifest, launches, kernels, compiled)
        content = {"format": FORMAT, **_interface(name, plan, target), **manifest, "kernels": entries}
        content["library"] = f"lib{name}.so" if link else None
        if link:
            content["library_sha256"] = _checksum(staging / f"lib{name}.so")
        content["memory"] = _memory(manifest, plan, weights_bytes)
        content["files"] = [*files_in(staging), MANIFEST]
        write_files(staging, {MANIFEST: json.dumps(content, indent=1) + "\n"})
    _warn_of_slow_kernels(compiled)


def _check_name(name: str) -> None:
    if not name or "/" in name or not name.isprintable() or len(os.fsencode(name)) > _LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot be a model's name",
            needed=f"1 to {_LONGEST_NAME} printable characters, with no '/'",
            hint="choose one with --name",
        )


def _write_source(
    folder: Path,
    name: str,
    plan: Plan,
    model_source: Callable[[WeightWriter], ModelSource],
    kernels: Sequence[NamedKernel],
    target: Target,
) -> int:
    """Writes the header and `src/`, and returns the size of the weights."""
    weights_path = folder / "src" / linker.WEIGHTS_FILE
    weights_path.parent.mkdir()
    with weights_path.open("wb") as file:
        weights = WeightWriter(file)
        source = model_source(weights)
        digest = weights.finish()
    separate_file = f"{name}.weights" if weights.bytes > MOST_EMBEDDED_BYTES else None
    if separate_file:
        weights_path.rename(folder / separate_file)
    headers = included_headers(kernel.source for kernel in kernels)
    runtime = (path for path in RUNTIME_FOLDER.iterdir() if path.suffix in (".h", ".cpp"))
    files: dict[str, str | bytes] = {
        f"{name}.h": header_source(name, plan, target),
        "src/model.cpp": source.text(name, target, separate_file, digest),
        "src/weights.S": linker.weights_assembly(not separate_file, digest),
        **{kernel.path: kernel.source for kernel in kernels},
        **{f"src/include/{path}": text for path, text in headers.items()},
        **{f"src/runtime/{path.name}": path.read_bytes() for path in runtime},
    }
    write_files(folder, files)
    return weights.bytes


def _build(folder: Path, name: str, kernels: Sequence[NamedKernel], target: Target) -> dict[str, CompiledKernel]:
    """Writes the library, and returns what each symbol compiled to."""
    results = compile_kernels([kernel.source for kernel in kernels], target)
    compiled = {kernel.symbol: result for kernel, result in zip(kernels, results, strict=True)}
    write_files(folder / "src", {linker.image_path(symbol): result.image for symbol, result in compiled.items()})
    write_files(folder / "src", {"images.S": linker.images_assembly(list(compiled))})
    linker.link_library(folder / "src", folder / f"lib{name}.so", c_identifier(name))
    return compiled


def _warn_of_slow_kernels(compiled: Mapping[str, CompiledKernel]) -> None:
    for symbol, kernel in compiled.items():
        spills = [f"it spills {kernel.spill_bytes} bytes of registers"] if kernel.spill_bytes else []
        if faults := [*spills, *kernel.remarks]:
            warnings.warn(f"kernel {symbol} may be slow: {'; '.join(faults)}", SlowKernelWarning, stacklevel=3)


# ---- The manifest --------------------------------------------------------------------------------------------


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _interface(name: str, plan: Plan, target: Target) -> dict[str, object]:
    def tensor(port: Port) -> dict[str, object]:
        shape = [dim if isinstance(dim, int) else str(dim) for dim in port.type.shape]
        return {"name": port.name, "dtype": port.type.dtype.value, "shape": shape}

    return {
        "name": name,
        "prefix": c_identifier(name),
        "target": target.name,
        "inputs": [{**tensor(port), "optional": port.default is not None} for port in plan.inputs],
        "outputs": [tensor(port) for port in plan.outputs],
        "sizes": [{"name": one.name, "low": one.low, "usual": one.usual, "high": one.high} for one in plan.sizes],
    }


def _memory(manifest: Mapping[str, Any], plan: Plan, weights_bytes: int) -> dict[str, object]:
    arena = {"arena_bytes": plan.arena.bytes, "peak_live_bytes": plan.arena.peak_live_bytes}
    return {**manifest.get("memory", {}), "weights_bytes": weights_bytes, **arena}


def _kernel_entries(
    manifest: Mapping[str, Any],
    launches: Sequence[Launch],
    kernels: Mapping[str, NamedKernel],
    compiled: Mapping[str, CompiledKernel],
) -> list[dict[str, object]]:
    def facts(variant: Variant) -> dict[str, object]:
        kernel = kernels[variant.code.digest]
        result = compiled.get(kernel.symbol)
        return {
            "symbol": kernel.symbol,
            "source": kernel.path,
            "registers": result.registers if result else None,
            "spill_bytes": result.spill_bytes if result else None,
            "remarks": list(result.remarks) if result else [],
            "shared_bytes": variant.code.shared_bytes,
            "threads": variant.code.threads,
            "cluster": variant.code.cluster,
        }

    def entry(given: Mapping[str, object], launch: Launch) -> dict[str, object]:
        usual = {**given, **facts(launch.usual), "blocks": ix.concrete(launch.usual.code.blocks)}
        if len(launch.variants) == 1:
            return usual
        variants = [
            {"limit": one.limit, "template": one.schedule.template, "schedule": dict(one.schedule.knobs), **facts(one)}
            for one in launch.variants
        ]
        return {**usual, "work": str(launch.work), "variants": variants}

    given = manifest.get("kernels") or [{} for _ in launches]
    return [entry(*pair) for pair in zip(given, launches, strict=True)]
