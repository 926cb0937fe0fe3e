"""The measuring process. It takes jobs from one pipe, and sends their results down another as they come."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from mlcc.errors import MlccError
from mlcc.targets.backend import Backend


@dataclass(frozen=True)
class Greeting:
    """A job that starts the device, and answers with the card's name."""

    backend: Backend

    def run(self) -> Iterator[str]:
        yield self.backend.start_device()


def serve(jobs: Connection, results: Connection) -> None:
    """Each message is `(error, result)`. After an error the tuner replaces this process."""
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        while True:
            job = jobs.recv()
            try:
                for result in job.run():
                    results.send(("", result))
            except Exception as error:  # noqa: BLE001 (the tuner reports it)
                results.send((str(error) if isinstance(error, MlccError) else repr(error), None))


def _end_with_parent(parent: int) -> None:
    """A kernel that hangs must not hold the device after the tuner is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1]), writable=False), Connection(int(sys.argv[2]), readable=False))
