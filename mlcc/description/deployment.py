"""What a manifest says of a whole library: its targets, and what a machine needs to run it."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.description import Json
from mlcc.runtime.gpu import OLDEST_DRIVER
from mlcc.runtime.members import member_folder
from mlcc.targets.backend import Backend


def describe_targets(manifests: Sequence[Json]) -> Json:
    """Nothing for a library of one."""
    shown = "target", "precision", "launches", "memory"
    rows = [{**{key: x.get(key) for key in shown}, "folder": member_folder(x["target"])} for x in manifests]
    return {"targets": rows} if len(rows) > 1 else {}


def describe_needs(backends: Sequence[Backend], glibc: str, libraries: Sequence[str], files: Sequence[str]) -> Json:
    gpus = [backend.target for backend in backends if not backend.is_host]
    return {
        "machine": backends[0].machine,
        "glibc": glibc,
        "gpus": gpus,
        "driver": OLDEST_DRIVER if gpus else None,
        "cpus": [backend.target for backend in backends if backend.is_host],
        "libraries": list(libraries),
        "files": list(files),
    }
