"""Finds nvcc, and the CUDA runtime that belongs to it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from mlcc.errors import ToolchainError
from mlcc.targets.toolchain.tools import find_gxx, run_tool, scratch_folder

_OLDEST_CUDA = 13
_INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*'"


@dataclass(frozen=True)
class Toolchain:
    """The compilers, with the flags by which g++ finds the CUDA runtime that belongs to this nvcc."""

    nvcc: str
    gxx: str
    versions: str
    include_flags: tuple[str, ...]
    library_flags: tuple[str, ...]


def find_toolchain() -> Toolchain:
    """pip's nvcc, or else the one on PATH, and the g++ on PATH."""
    gxx = find_gxx()
    nvcc = _nvcc_from_pip() or shutil.which("nvcc")
    if nvcc is None:
        raise ToolchainError("nvcc was not found, in this Python environment or on PATH", hint=_INSTALL_NVCC)
    return _examine(os.path.abspath(nvcc), gxx)


def _nvcc_from_pip() -> str | None:
    try:
        path = str(metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc"))
    except metadata.PackageNotFoundError:
        return None
    return path if os.access(path, os.X_OK) else None


@cache
def _examine(nvcc: str, gxx: str) -> Toolchain:
    with scratch_folder({"empty.cu": ""}) as folder:
        version = run_tool([nvcc, "--version"], folder)
        release = re.search(r"release (\d+)\.\d+", version)
        if not release or int(release[1]) < _OLDEST_CUDA:
            found = release[0] if release else "no version"
            raise ToolchainError(f"{nvcc} is too old", found=found, needed=f"CUDA {_OLDEST_CUDA}", hint=_INSTALL_NVCC)

        # What is on PATH may be a link or a script, so nvcc itself is asked where its toolkit is.
        settings = run_tool([nvcc, "-ccbin", gxx, "--dryrun", "-E", "empty.cu"], folder)
        versions = version + run_tool([gxx, "--version"], folder)

    includes = re.findall(r'"-I([^"]+)"', settings)
    libraries = [path for path in re.findall(r'"-L([^"]+)"', settings) if not path.endswith("stubs")]
    for root in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        includes.append(f"{root}/include")
        libraries += [f"{root}/lib64", f"{root}/lib"]  # pip's nvcc names the first and has the second.
    return Toolchain(nvcc, gxx, versions, _folder_flags("-I", includes), _folder_flags("-L", libraries))


def _folder_flags(flag: str, folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(flag + os.path.realpath(folder) for folder in folders if os.path.isdir(folder)))
