"""One of the ranks that `launcher` starts. It makes the calls that it is sent, until its connection closes."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Any

from mlcc.runtime.context import Context
from mlcc.runtime.model import Model
from mlcc.runtime.ranks.environment import launched_rank
from mlcc.runtime.ranks.remote import Call, Handle
from mlcc.runtime.state import State


class _Objects(dict[Handle, Any]):
    def answer(self, call: Call, rank: int) -> Any:
        if call.owner is None:
            libraries, *_ = call.arguments
            return self._kept(Model(libraries[rank], **call.keywords), Handle(Model, 0))

        found = getattr(self[call.owner], call.name)
        if not callable(found):
            return self._kept(found, Handle(State, call.owner)) if isinstance(found, State) else found
        result = found(*(self[x] if isinstance(x, Handle) else x for x in call.arguments), **call.keywords)
        return self._kept(result, Handle(Context, len(self))) if isinstance(result, Context) else result

    def _kept(self, value: object, handle: Handle) -> Handle:
        self[handle] = value
        return handle


def serve(address: str) -> None:
    rank, objects = launched_rank() or 0, _Objects()
    with Client(address) as connection, suppress(EOFError, ConnectionError):
        connection.send((rank, os.getpid()))
        while True:
            call = connection.recv()
            try:
                result = objects.answer(call, rank)
            except Exception as error:  # noqa: BLE001 (the caller raises it)
                connection.send(error)
            else:
                connection.send(None if rank else result)  # All have the same.


if __name__ == "__main__":
    serve(sys.argv[1])
