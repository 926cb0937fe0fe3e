"""Checks that the files in a build's folder are whole, and belong together.

The emulator builds from `src/` and never opens the library, so without this it would vouch for any library at all.
"""

from __future__ import annotations

import hashlib
import logging
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlcc.description import Json
from mlcc.errors import InputError
from mlcc.runtime.cpu import CPU_TARGETS
from mlcc.runtime.elf import symbol_prefix

log = logging.getLogger("mlcc")

_WEIGHTS, _WEIGHTS_ASSEMBLY = "src/weights.bin", "src/weights.S"
_DIGEST_BYTES = 64
_CHUNK_BYTES = 1 << 24
_RECOMPILE = "compile the model again"


def check_weights(folder: Path, manifest: Json) -> None:
    """Refuses a `src/weights.bin` of the wrong length, or from another build. A library checks a separate file."""
    path, digest = folder / _WEIGHTS, _weights_digest(folder)
    if not digest or not path.is_file():
        return  # Building for the emulator says what is missing.

    stored_bytes = manifest["weights"]["bytes"] if "weights" in manifest else manifest["memory"]["weights_bytes"]
    found, needed = path.stat().st_size, stored_bytes + _DIGEST_BYTES
    if found != needed:
        fault = "cut short" if found < needed else "too long"
        raise InputError(f"{path} is {fault}", found=f"{found} bytes", needed=f"{needed} bytes", hint=_RECOMPILE)

    with _mapped(path) as weights:
        if weights[-_DIGEST_BYTES:] != digest:
            raise InputError(f"{path} is damaged, or belongs to another build", hint=_RECOMPILE)


def check_library(folder: Path, manifest: Json) -> None:
    """Refuses a library that is damaged, or that was not made from the folder's source and weights."""
    if not manifest.get("library"):
        return  # The folder was written for the emulator alone.
    path = folder / manifest["library"]
    if not path.exists():
        log.warning("%s is missing, so only its source can be run", path)
        return

    if (prefix := symbol_prefix(path)) != manifest["prefix"]:
        raise _foreign(path, f"it holds the model {prefix!r}, and the manifest describes {manifest['prefix']!r}")

    with _mapped(path) as library:
        # An older manifest has no checksum, which leaves only the search for the library's parts.
        checksum = manifest.get("library_sha256")
        if checksum and hashlib.sha256(library).hexdigest() != checksum:
            raise _foreign(path, "its checksum is not the one in the manifest")
        code = _without_weights(library, path, folder)

    for description, part in _parts(folder, manifest):
        if part not in code:
            raise _foreign(path, f"it lacks {description}")


def _without_weights(library: mmap.mmap, path: Path, folder: Path) -> bytes:
    """The rest of a library, once its weights have proved to be the folder's."""
    digest = _weights_digest(folder)
    if not digest:
        return library[:]
    if (digest_start := library.find(digest)) < 0:
        raise _foreign(path, "it has other weights")
    if not (folder / _WEIGHTS).is_file():
        return library[:]

    end = digest_start + _DIGEST_BYTES
    start = end - (folder / _WEIGHTS).stat().st_size
    with (folder / _WEIGHTS).open("rb") as weights:
        for offset in range(start, end, _CHUNK_BYTES):
            if weights.read(_CHUNK_BYTES) != library[offset : min(offset + _CHUNK_BYTES, end)]:
                message = f"{folder / _WEIGHTS} differs from the weights in {path.name}, so one of them is damaged"
                raise InputError(message, hint=_RECOMPILE)
    return library[:start] + library[end:]


def _parts(folder: Path, manifest: Json) -> Iterator[tuple[str, bytes]]:
    """What the folder's own library holds word for word."""
    for port in (*manifest["inputs"], *manifest["outputs"]):
        yield f"the tensor {port['name']!r}", port["name"].encode(errors="surrogateescape")
    looked_up = () if manifest["target"] in CPU_TARGETS else manifest["kernels"]  # A CPU's are simply called.
    for symbol in dict.fromkeys(kernel["symbol"] for kernel in looked_up):
        yield f"the kernel {symbol}", symbol.encode()
    for name in manifest.get("files", ()):
        if name.endswith(".fatbin") and (folder / name).is_file():
            yield f"the machine code in {name}", (folder / name).read_bytes()


def _weights_digest(folder: Path) -> bytes | None:
    assembly = folder / _WEIGHTS_ASSEMBLY
    match = re.search(rb"digest ([0-9a-f]{64})", assembly.read_bytes()) if assembly.is_file() else None
    return match[1] if match else None


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _foreign(library: Path, evidence: str) -> InputError:
    return InputError(f"{library} is damaged, or belongs to another build", found=evidence, hint=_RECOMPILE)
