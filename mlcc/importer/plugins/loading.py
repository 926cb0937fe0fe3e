"""Finds and runs plugins: those that are named, and those that are installed. A model can ask for neither."""

from __future__ import annotations

import runpy
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeAlias

from mlcc import plugin
from mlcc.errors import InputError, PluginError
from mlcc.importer.registry import operators, schema_of

Key: TypeAlias = tuple[str, str]  # A domain, and an operator's name in it.


@contextmanager
def blaming(source: str, doing: str) -> Iterator[None]:
    """Whatever goes wrong inside is the plugin's fault, at the last line that is not mlcc's."""
    try:
        yield
    except (Exception, SystemExit) as error:
        own = str(Path(plugin.__file__).parent)
        frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith((own, "<"))]
        frames = [x for x in frames if x.filename == source] or [x for x in frames if x.name != "blaming"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise PluginError(
            f"the plugin {source} failed {doing}", found=f"{type(error).__name__}: {error}{place}"
        ) from error


@dataclass(frozen=True)
class Definition:
    operator: plugin.Composite | plugin.Kernel
    source: str  # A file or a module.

    @property
    def title(self) -> str:
        return f"{self.operator.domain}.{self.operator.name}".lstrip(".")

    def call(self, role: str, function: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
        with blaming(self.source, f"in the {role} of {self.title}"):
            return function(*inputs, **attributes)


class Plugins:
    """The named ones run at once, and come first. Those that are installed run only once an operator is missing."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self._named = _definitions({str(path): _run_file(path) for path in paths})
        self.files = dict.fromkeys(paths)  # All that has been read.

    def find(self, domain: str, name: str) -> Definition | None:
        return self._named.get((domain, name)) or self._installed.get((domain, name))

    @cached_property
    def _installed(self) -> dict[Key, Definition]:
        modules = {}
        for entry in entry_points(group=plugin.ENTRY_POINTS):
            with blaming(entry.value, "to load"):
                loaded = entry.load()
                modules[entry.value] = {**vars(loaded), "": loaded}
        return _definitions(modules)


def _run_file(path: Path) -> Mapping[str, Any]:
    if not path.is_file():
        raise InputError(f"the plugin {path} is not a file", needed="a Python file")
    with blaming(str(path), "to load"):
        return runpy.run_path(str(path), run_name="mlcc_plugin")


def _definitions(modules: Mapping[str, Mapping[str, Any]]) -> dict[Key, Definition]:
    found: dict[Key, Definition] = {}
    for source, names in modules.items():
        own = [Definition(x, source) for x in names.values() if isinstance(x, plugin.Composite | plugin.Kernel)]
        if not own:
            raise PluginError(f"the plugin {source} defines no operator", needed="a global Composite or Kernel")
        for definition in own:
            key = definition.operator.domain, definition.operator.name
            if key in operators() or schema_of(*key, plugin.OPSET):
                raise PluginError(f"the plugin {source} redefines {definition.title}", hint="use a domain of your own")
            if (earlier := found.setdefault(key, definition)).operator is not definition.operator:
                raise PluginError(f"{definition.title} is defined twice", found=f"by {earlier.source} and {source}")
    return found
