"""Runs work in processes of its own, so that a crash or a hang costs one step, and other work can be paused."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[1]
Result = TypeVar("Result")

_MOST_REASON_CHARACTERS = 400
_SECONDS_TO_DIE = 5


class JobFailed(Exception):
    """Its process ended with an error."""

    def __init__(self, reason: str, status: int | None = None) -> None:
        super().__init__(reason)
        self.status = status


class OutOfTime(JobFailed):
    """It was stopped at its deadline, or never started."""


class Jobs:
    """Processes that are paused and ended together. Threads may start them. Deadlines are in `time.monotonic()`."""

    def __init__(self, log: Path, environment: Mapping[str, str] | None = None) -> None:
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._environment = {**os.environ, "PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", **(environment or {})}
        self._log = log
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def call(self, title: str, function: Callable[[], Result], deadline: float, niceness: int = 0) -> Result:
        """The result of a function that can be pickled."""
        with tempfile.TemporaryDirectory() as folder:
            exchange = Path(folder, "exchange")
            exchange.write_bytes(pickle.dumps(function))
            self.run(title, ["nice", f"-n{niceness}", sys.executable, "-m", __name__, str(exchange)], deadline)
            result: Result = pickle.loads(exchange.read_bytes())
            return result

    def run(self, title: str, command: Sequence[str], deadline: float) -> None:
        """Runs a command to its end, and adds what it printed to the log."""
        with tempfile.TemporaryFile() as output:
            with self._lock:
                if self._closed or time.monotonic() >= deadline:
                    raise OutOfTime("no time was left")
                process = subprocess.Popen(
                    command, cwd=ROOT, env=self._environment, process_group=0,
                    stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                )  # fmt: skip
                self._running.add(process)

            started = time.monotonic()
            status = self._finish(process, deadline)
            output.seek(0)
            printed = output.read().decode(errors="replace")

        with self._log.open("a", encoding="utf-8") as log:
            log.write(f"==== {title}: status {status} after {time.monotonic() - started:.0f} s\n{printed}")

        if status is None:
            raise OutOfTime("stopped at its time limit")
        if status:
            raise JobFailed(f"status {status}: {printed.strip()[-_MOST_REASON_CHARACTERS:]}", status)

    def _finish(self, process: subprocess.Popen[bytes], deadline: float) -> int | None:
        """Its status, or None if it ran out of time. Afterwards, none of its children is left to use the GPU."""
        try:
            return process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return None
        finally:
            _signal(process, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_DIE)
            with self._lock:
                self._running.remove(process)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile no job runs or starts: launching a 70 µs graph back to back needs a free core."""
        with self._lock:
            for process in self._running:
                _signal(process, signal.SIGSTOP)
            try:
                yield
            finally:
                for process in self._running:
                    _signal(process, signal.SIGCONT)

    def close(self) -> None:
        """Ends every job, and refuses new ones."""
        with self._lock:
            self._closed = True
            for process in self._running:
                _signal(process, signal.SIGKILL)


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    """Reaches the process and its children, such as nvcc."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, number)


if __name__ == "__main__":
    exchange_file = Path(sys.argv[1])
    exchange_file.write_bytes(pickle.dumps(pickle.loads(exchange_file.read_bytes())()))
