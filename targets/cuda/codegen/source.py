"""The pieces that generated C++ is put together from."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping

from mlcc.ir.types import DType

C_TYPES = {
    DType.BOOL: "bool",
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


def method(signature: str, lines: Iterable[str]) -> str:
    return block(f"static DEVICE {signature}", lines)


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
    return "\n\n".join([f"namespace {name} {{", *definitions, f"}}  // namespace {name}"])


def entry_point(symbol: str, threads: int, resident: int, space: str, statement: str) -> str:
    """The `__global__` function, whose one parameter is `p`: the `Parameters` of the namespace `space`."""
    head = f'extern "C" __global__ __launch_bounds__({threads}, {resident})'
    return block(f"{head}\nvoid {symbol}(const __grid_constant__ {space}::Parameters p)", [statement])
