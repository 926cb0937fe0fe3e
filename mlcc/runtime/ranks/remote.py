"""Stands in for a model, a context or a state, of which each rank has its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self


class Handle(NamedTuple):
    kind: type
    key: Hashable


class Call(NamedTuple):
    """Of a method or a property. With no owner, it makes the model."""

    owner: Handle | None
    name: str
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


class Remote:
    """Each call goes to all the ranks, and has the first one's result. Arrays must be NumPy's."""

    def __init__(self, handle: Handle, send: Callable[[Call], Any], close: Callable[[], None] | None = None) -> None:
        self._handle, self._send, self._close = handle, send, close

    def __getattr__(self, name: str) -> Any:
        is_method = callable(getattr(self._handle.kind, name))
        return partial(self._call, name) if is_method else self._call(name)

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        sent = tuple(x._handle if isinstance(x, Remote) else x for x in arguments)
        result = self._send(Call(self._handle, name, sent, keywords))
        return Remote(result, self._send) if isinstance(result, Handle) else result

    def close(self) -> None:
        self._close() if self._close else self._call("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
