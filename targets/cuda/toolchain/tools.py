"""Finds nvcc and g++, and runs them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from mlcc.errors import ToolchainError
from mlcc.targets.backend import Progress
from mlcc.targets.disk import check_space, needing_space, write_files

Result = TypeVar("Result")

_OLDEST_CUDA = 13
_INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*'"
_BYTES_PER_JOB = 700 << 20
# These would change the output without changing the cache's keys.
_IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "LD_RUN_PATH")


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
    gxx = shutil.which("g++")
    if gxx is None:
        raise ToolchainError("g++ was not found", hint="sudo apt install g++  (or: sudo dnf install gcc-c++)")
    nvcc = _nvcc_from_pip() or shutil.which("nvcc")
    if nvcc is None:
        raise ToolchainError("nvcc was not found, in this Python environment or on PATH", hint=_INSTALL_NVCC)
    return _examine(os.path.abspath(nvcc), os.path.abspath(gxx))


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


@contextmanager
def scratch_folder(files: Mapping[str, str]) -> Iterator[Path]:
    """A temporary folder that holds these files. Tools run inside it, so that no path reaches their output."""
    with needing_space("temporary files"), tempfile.TemporaryDirectory(prefix="mlcc-") as name:
        write_files(Path(name), files)
        yield Path(name)


def run_tool(command: Sequence[str], folder: Path, doing: str = "") -> str:
    """Runs a command in `folder`, and returns what it printed."""
    environment = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    tool = Path(command[0]).name
    try:
        finished = subprocess.run(
            command,
            cwd=folder,
            env=environment | {"LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise ToolchainError(f"{command[0]} could not be run: {error.strerror}") from error

    if finished.returncode:
        check_space(tool, finished.stdout, folder)
        lines = finished.stdout.strip().splitlines()[:30] or [f"exit status {finished.returncode}"]
        raise ToolchainError(f"{tool} failed {doing}".rstrip(), found="\n          ".join(lines))
    return finished.stdout


def in_parallel(jobs: Sequence[Callable[[], Result]], progress: Progress | None = None) -> list[Result]:
    """The jobs' results, in order. They run on as many cores as there is memory for, and stop at the first failure."""
    pool = ThreadPoolExecutor(worker_count())
    try:
        futures = [pool.submit(job) for job in jobs]
        for done, future in enumerate(as_completed(futures), start=1):
            future.result()
            if progress:
                progress(done, len(jobs))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def worker_count() -> int:
    """How many compilers can run at once."""
    cores = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if os.access(container_limit, os.R_OK) and (limit := container_limit.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    return max(1, min(cores, memory // _BYTES_PER_JOB))
