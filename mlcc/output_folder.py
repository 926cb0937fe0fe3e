"""Replaces a build in its folder, without ever leaving half of one or touching the user's own files.

The new build is first written in full to a hidden staging folder. If the output folder holds nothing but an earlier
build, the two are exchanged in one system call. Otherwise the files are renamed into it, the manifest last.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlcc.description import MANIFEST_FILE, RECIPE_FILE, TRACE_FILE
from mlcc.errors import InputError
from mlcc.targets.spelling import GENERATED_MARK

_MODEL_SOURCE = "src/model.cpp"
_STAGING_PREFIX = ".mlcc-staging-"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to build in. If the block succeeds, its files take the place of the build in `folder`."""
    place = Path(os.path.realpath(folder))
    try:
        if place.exists() and not place.is_dir():
            raise InputError(f"{folder} is not a folder", hint="choose another output folder with -o")

        whole = not place.exists() or _can_exchange(place)
        with _staging_folder(place.parent if whole else place) as staging:
            yield staging
            if not place.exists():
                staging.rename(place)
                return

            # The folder may have gained files during the build, so it is examined again.
            may_exchange = whole and _can_exchange(place) and _keeps_all_models(staging, place)
            if not may_exchange or not _exchange(staging, place):
                _move_files(staging, place)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error


def files_in(folder: Path) -> list[str]:
    """All that is in the folder, other than plain folders, as sorted relative paths."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


@contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    """It is locked while in use, which is how a later build knows one that a killed build left behind."""
    parent.mkdir(parents=True, exist_ok=True)
    for abandoned in parent.glob(f"{_STAGING_PREFIX}*/build"):
        with suppress(OSError), _locked(abandoned.parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(abandoned.parent)

    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as name, _locked(Path(name), fcntl.LOCK_SH):
        staging = Path(name) / "build"
        staging.mkdir()
        yield staging
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, mode)
        except OSError:
            if mode & fcntl.LOCK_NB:  # Some network file systems have no locks. Building there still works.
                raise
        yield
    finally:
        os.close(descriptor)


def _earlier_files(folder: Path) -> set[str]:
    """The files of the build that is in the folder now, as its manifest lists them."""
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        if {"format", "prefix", "kernels"} <= set(manifest):  # Other tools write manifests too.
            return {path for path in manifest["files"] if isinstance(path, str)}
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return set()


def _can_exchange(folder: Path) -> bool:
    if os.path.ismount(folder) or not os.access(folder.parent, os.W_OK) or Path.cwd().is_relative_to(folder):
        return False
    files = _earlier_files(folder)
    own = files | {parent.as_posix() for path in files for parent in Path(path).parents}
    return all(path.relative_to(folder).as_posix() in own and not path.is_symlink() for path in folder.rglob("*"))


def _keeps_all_models(staging: Path, folder: Path) -> bool:
    """False if the folder has the library of a model with another name, which someone may still be using."""
    return all((staging / path.name).exists() for path in folder.glob("lib*.so"))


def _exchange(staging: Path, folder: Path) -> bool:
    """False where the C library or the file system cannot do it."""
    shutil.copymode(folder, staging)
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(staging), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE) == 0)


def _move_files(staging: Path, folder: Path) -> None:
    earlier = _earlier_files(folder)
    files = sorted(files_in(staging), key=lambda path: (path == MANIFEST_FILE, path != _MODEL_SOURCE))
    for path in files:
        if os.path.lexists(folder / path) and not _is_replaceable(folder, path, earlier):
            raise InputError(
                f"{folder / path} is in the way, and mlcc did not write it",
                hint="move it, or choose another output folder with -o",
            )

    for path in files:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
    for path in files:
        os.replace(staging / path, folder / path)

    own_weights = {f"{path.removesuffix('.h')}.weights" for path in files if path.endswith(".h")}
    for path in earlier.difference(files):
        stale = folder / path
        is_inner = any(Path(os.path.realpath(stale)).is_relative_to(folder / inner) for inner in ("src", "targets"))
        if is_inner or path in (*own_weights, TRACE_FILE, RECIPE_FILE):
            with suppress(OSError):
                stale.unlink()


def _is_replaceable(folder: Path, path: str, earlier: Collection[str]) -> bool:
    """Besides what the manifest lists, that is what a build wrote whose manifest has since been lost."""
    if (folder / path).is_dir():
        return False
    if path in earlier or path.endswith((".so", ".weights")):
        return True
    is_header = "/" not in path and path.endswith(".h")
    return _is_generated(folder / (path if is_header else _MODEL_SOURCE))


def _is_generated(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(GENERATED_MARK)) == GENERATED_MARK.encode()
    return False
