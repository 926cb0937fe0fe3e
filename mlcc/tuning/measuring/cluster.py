"""Measures on a Dask cluster that has one worker for each GPU. Compiling stays on the tuner's machine."""

from __future__ import annotations

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from mlcc.errors import DeviceError, InputError, ToolchainError
from mlcc.targets.backend import Backend
from mlcc.tuning.measuring.descent import Optimum
from mlcc.tuning.measuring.refinement import Refinement
from mlcc.tuning.measuring.runner import LocalRunner
from mlcc.tuning.measuring.trials import Measurement, Trials

Answer = TypeVar("Answer")

PATIENCE_SECONDS = 15.0  # For the scheduler to answer, or for a cluster with no workers to gain one.

_START_A_WORKER = "CUDA_VISIBLE_DEVICES=0 dask worker ADDRESS --nthreads 1"
_creating = threading.Lock()


class ClusterRunner:
    """Dask gives the jobs of a lost worker to another. A candidate that crashes ends only a child of its worker."""

    def __init__(self, address: str, backend: Backend, *, emulated: bool = False, patience: float = PATIENCE_SECONDS):
        try:
            from distributed import Client
        except ImportError as error:
            raise ToolchainError("--cluster needs Dask", hint="pip install 'mlcc[cluster]'") from error

        self._address, self._patience = address, patience
        self._setup = backend, emulated
        self._last_worker_seen = time.monotonic()

        connect: Any = Client
        try:
            self._client = connect(address, timeout=patience, set_as_default=False)
        except (ValueError, TypeError) as error:
            raise InputError(f"{address!r} is not a Dask scheduler's address", needed="tcp://HOST:PORT") from error
        except OSError as error:
            raise DeviceError(f"no Dask scheduler answers at {address}", hint="start one: dask scheduler") from error

        try:
            self.slots = self._wait_for_workers()
            self._card = self._common_card()
        except BaseException:
            self.close()
            raise

    def card(self) -> str:
        if time.monotonic() > self._last_worker_seen + self._patience:
            self._count_workers()
        return self._card

    def measure(self, trials: Trials) -> Iterator[Measurement]:
        return iter(self._call(_measure, trials))

    def refine(self, refinement: Refinement) -> Optimum:
        return self._call(_refine, refinement)

    def close(self) -> None:
        self._client.close()

    def _common_card(self) -> str:
        cards = sorted(set(self._client.run(_card, *self._setup).values()))
        if len(cards) > 1:
            raise DeviceError("the cluster's GPUs differ, so their times would not compare", found=", ".join(cards))
        return str(cards[0])

    def _wait_for_workers(self) -> int:
        while not (count := self._count_workers()):
            time.sleep(0.2)
        return count

    def _count_workers(self) -> int:
        """It fails once there have been none for too long."""
        count = len(self._client.nthreads()) if self._client.status == "running" else 0
        if count:
            self._last_worker_seen = time.monotonic()
        elif time.monotonic() > self._last_worker_seen + self._patience or self._client.status == "closed":
            raise DeviceError(f"the cluster at {self._address} has no workers", hint=_START_A_WORKER)
        return count

    def _call(self, function: Callable[..., Answer], job: object) -> Answer:
        from distributed import CancelledError, KilledWorker

        try:
            self._count_workers()
            # As bytes, which Dask does not search for futures.
            future = self._client.submit(function, *self._setup, pickle.dumps(job), pure=False)
            while True:
                try:
                    answer: Answer = future.result(timeout=1)
                    return answer
                except TimeoutError:
                    self._count_workers()
        except (CancelledError, KilledWorker, OSError) as error:
            raise DeviceError(f"the cluster at {self._address} lost a job", found=str(error)) from error


# ---- On a worker ----


def _runner(backend: Backend, emulated: bool) -> LocalRunner:
    with _creating:
        return _shared_runner(backend, emulated)


@cache
def _shared_runner(backend: Backend, emulated: bool) -> LocalRunner:
    """The worker's threads take turns on it, so that they never time two things at once."""
    return LocalRunner(backend, emulated=emulated)


def _card(backend: Backend, emulated: bool) -> str:
    return _runner(backend, emulated).card()


def _measure(backend: Backend, emulated: bool, job: bytes) -> list[Measurement]:
    return list(_runner(backend, emulated).measure(pickle.loads(job)))


def _refine(backend: Backend, emulated: bool, job: bytes) -> Optimum:
    return _runner(backend, emulated).refine(pickle.loads(job))
