"""The targets or the ranks of a build. Where there are several, each has a folder of its own source and description."""

from __future__ import annotations

import json
from pathlib import Path

from mlcc.errors import InputError
from mlcc.runtime.cpu import CPU_TARGETS


def member_folder(target: str) -> str:
    return f"targets/{target}"


def rank_folder(rank: int) -> str:
    return f"ranks/{rank}"


def find_ranks(location: Path) -> list[Path]:
    """What describes each rank of a sharded build. Nothing for any other, or if there is no manifest to say."""
    folder = location.parent if location.is_file() else location
    try:
        return [
            folder / rank_folder(n) for n in range(len(json.loads((folder / "manifest.json").read_bytes())["ranks"]))
        ]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def is_target(target: str, wanted: str | None) -> bool:
    """As the C interface has it: a target goes by its own name, and by `cpu` or `gpu`."""
    return not wanted or wanted.strip().lower() in (target, "cpu" if target in CPU_TARGETS else "gpu")


def find_members(location: Path, wanted: str | None = None) -> dict[str, Path]:
    """For each target that goes by that name, best first, what describes it. Nothing if there is no manifest to say."""
    folder = location.parent if location.is_file() else location
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if location != folder and location.name != manifest["library"]:
            return {}
        several = {x["target"]: folder / member_folder(x["target"]) for x in manifest.get("targets", ())}
        members = several or {manifest["target"]: location}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # Whatever opens it next says what is wrong.

    if not (found := {target: place for target, place in members.items() if is_target(target, wanted)}):
        raise InputError(f"{location} has no target {wanted!r}", needed=f"one of {', '.join(members)}")
    return found


def find_member(location: Path, wanted: str | None = None) -> Path:
    """The first of those."""
    return next(iter(find_members(location, wanted).values()), location)
