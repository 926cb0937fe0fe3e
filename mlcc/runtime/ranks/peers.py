"""Fills a library's table of transport functions with MPI's."""

from __future__ import annotations

import atexit
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from mlcc.errors import DeviceError, ToolchainError
from mlcc.runtime import abi
from mlcc.runtime.gpu import count_gpus
from mlcc.runtime.ranks.environment import INSTALL_HINT, seconds_of_patience, share_patience

try:
    from mpi4py import MPI
    from mpi4py.util import pkl5
except (ImportError, RuntimeError) as error:
    raise ToolchainError("a sharded model needs MPI", found=str(error), hint=INSTALL_HINT) from error

Value = TypeVar("Value")

_MOST_BYTES = 1 << 30  # Of one call, since counts are C ints.


class Peers:
    """The other processes of `mpiexec`. It must outlive the model whose transport it is."""

    def __init__(self, *, is_emulated: bool) -> None:
        self._patience = seconds_of_patience(is_emulated)
        share_patience(self._patience)
        self._batches: deque[list[MPI.Request]] = deque()
        self._groups: dict[int, MPI.Comm] = {}
        atexit.register(self._leave)

        self._meet(MPI.COMM_WORLD)
        self._world = MPI.COMM_WORLD.Dup()
        host = self._world.Split_type(MPI.COMM_TYPE_SHARED)
        self.threads = max(len(os.sched_getaffinity(0)) // host.size, 1)  # The host's cores are shared out.
        gpus = 0 if is_emulated else count_gpus()
        self.transport = abi.Transport(
            None, self._world.rank, self._world.size, host.rank % gpus if gpus else -1,
            abi.FormGroup(_status(self._form_group)), abi.Start(_status(self._start)), abi.Test(_status(self._test)),
        )  # fmt: skip

    def gather(self, value: Value) -> list[Value]:
        """Every rank's."""
        self._meet(self._world)
        return pkl5.Intracomm(self._world).allgather(value)

    def _meet(self, ranks: MPI.Comm) -> None:
        """A barrier that gives up, for use before a call that would not."""
        self._batches.append([arrival := ranks.Ibarrier()])
        deadline = time.monotonic() + self._patience
        while not arrival.Test():
            if time.monotonic() > deadline:
                message = f"rank {ranks.rank} has waited for {self._patience:g} seconds, so another has died or hangs"
                raise DeviceError(message, hint="if that is only slow, raise MLCC_TIMEOUT")
            os.sched_yield()
        self._batches.pop()

    def _form_group(self, group: int, colour: int) -> None:
        self._groups[group] = self._world.Split(colour)

    def _start(self, messages: Any, count: int) -> None:
        self._batches.append(requests := [])
        for message in messages[:count]:
            for first in range(0, message.bytes, _MOST_BYTES):
                data = MPI.buffer.fromaddress(message.data + first, min(message.bytes - first, _MOST_BYTES))
                if message.verb == abi.Verb.SUM:
                    requests.append(self._groups[message.peer].Iallreduce(MPI.IN_PLACE, [data, _type(message.type)]))
                else:
                    post = self._world.Isend if message.verb == abi.Verb.SEND else self._world.Irecv
                    requests.append(post([data, MPI.BYTE], message.peer))

    def _test(self, done: Any) -> None:
        done[0] = MPI.Request.Testall(self._batches[0])
        if done[0]:
            self._batches.popleft()

    def _leave(self) -> None:
        """With an exchange unfinished, MPI's own farewell would wait for a rank that will not come."""
        if self._batches:
            sys.stderr.flush()
            MPI.COMM_WORLD.Abort(DeviceError.exit_code)


@cache
def _type(number: int) -> MPI.Datatype:
    return MPI.Datatype.fromcode(np.dtype(abi.TYPE_NAMES[number][0]).char)


def _status(function: Callable[..., None]) -> Callable[..., int]:
    """As C calls it. Ctrl-C is a failure too, since no exception can pass through the library."""

    def called(_: int, *arguments: Any) -> int:
        try:
            function(*arguments)
        except MPI.Exception as error:
            return error.Get_error_class()
        except KeyboardInterrupt:
            return MPI.ERR_OTHER
        return 0

    return called
