"""A bounded folder of build products, named by a digest of whatever decides their bytes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlcc.errors import ToolchainError

# A product used more recently than this may be about to be linked or loaded by another process.
IN_USE_SECONDS = 300


def digest(parts: Iterable[str | bytes]) -> str:
    """A name for the sequence, which no other way of splitting the same bytes shares."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:32]


@dataclass(frozen=True)
class Store:
    """Any number of processes may share one: a product appears under its name only once it is whole."""

    folder: Path
    most_bytes: int = 1 << 30

    def get(self, name: str, make: Callable[[Path], None]) -> Path:
        """The product `name`, which `make` first writes to the path that it is given if there is none yet."""
        path = self.folder / name
        try:
            os.utime(path)
        except (FileNotFoundError, NotADirectoryError):
            with self._scratch_folder() as scratch:
                make(Path(scratch) / name)
                os.replace(Path(scratch) / name, path)
        return path

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keeps other processes from repeating slow work that they all need."""
        with self._scratch_folder():
            descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Where there are no locks, the work is merely repeated.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def trim(self) -> None:
        """Deletes the least recently used products until the rest fit."""
        products = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    products.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        total = 0
        for used, size, name in sorted(products, reverse=True):
            total += size
            if total > self.most_bytes and used < time.time() - IN_USE_SECONDS:
                (self.folder / name).unlink(missing_ok=True)

    def _scratch_folder(self) -> tempfile.TemporaryDirectory[str]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            return tempfile.TemporaryDirectory(dir=self.folder)
        except OSError as error:
            raise ToolchainError(
                f"cannot write to the cache folder {self.folder}",
                found=str(error),
                hint="set MLCC_CACHE_DIR to a folder that you can write to",
            ) from error
