"""Finds g++, and runs compilers."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from mlcc.errors import ToolchainError
from mlcc.targets.backend import Progress
from mlcc.targets.disk import check_space, needing_space, write_files

Result = TypeVar("Result")

_BYTES_PER_JOB = 700 << 20
# These would change the output without changing the cache's keys.
_IGNORED_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN", "LD_RUN_PATH")


def find_gxx(name: str = "g++", package: str = "g++  (or: sudo dnf install gcc-c++)") -> str:
    if (path := shutil.which(name)) is None:
        raise ToolchainError(f"{name} was not found", hint=f"sudo apt install {package}")
    return os.path.abspath(path)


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
