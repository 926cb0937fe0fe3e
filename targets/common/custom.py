"""Spells a plugin's code, and the call of it, for either backend."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from mlcc.errors import PluginError
from mlcc.ir import DType
from mlcc.ir.index import Index
from mlcc.ir.ops.custom import SourceFile
from mlcc.problems import CustomProblem
from mlcc.targets.common.emitter import spell_literal
from mlcc.targets.common.source import namespace
from mlcc.targets.spelling import c_string

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b.*$", re.MULTILINE)


class Embedded(NamedTuple):
    includes: str  # They cannot be inside a namespace.
    definitions: str


def embed(problem: CustomProblem, source: SourceFile | None, keyword: str) -> Embedded:
    """The plugin's file in a namespace, with its own name and lines for the compiler's messages."""
    if source is None:
        raise PluginError(f"{problem.name} has no kernel for this target", hint=f"give its Kernel a file as {keyword}=")
    includes = "".join(f"{line}\n" for line in _INCLUDE.findall(source.text))
    text = f"#line 1 {c_string(source.name)}\n{_INCLUDE.sub('', source.text)}"
    return Embedded(includes, namespace("plugin", [text]))


def call(problem: CustomProblem, spell: Callable[[Index], str]) -> str:
    """It comes after the plugin's file, so a `run` that does not fit is reported under that file's name."""
    buffers = [*(slot for slot, _ in problem.operands), problem.stores[0].buffer]
    numbers = (
        spell_literal(x, DType.FLOAT32) if isinstance(x, float) else spell(x) for x in problem.geometry.arguments
    )
    return f"plugin::run({', '.join([*(f'p.b{slot}' for slot in buffers), *numbers, 'int(block)'])});"
