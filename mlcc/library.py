"""Has a backend emit and link a model, and completes the manifest with what came of that."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from mlcc.description import FORMAT, MANIFEST_FILE, Json
from mlcc.errors import InputError
from mlcc.ir import index as ix
from mlcc.output_folder import files_in, replacing
from mlcc.plan.kernels import Port
from mlcc.targets.backend import Backend, Emitted
from mlcc.targets.disk import write_files
from mlcc.targets.executable import Executable, Launch
from mlcc.targets.spelling import c_identifier

_LONGEST_NAME = 200  # Bytes. File systems allow 255.


def write_library(
    folder: Path,
    name: str,
    executable: Executable,
    backend: Backend,
    manifest: Json,
    *,
    link: bool = True,
    extra_files: Mapping[str, bytes] | None = None,
) -> Json:
    """Replaces the build in `folder`, all at once, and returns its manifest.

    `manifest["kernels"]`, if given, has an entry for each launch. Without `link` there is no library and no need for
    a compiler: the folder serves only the emulator. `extra_files` are replaced together with the rest.
    """
    _check_name(name)
    with replacing(folder) as staging:
        with (staging / "weights").open("wb") as weights:
            emitted = backend.emit(name, executable, weights)
        write_files(staging, {**emitted.files, **(extra_files or {})})
        (staging / "weights").rename(staging / emitted.weights_path)

        library: Json = {"library": None}
        if link:
            emitted = backend.link(staging, name, emitted)
            library = {"library": f"lib{name}.so", "library_sha256": _checksum(staging / f"lib{name}.so")}

        files = [*files_in(staging), MANIFEST_FILE]
        content = {**_completed(manifest, name, executable, backend, emitted), **library, "files": files}
        write_files(staging, {MANIFEST_FILE: json.dumps(content, indent=1) + "\n"})
    return content


def describe_library(name: str, executable: Executable, backend: Backend, manifest: Json) -> Json:
    """The manifest that `write_library` would write, less its files. The weights are packed, and thrown away."""
    with open(os.devnull, "wb") as weights:
        return _completed(manifest, name, executable, backend, backend.emit(name, executable, weights))


def _check_name(name: str) -> None:
    if not name or "/" in name or not name.isprintable() or len(os.fsencode(name)) > _LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot be a model's name",
            needed=f"1 to {_LONGEST_NAME} printable characters, with no '/'",
            hint="choose one with --name",
        )


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _completed(manifest: Json, name: str, executable: Executable, backend: Backend, emitted: Emitted) -> Json:
    plan = executable.plan
    entries = manifest.get("kernels") or [{} for _ in executable.launches]
    return {
        "format": FORMAT,
        "name": name,
        "prefix": c_identifier(name),
        "target": backend.target,
        "inputs": [{**_port(port), "optional": port.default is not None} for port in plan.inputs],
        "outputs": [_port(port) for port in plan.outputs],
        "sizes": [{"name": size.name, "low": size.low, "usual": size.usual, "high": size.high} for size in plan.sizes],
        **manifest,
        "kernels": [
            {**entry, **_launch(launch, emitted)} for entry, launch in zip(entries, executable.launches, strict=True)
        ],
        "memory": {
            "weights_bytes": emitted.weights_bytes,
            "arena_bytes": plan.arena.bytes,
            "peak_live_bytes": plan.arena.peak_live_bytes,
        },
    }


def _port(port: Port) -> Json:
    shape = [dim if isinstance(dim, int) else str(dim) for dim in port.type.shape]
    return {"name": port.name, "dtype": port.type.dtype.value, "shape": shape}


def _launch(launch: Launch, emitted: Emitted) -> Json:
    usual = {**emitted.kernels[launch.usual.code.digest], "blocks": ix.concrete(launch.usual.code.blocks)}
    if len(launch.variants) == 1:
        return usual
    variants = [
        {
            "limit": variant.limit,
            "template": variant.schedule.template,
            "schedule": dict(variant.schedule.knobs),
            **emitted.kernels[variant.code.digest],
        }
        for variant in launch.variants
    ]
    return {**usual, "work": str(launch.work), "variants": variants}
