"""Has each target's backend emit and compile a model, links them, and completes the manifest with what came of that."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from mlcc.description import FORMAT, MANIFEST_FILE, Json
from mlcc.description.deployment import describe_members, describe_needs
from mlcc.errors import InputError
from mlcc.ir import index as ix
from mlcc.output_folder import files_in, replacing
from mlcc.plan.kernels import Port
from mlcc.runtime.members import member_folder, rank_folder
from mlcc.targets.backend import Backend, Emitted
from mlcc.targets.disk import write_files
from mlcc.targets.executable import Executable, Launch
from mlcc.targets.host.fleet import compile_front, front_files
from mlcc.targets.host.library import WEIGHTS_ASSEMBLY, WEIGHTS_FILE, weights_assembly, weights_path
from mlcc.targets.spelling import c_identifier
from mlcc.targets.toolchain.glibc import needed_glibc
from mlcc.targets.weights import WeightFile

_LONGEST_NAME = 200  # Bytes. File systems allow 255.


@dataclass(frozen=True)
class Member:
    """What a library has for one target or rank. `manifest["kernels"]`, if given, has an entry for each launch."""

    executable: Executable
    backend: Backend
    manifest: Json
    extra_files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    """All that is emitted for a library, other than its weights."""

    files: Mapping[str, str]  # By their paths in the build's folder.
    emitted: Sequence[Emitted]  # For each member.
    weights: Json  # Their file, their bytes and their digest.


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
    """`write_members` for one target."""
    return write_members(folder, name, [Member(executable, backend, manifest, extra_files or {})], link=link)


def write_members(folder: Path, name: str, members: Sequence[Member], *, link: bool = True) -> Json:
    """Replaces the build in `folder`, all at once, and returns its manifest. Targets go from best to worst.

    Without `link` there is no library and no need for a compiler: the folder serves only the emulator.
    """
    _check_name(name)
    with replacing(folder) as staging:
        with (staging / "weights").open("wb") as weights:
            sources = emit_members(name, members, weights)
        write_files(staging, sources.files)
        (staging / "weights").rename(staging / sources.weights["file"])

        emitted, library = _link(staging, name, members, sources) if link else (sources.emitted, {"library": None})
        manifests = [_completed(name, member, own) for member, own in zip(members, emitted, strict=True)]
        for member, place, manifest in zip(members, member_folders(members), manifests, strict=True):
            write_files(staging / place, member.extra_files)
            if len(members) > 1:
                write_files(staging / place, {MANIFEST_FILE: format_manifest(manifest)})

        shown = describe_members(manifests, member_folders(members), are_ranks=bool(members[0].executable.plan.rank))
        content = {**shown, "weights": sources.weights, **library}
        content["files"] = [*files_in(staging), MANIFEST_FILE]
        write_files(staging, {MANIFEST_FILE: format_manifest(content)})
    return content


def emit_members(name: str, members: Sequence[Member], weights_file: BinaryIO) -> Sources:
    """Streams the weights to their file. It runs no compiler."""
    weights, folders = WeightFile(weights_file), member_folders(members)
    emitted = [member.backend.emit(name, member.executable, weights) for member in members]
    targets = [member.backend.target for member in members]
    files = front_files(name, members[0].executable.plan, targets) if len(members) > 1 else {}
    for place, own in zip(folders, emitted, strict=True):
        files |= {Path(place, path).as_posix(): text for path, text in own.files.items()}

    digest = weights.finish(_code_digest(files))
    path = weights_path(name, weights.bytes)
    for place in (".", *folders):
        files[Path(place, WEIGHTS_ASSEMBLY).as_posix()] = weights_assembly(path, weights.bytes, digest, place)
    return Sources(files, emitted, {"file": path, "bytes": weights.bytes, "digest": digest})


def member_folders(members: Sequence[Member]) -> list[str]:
    """Where each one's source and description lie, in the build's folder."""
    if members[0].executable.plan.rank:
        return list(map(rank_folder, range(len(members))))
    return [member_folder(member.backend.target) for member in members] if len(members) > 1 else ["."]


def describe_library(name: str, executable: Executable, backend: Backend, manifest: Json) -> Json:
    """The manifest that `write_library` would write, less its files. The weights are packed, and thrown away."""
    with open(os.devnull, "wb") as weights:
        emitted = backend.emit(name, executable, WeightFile(weights))
    return _completed(name, Member(executable, backend, manifest), emitted)


def format_manifest(manifest: Json) -> str:
    return json.dumps(manifest, indent=1) + "\n"


def _code_digest(files: Mapping[str, str]) -> str:
    """Comments do not count, since they have the names of nodes."""
    code = {path: re.sub(r"^ *//.*\n", "", text, flags=re.MULTILINE) for path, text in files.items()}
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()


def _link(folder: Path, name: str, members: Sequence[Member], sources: Sources) -> tuple[Sequence[Emitted], Json]:
    """What the compilers said of each member's kernels, and what the manifest says of the library."""
    parts = zip(members, member_folders(members), sources.emitted, strict=True)
    emitted, unlinked = zip(*(member.backend.compile(folder / place, own) for member, place, own in parts), strict=True)
    whole = compile_front(folder / "src", unlinked) if len(members) > 1 else unlinked[0]
    library = folder / f"lib{name}.so"
    whole.gxx.link(whole.objects, library, c_identifier(name), folder / WEIGHTS_ASSEMBLY)

    beside = [] if sources.weights["file"] == WEIGHTS_FILE else [sources.weights["file"]]
    vendors = sorted({file for own in emitted for file in own.libraries.values()})
    needs = describe_needs([x.backend for x in members], needed_glibc(library), vendors, [library.name, *beside])
    return emitted, {"library": library.name, "library_sha256": checksum(library), "needs": needs}


def _check_name(name: str) -> None:
    if not name or "/" in name or not name.isprintable() or len(os.fsencode(name)) > _LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot be a model's name",
            needed=f"1 to {_LONGEST_NAME} printable characters, with no '/'",
            hint="choose one with --name",
        )


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _completed(name: str, member: Member, emitted: Emitted) -> Json:
    executable, backend, manifest = member.executable, member.backend, member.manifest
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
        "libraries": sorted(emitted.libraries),
        "memory": {
            "weights_bytes": emitted.weights_bytes,
            "arena_bytes": plan.arena.bytes,
            "peak_live_bytes": plan.arena.peak_live_bytes,
            "host_bytes": emitted.host_bytes,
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
