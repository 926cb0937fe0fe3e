"""Reads a build's description back from its folder, and keeps measured times beside it."""

from __future__ import annotations

import hashlib
import json
import logging
import lzma
from collections.abc import Sequence
from pathlib import Path

from mlcc.description import FORMAT, MANIFEST_FILE, PROFILE_FILE, TRACE_FILE, Json
from mlcc.errors import InputError
from mlcc.files import write_text

log = logging.getLogger("mlcc")

_KEYS = {"name", "target", "precision", "flags", "inputs", "outputs", "passes", "kernels", "launches", "memory"}
_RECOMPILE = "compile the model again"


def build_folder(location: Path) -> Path:
    """The folder that `location` is, or whose library it is."""
    return location.parent if location.suffix == ".so" and location.is_file() else location


def read_manifest(location: Path) -> Json:
    """The manifest as the compiler wrote it."""
    folder = build_folder(location)
    path = folder / MANIFEST_FILE
    if not path.is_file():
        raise InputError(
            f"{folder} is not a folder that mlcc compiled into" if folder.exists() else f"{folder} does not exist",
            needed=f"a folder with {MANIFEST_FILE}",
            hint="mlcc compile MODEL.onnx -o DIR",
        )
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged", found=str(error), hint=_RECOMPILE) from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT or _KEYS - manifest.keys():
        raise InputError(f"{path} is not a manifest of format {FORMAT}", hint=_RECOMPILE)
    if location != folder and location.name != manifest.get("library"):
        raise InputError(
            f"{path} describes another library than {location.name}", hint="give each model its own folder"
        )
    return manifest


def read_trace(folder: Path) -> Json:
    """The trace that the compiler left beside the manifest."""
    path = folder / TRACE_FILE
    try:
        return dict(json.loads(lzma.decompress(path.read_bytes())))
    except (FileNotFoundError, lzma.LZMAError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged", hint=_RECOMPILE) from error


def write_profile(folder: Path, manifest: Json, device: str, times_us: Sequence[float]) -> None:
    """Stores one measured time for each kernel, tied to this very manifest."""
    profile = {"format": FORMAT, "manifest": _digest(manifest), "device": device, "times_us": list(times_us)}
    write_text(folder / PROFILE_FILE, json.dumps(profile, indent=2) + "\n")


def with_profile(folder: Path, manifest: Json) -> Json:
    """The manifest with the times that `mlcc bench --profile` stored, if those are of this build."""
    path = folder / PROFILE_FILE
    if not path.exists():
        return manifest
    try:
        profile = json.loads(path.read_bytes())
        if profile["manifest"] == _digest(manifest):
            return with_times(manifest, profile["device"], profile["times_us"])
    except (ValueError, KeyError, TypeError):
        pass
    log.warning("%s is not a profile of this build; `mlcc bench --profile` measures it again", path)
    return manifest


def with_times(manifest: Json, device: str, times_us: Sequence[float]) -> Json:
    """The manifest with each kernel's time replaced by a measurement."""
    kernels = [
        {**kernel, "time_us": round(float(time), 3), "time_source": "measured"}
        for kernel, time in zip(manifest["kernels"], times_us, strict=True)
    ]
    return {**manifest, "kernels": kernels, "measured_on": device}


def _digest(manifest: Json) -> str:
    """New weights change the library's checksum, but no time."""
    timed = {key: value for key, value in manifest.items() if key not in ("library_sha256", "weights")}
    return hashlib.sha256(json.dumps(timed, sort_keys=True).encode()).hexdigest()
