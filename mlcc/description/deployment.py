"""What a manifest says of a whole library: its targets, and what a machine needs to run it."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.description import Json
from mlcc.runtime.gpu import OLDEST_DRIVER
from mlcc.targets.backend import Backend


def describe_members(manifests: Sequence[Json], folders: Sequence[str], *, are_ranks: bool) -> Json:
    """The best target's manifest or the fullest rank's, with a summary of each if there are several."""
    shown = "target", "precision", "launches", "memory"
    rows = [{**{key: x.get(key) for key in shown}, "folder": at} for x, at in zip(manifests, folders, strict=True)]
    if not are_ranks:
        return {**manifests[0], "targets": rows} if len(rows) > 1 else manifests[0]
    return {**max(manifests, key=lambda x: x["memory"]["weights_bytes"] + x["memory"]["arena_bytes"]), "ranks": rows}


def describe_needs(backends: Sequence[Backend], glibc: str, libraries: Sequence[str], files: Sequence[str]) -> Json:
    backends = list(dict.fromkeys(backends))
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
