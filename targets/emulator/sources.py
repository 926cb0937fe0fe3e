"""What the build reads out of source files: their kernels, their headers and the files that they embed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

MOST_THREADS = 1024

_INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^">]+)[">]', re.MULTILINE)
_INCBIN = re.compile(r'\.incbin\s+"([^"]+)"')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_SCOPE_OR_KERNEL = re.compile(
    r'\bnamespace\s+(?P<namespace>[\w:]+)\s*\{|[{}]|extern\s+"C"\s+__global__(?P<head>[^{;]+)(?=\{)'
)


@dataclass(frozen=True)
class KernelEntry:
    """An `extern "C" __global__` function."""

    symbol: str
    qualified_name: str
    most_threads: int


def find_kernels(source: str) -> list[KernelEntry]:
    """The kernels that `source` defines. Only a launch bound that is a plain number is read."""
    kernels = []
    scopes: list[str] = []
    for match in _SCOPE_OR_KERNEL.finditer(_COMMENT.sub("", source)):
        if head := match["head"]:
            symbol = next(name for name in re.findall(r"(\w+)\s*\(", head) if not name.startswith("__"))
            bound = re.search(r"__launch_bounds__\(\s*(\d+)\s*[,)]", head)
            qualified_name = "::".join(["", *filter(None, scopes), symbol])
            kernels.append(KernelEntry(symbol, qualified_name, int(bound[1]) if bound else MOST_THREADS))
        elif match[0] == "}":
            del scopes[-1:]
        else:
            scopes.append(match["namespace"] or "")
    return kernels


def with_headers(source: str, folder: Path, search_path: Sequence[Path]) -> list[str]:
    """`source`, which lies in `folder`, then the text of all that it includes but the system's headers."""
    seen: set[Path] = set()

    def visit(text: str, beside: Path) -> Iterator[str]:
        yield text
        for delimiter, name in _INCLUDE.findall(text):
            places = [beside, *search_path] if delimiter == '"' else search_path
            path = next(((place / name).resolve() for place in places if (place / name).is_file()), None)
            if path and path not in seen:
                seen.add(path)
                yield from visit(path.read_text(encoding="utf-8"), path.parent)

    return list(visit(source, folder))


def embedded_files(assembly: str) -> list[str]:
    """The paths that `assembly` embeds, each once."""
    return list(dict.fromkeys(_INCBIN.findall(assembly)))
