"""The pieces that generated C++ is put together from."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from mlcc.ir.types import DType

C_TYPES = {
    DType.BOOL: "bool",
    DType.FLOAT8_E4M3: "Float8E4M3",
    DType.FLOAT8_E5M2: "Float8E5M2",
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    **{dtype: f"{dtype}_t" for dtype in DType if dtype.is_integer},
}


def block(head: str, lines: Iterable[str], end: str = "") -> str:
    """`head { lines }`, indented."""
    body = "".join(textwrap.indent(line, "  ") + "\n" for line in lines)
    return f"{head} {{\n{body}}}{end}" if body else f"{head} {{}}{end}"


def struct(name: str, members: Iterable[str]) -> str:
    return block(f"struct {name}", members, ";")


def constants(values: Mapping[str, int | bool | str]) -> list[str]:
    """Members that state a template's knobs by name. Text is the name of another constant."""
    return [_constant(name, value) for name, value in values.items()]


def _constant(name: str, value: int | bool | str) -> str:
    if isinstance(value, bool):
        return f"static constexpr bool {name} = {str(value).lower()};"
    return f"static constexpr int {name} = {value};"


def braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def namespace(name: str, definitions: Iterable[str]) -> str:
    head = f"namespace {name}".rstrip()
    return "\n\n".join([f"{head} {{", *definitions, f"}}  // {head}"])
