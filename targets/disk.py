"""Writes files, and tells a full disk, which the user can cure, from a compiler's own failure."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlcc.errors import InputError

_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_COMPLAINTS = (*map(os.strerror, _ERROR_NUMBERS), str(signal.strsignal(signal.SIGXFSZ)))
_LEAST_FREE_BYTES = 1 << 20


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    for relative, content in files.items():
        path = folder / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def check_space(tool: str, printed: str, *folders: Path) -> None:
    """Raises `InputError` if a tool has run out of space: by its own words, or else by what is left in its folders."""
    places = [*folders, Path(tempfile.gettempdir())]
    for line in printed.splitlines():
        if any(complaint in line for complaint in _COMPLAINTS):
            raise _no_space(f"{tool} ran out of disk space", line.strip())

    for place in places:
        with suppress(OSError):
            if (free := shutil.disk_usage(place).free) < _LEAST_FREE_BYTES:
                raise _no_space(f"{tool} ran out of disk space", f"{free} bytes are free in {place}")


@contextmanager
def needing_space(purpose: str) -> Iterator[None]:
    """Does the same for this process's own writes."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ERROR_NUMBERS:
            raise
        raise _no_space(f"there is no disk space for {purpose}", str(error)) from error


def _no_space(message: str, evidence: str) -> InputError:
    return InputError(message, found=evidence, hint="free some, or move the output, TMPDIR or MLCC_CACHE_DIR elsewhere")
