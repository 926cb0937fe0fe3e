"""Starts a model's ranks on this machine, with `mpiexec`. Their tensors go over MPI, and only calls come from here."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from mlcc.errors import DeviceError, InputError, ToolchainError
from mlcc.runtime.ranks.environment import INSTALL_HINT, seconds_of_patience
from mlcc.runtime.ranks.remote import Call, Remote

_START_SECONDS, _EXIT_SECONDS, _POLL_SECONDS = 60, 5, 0.2


def start_ranks(libraries: Sequence[Path], *, is_emulated: bool, **keywords: Any) -> Remote:
    """Each rank has a `Model` of its library, with those keywords. They end with the result, or with this process."""
    ranks = _Ranks(len(libraries), seconds_of_patience(is_emulated))
    try:
        return Remote(ranks.call(Call(None, "", (libraries,), keywords)), ranks.call, ranks.close)
    except BaseException:
        ranks.close()
        raise


class _Job:
    """The processes, which `mpiexec` starts outside our own group."""

    def __init__(self, count: int, address: str) -> None:
        if not (
            mpiexec := shutil.which(
                "mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
            )
        ):
            raise ToolchainError("a sharded model needs mpiexec, which was not found", hint=INSTALL_HINT)
        self._output = TemporaryFile()  # noqa: SIM115 (`end` closes it)
        self.process = subprocess.Popen(
            [mpiexec, "-n", str(count), sys.executable, "-m", "mlcc.runtime.ranks.server", address],
            stdin=subprocess.DEVNULL, stdout=self._output, stderr=subprocess.STDOUT, start_new_session=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )  # fmt: skip
        self.connections: dict[int, Connection] = {}
        self.pids: list[int] = []

    def output(self) -> str:
        self._output.seek(0)
        return " ".join(self._output.read()[-400:].decode(errors="replace").split())

    def kill(self) -> None:
        for pid in self.pids if self.process.poll() is None else ():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.terminate()
        self.process.wait()

    def end(self) -> None:
        for connection in self.connections.values():
            connection.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self.kill()
        self._output.close()


class _Ranks:
    def __init__(self, count: int, patience: float) -> None:
        self._patience, self._lock, self._failure = patience, threading.Lock(), ""
        with TemporaryDirectory(prefix="mlcc-") as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := str(Path(folder, "ranks")))  # Only this user can enter the folder.
            listener.listen(count)
            self._job = _Job(count, address)
            self.close = weakref.finalize(self, self._job.end)
            self._accept(listener, count)
        # A thread for each, so that one which hangs holds up no other's call.
        self._threads = {rank: futures.ThreadPoolExecutor(1) for rank in range(count)}

    def _accept(self, listener: socket.socket, count: int) -> None:
        job, deadline = self._job, time.monotonic() + _START_SECONDS
        listener.settimeout(_POLL_SECONDS)
        while len(job.pids) < count and job.process.poll() is None and time.monotonic() < deadline:
            with suppress(TimeoutError):
                connection = Connection(listener.accept()[0].detach())
                rank, pid = connection.recv()
                job.connections[rank] = connection
                job.pids.append(pid)
        if len(job.connections) < count:
            raise DeviceError(f"mpiexec did not start {count} ranks", found=job.output())

    def call(self, call: Call) -> Any:
        if self._failure or not self.close.alive:
            if call.name == "close":
                return None
            raise DeviceError(self._failure) if self._failure else InputError("the model has been closed")
        with self._lock:
            answers = {thread.submit(self._ask, rank, call): rank for rank, thread in self._threads.items()}
            results = self._collect(answers)
        if errors := [result for result in results if isinstance(result, Exception)]:
            raise errors[0]
        return results[0]

    def _ask(self, rank: int, call: Call) -> Any:
        self._job.connections[rank].send(call)
        return self._job.connections[rank].recv()

    def _collect(self, answers: dict[futures.Future[Any], int]) -> list[Any]:
        """Once one has answered, the others have only so long."""
        pending, timeout = set(answers), None
        while pending:
            done, pending = futures.wait(pending, timeout, futures.FIRST_COMPLETED)
            timeout = self._patience
            for answer in done:
                if isinstance(answer.exception(), EOFError | OSError):
                    self._fail(f"rank {answers[answer]} has died")
                if isinstance(answer.result(), DeviceError):
                    self._fail(str(answer.result()))
            if not done:
                self._fail(f"rank {min(map(answers.__getitem__, pending))} has not answered for {timeout:g} seconds")
        return [answer.result() for answer in answers]

    def _fail(self, message: str) -> None:
        self._failure = message
        self._job.kill()
        raise DeviceError(message)
