"""Where jobs run. The local runner keeps a measuring process, and replaces it when it crashes or hangs."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import Any, Protocol

from mlcc.errors import DeviceError
from mlcc.targets.backend import Backend
from mlcc.targets.measuring import Status
from mlcc.tuning.measuring.descent import Optimum
from mlcc.tuning.measuring.racing import Racing
from mlcc.tuning.measuring.refinement import Refinement
from mlcc.tuning.measuring.trials import Measurement, Trials
from mlcc.tuning.measuring.worker import Greeting

CANDIDATE_SECONDS = 3.0  # Besides a generous multiple of the time that is expected of it.

_SETUP_SECONDS = 120.0
_EXPECTED_LAUNCHES = 1000


class Runner(Protocol):
    """Any thread may call one. A `DeviceError` means that the job could not be done, through no candidate's fault."""

    @property
    def slots(self) -> int:
        """How many jobs it can run at once."""

    def card(self) -> str: ...

    def measure(self, trials: Trials) -> Iterator[Measurement]:
        """A measurement for each candidate, in order."""

    def refine(self, refinement: Refinement) -> Optimum: ...

    def close(self) -> None: ...


class _Process:
    def __init__(self) -> None:
        their_jobs, self._jobs = Pipe(duplex=False)
        self._results, their_results = Pipe(duplex=False)
        ends = their_jobs.fileno(), their_results.fileno()
        # Not multiprocessing's own: a cluster's workers are daemons, which it forbids to have children.
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "mlcc.tuning.measuring.worker", *map(str, ends)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            pass_fds=ends,
            start_new_session=True,  # Ctrl-C is for the tuner.
        )
        their_jobs.close()
        their_results.close()

    def send(self, job: object) -> None:
        try:
            self._jobs.send(job)
        except OSError as error:
            raise DeviceError(f"the measuring process ended with status {self._child.wait()}") from error

    def receive(self, seconds: float) -> Any:
        if not self._results.poll(seconds):
            raise DeviceError(f"it did not finish in {seconds:.3g} s")
        try:
            error, result = self._results.recv()
        except (EOFError, OSError) as cause:
            raise DeviceError(f"the measuring process ended with status {self._child.wait()}") from cause
        if error:
            raise DeviceError(error)
        return result

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()


class LocalRunner:
    """This machine's device or, if `emulated`, its emulator."""

    slots = 1

    def __init__(self, backend: Backend, *, emulated: bool = False, candidate_seconds: float | None = None) -> None:
        self._backend = backend
        self._candidate_seconds = candidate_seconds or (_SETUP_SECONDS if emulated else CANDIDATE_SECONDS)
        self._process: _Process | None = None
        self._turn = threading.RLock()
        self._card = "emulator" if emulated else ""
        self._closed = False

    def card(self) -> str:
        if not self._card:
            with self._turn:
                self._card = self._card or self._start(Greeting(self._backend), _SETUP_SECONDS)[1]
        return self._card

    def measure(self, trials: Trials) -> Iterator[Measurement]:
        seconds = self._candidate_seconds + _EXPECTED_LAUNCHES * trials.launch.time_us / 1e6
        with self._turn:
            while trials.codes:
                process, _ = self._start(trials, _SETUP_SECONDS)
                for _ in range(len(trials.codes)):
                    try:
                        measurement = process.receive(seconds)
                    except DeviceError as error:
                        if self._closed:
                            raise
                        measurement = Measurement(Status.FAILED, detail=str(error))
                    trials = trials.after(1)
                    if measurement.status is Status.FAILED:
                        self._discard()  # A fault leaves the device unusable in its process.
                    yield measurement
                    if measurement.status is Status.FAILED:
                        break

    def refine(self, refinement: Refinement) -> Optimum:
        with self._turn:
            optimum: Optimum = self._start(refinement, refinement.seconds + _SETUP_SECONDS)[1]
        return optimum

    def race(self, racing: Racing) -> list[float]:
        """Only here, since the libraries are files on this machine."""
        with self._turn:
            times: list[float] = self._start(racing, _SETUP_SECONDS)[1]
        return times

    def close(self) -> None:
        """Also ends the job that is running."""
        self._closed = True
        self._discard()

    def _start(self, job: object, seconds: float) -> tuple[_Process, Any]:
        """Sends a job, and waits for its first result."""
        if self._closed:
            raise DeviceError("the tuner has stopped")
        process = self._process = self._process or _Process()
        try:
            process.send(job)
            return process, process.receive(seconds)
        except DeviceError:
            self._discard()
            raise

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
