"""Assembles a kernel's source file around the definitions that its template wrote."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Mapping

from mlcc.ir.types import DType
from mlcc.plan.problems import Access, Problem
from mlcc.targets.cuda.template import SYMBOL

C_TYPES = {
    DType.BOOL: "bool",
    DType.FLOAT16: "Half",
    DType.BFLOAT16: "BFloat16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    **{dtype: f"{dtype}_t" for dtype in DType if dtype.is_integer},
}
_ENTRY = 'extern "C" __global__'


def block(head: str, lines: Iterable[str], end: str = "") -> str:
    """`head { lines }`, indented."""
    body = "".join(textwrap.indent(line, "  ") + "\n" for line in lines)
    return f"{head} {{\n{body}}}{end}" if body else f"{head} {{}}{end}"


def struct(name: str, members: Iterable[str]) -> str:
    return block(f"struct {name}", members, ";")


def method(signature: str, lines: Iterable[str]) -> str:
    return block(f"static DEVICE {signature}", lines)


def constants(values: Mapping[str, int | bool]) -> list[str]:
    """Members that state a template's knobs by name."""
    return [
        f"static constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"
        for name, value in values.items()
    ]


def _accuracy(problem: Problem) -> str:
    """The cheapest functions whose error the stored results cannot show."""
    written = [problem.slots[store.buffer].dtype for store in problem.stores]
    return "ExactMath" if problem.exact else "HalfMath" if all(one.is_half for one in written) else "FastMath"


def kernel_source(
    problem: Problem, header: str, definitions: Iterable[str], threads: int, *, resident: int = 1, maps: int = 0
) -> str:
    """The whole file. `definitions` must name a `Kernel` type that `launch_tile` can run.

    They can use `Parameters` (`maps`, buffers `b0`, ..., sizes `size0`, ...) and `math`. `resident` is how many blocks
    must fit on a multiprocessor, which caps the registers.
    """
    members = [f"ptx::TensorMap maps[{maps}];"] if maps else []
    for position, slot in enumerate(problem.slots):
        qualifier = "" if slot.access is Access.WRITE else "const "
        members.append(f"{qualifier}{C_TYPES[slot.dtype]}* b{position};  // {slot.access.value}")
    members.append("const char* prefetch;")
    members += [f"int size{position};" for position in range(len(problem.sizes))]
    space = f"{SYMBOL}_parts"
    parts = [
        f"#include <mlcc/{header}>",
        f"namespace {space} {{",
        f"using namespace mlcc;\nusing math = {_accuracy(problem)};",
        struct("Parameters", [*members, "int prefetch_bytes, overlaps_previous;"]),
        *definitions,
        f"}}  // namespace {space}",
        entry_point(threads, resident, f"{space}::Parameters", f"mlcc::launch_tile<{space}::Kernel>(p);"),
    ]
    return "\n\n".join(parts) + "\n"


def entry_point(threads: int, resident: int, parameters: str, statement: str) -> str:
    """The `__global__` function, whose one parameter is `p`."""
    head = f"{_ENTRY} __launch_bounds__({threads}, {resident})\nvoid {SYMBOL}(const __grid_constant__ {parameters} p)"
    return block(head, [statement])


def as_part(text: str) -> str:
    """A kernel's file for a megakernel: it has no entry point, and its tensor maps lie outside its `Parameters`."""
    return re.sub(r"ptx::TensorMap maps(\[\d+\])", r"const ptx::TensorMap (&maps)\1", text.partition(_ENTRY)[0])
