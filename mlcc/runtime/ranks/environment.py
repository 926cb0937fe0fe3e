"""What a process knows of the ranks before it touches MPI."""

from __future__ import annotations

import os

from mlcc.errors import InputError

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_TIMEOUT, _SECONDS, _EMULATED_SECONDS = "MLCC_TIMEOUT", 60, 1800  # The library has the same default.
INSTALL_HINT = "pip install 'mlcc[mpi]'"


def launched_rank() -> int | None:
    """This process's, if `mpiexec` started it."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), None)


def is_first_rank() -> bool:
    """The one that prints and writes files."""
    return not launched_rank()


def seconds_of_patience(is_emulated: bool) -> float:
    """How long one rank waits for another."""
    text = os.environ.get(_TIMEOUT) or str(_EMULATED_SECONDS if is_emulated else _SECONDS)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise InputError(f"{_TIMEOUT} is {text!r}", needed="seconds above 0")
    return float(text)


def share_patience(seconds: float) -> None:
    """With the library."""
    os.environ[_TIMEOUT] = f"{seconds:f}"
