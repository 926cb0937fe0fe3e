"""A bounded folder of objects and libraries, named by a digest of whatever decides their bytes."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlcc.errors import ToolchainError
from mlcc.targets.disk import needing_space

# An entry used more recently than this may be about to be linked or loaded by another process.
IN_USE_SECONDS = 300
CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(parts: Iterable[str | bytes]) -> str:
    """A name for the sequence, which no other way of splitting the same bytes shares."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:32]


def _checksum(path: Path, length: int) -> bytes:
    """Of an entry's name and its first `length` bytes."""
    total = hashlib.sha256(path.name.encode())
    if length > 0:
        with path.open("rb") as file, mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as content:
            total.update(content)
    return total.digest()


def _is_sound(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            length = file.seek(-CHECKSUM_BYTES, os.SEEK_END)
            return file.read() == _checksum(path, length)
    except (OSError, ValueError):
        return False


@dataclass(frozen=True)
class ObjectCache:
    """Any number of processes may share one: an entry appears under its name only once it is whole.

    Each ends with a checksum, which linkers and loaders ignore. One that has been damaged is made again.
    """

    folder: Path
    most_bytes: int = 1 << 30

    def get(self, name: str, make: Callable[[Path], None]) -> Path:
        """The entry `name`, which `make` first writes to the path that it is given if there is no sound one."""
        path = self.folder / name
        if _is_sound(path):
            with contextlib.suppress(OSError):
                os.utime(path)
            return path

        with needing_space(f"the cache in {self.folder}"), self._scratch_folder() as scratch:
            draft = Path(scratch) / name
            make(draft)
            checksum = _checksum(draft, draft.stat().st_size)
            with draft.open("ab") as file:
                file.write(checksum)
            os.replace(draft, path)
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
        """Deletes the least recently used entries until the rest fit."""
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        total = 0
        for used, size, name in sorted(entries, reverse=True):
            total += size
            if total > self.most_bytes and used < time.time() - IN_USE_SECONDS:
                (self.folder / name).unlink(missing_ok=True)

    def _scratch_folder(self) -> tempfile.TemporaryDirectory[str]:
        try:
            with needing_space(f"the cache in {self.folder}"):
                self.folder.mkdir(parents=True, exist_ok=True)
                return tempfile.TemporaryDirectory(dir=self.folder)
        except OSError as error:
            raise ToolchainError(
                f"cannot write to the cache folder {self.folder}",
                found=str(error),
                hint="set MLCC_CACHE_DIR to a folder that you can write to",
            ) from error
