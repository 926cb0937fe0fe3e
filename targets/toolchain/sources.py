"""Reads the C++ that ships with mlcc."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def read_files(folder: Path, *patterns: str) -> dict[str, str]:
    """The text of each file that matches, by its path within the folder."""
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def included_headers(sources: Iterable[str], include_folder: Path) -> dict[str, str]:
    """The text of each of mlcc's headers that the sources need, by its path in the include folder."""
    headers: dict[str, str] = {}
    pending = [("", source) for source in sources]
    while pending:
        folder, text = pending.pop()
        for included in _INCLUDE.findall(text):
            places = (posixpath.normpath(posixpath.join(folder, included)), included)
            path = next((place for place in places if place in headers or (include_folder / place).is_file()), None)
            if path and path not in headers:
                headers[path] = (include_folder / path).read_text(encoding="utf-8")
                pending.append((posixpath.dirname(path), headers[path]))
    return dict(sorted(headers.items()))
