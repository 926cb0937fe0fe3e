"""The small files that commands read and write beside a build: arrays, dependency lists and reports."""

from __future__ import annotations

import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mlcc.errors import InputError

_MAKE_DIRECTIVES = frozenset({"define", "undefine", "export", "unexport", "override", "private"})


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    try:
        if path.exists() and not path.is_file():  # Renaming over /dev/stdout or a pipe would destroy it.
            with path.open("wb") as stream:
                yield stream
            return
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(f".mlcc-{secrets.token_hex(6)}")
        try:
            with draft.open("xb") as stream:
                yield stream
            os.replace(draft, real)
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def check_distinct(output: Path | None, *inputs: Path | None) -> None:
    """Refuses to write a result over one of the files that it is made from."""
    if output and output.is_file() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"writing {output} would overwrite an input", hint="choose another name")


def write_text(path: Path, text: str) -> None:
    """Replaces `path` atomically."""
    with replacing(path) as stream:
        stream.write(text.encode(errors="surrogateescape"))


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of an .npz file, by their exact names. It never unpickles anything."""
    with opened_archive(path) as archive:
        return {
            entry.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(entry), allow_pickle=False)
            for entry in archive.infolist()
        }


@contextmanager
def opened_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """An .npz file. What goes wrong with reading it is explained."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, NotImplementedError) as error:
        raise InputError(
            f"{path} is not an .npz archive of numeric arrays",
            found=str(error),
            hint="numpy.savez(path, **{input_name: array})",
        ) from error


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Writes an .npz file. Unlike `numpy.savez` it takes any name, such as `file`, and records no time."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, np.asarray(array), allow_pickle=False)


def format_depfile(product: Path, sources: Sequence[Path]) -> str:
    """A rule for GNU Make. Each source also gets an empty rule, so that deleting one does not stop Make."""
    distinct = list(dict.fromkeys(sources))
    prerequisites = " ".join(_escaped(source, is_target=False) for source in distinct)
    empty_rules = "".join(f"{_escaped(source, is_target=True)}:\n" for source in distinct)
    return f"{_escaped(product, is_target=True)}: {prerequisites}\n{empty_rules}"


def _escaped(path: Path, *, is_target: bool) -> str:
    """Undoes, last step first, what Make does to a name: expanding variables, splitting the line, and globbing."""
    name = str(path)
    if "\n" in name or name.endswith("\\") or re.search(r"\(.+\)$", name):  # The last is a member of an archive.
        raise InputError(f"Make has no way to name {name!r}", hint="rename it, or leave out --depfile")

    if re.search(r"[*?\[\t]|^~", name):
        name = re.sub(r"[*?\[\\]", r"\\\g<0>", name)
        name = re.sub(r"^~", "[~]", name).replace("\t", "[[:blank:]]")

    # Backslashes are themselves, except before a character that they could quote.
    separators = " #:;" + ("%" if is_target else "|")
    name = re.sub(rf"(\\*)([{separators}])", r"\1\1\\\2", name)

    # Make looks for an assignment or a recipe before it expands, so these two hide inside a function.
    name = re.sub("[=;]", r"$(strip \g<0>)", name.replace("$", "$$"))

    if name in _MAKE_DIRECTIVES:
        return f"./{name}"
    return f"{name} " if name.endswith("&") else name  # `&:` would group targets.
