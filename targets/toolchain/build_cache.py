"""Compiler outputs, stored under a digest of all that went into them.

Processes share it without locks: an entry appears by a rename, and one that vanishes or is damaged is built again.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mlcc.cache import cache_folder

MOST_BYTES = 512 << 20

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    return cache_folder() / "kernels"


def cached(ingredients: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or once returned for the same ingredients, which must be JSON data."""
    path = _folder() / hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            with suppress(OSError):
                os.utime(path)
            return content

    content = build()
    with suppress(OSError):  # A cache that is full or read-only only makes the next build slower.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix="partial-", delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        os.replace(file.name, path)
    return content


def trim() -> None:
    """Drops the entries that were used longest ago, until the rest fit in `MOST_BYTES`."""
    entries = []
    with suppress(OSError):
        for path in _folder().iterdir():
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))

    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > MOST_BYTES:
            with suppress(OSError):
                path.unlink()
