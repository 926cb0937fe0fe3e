"""Generates a library's C header."""

from __future__ import annotations

import string
from pathlib import Path

from mlcc.ir import TensorType
from mlcc.plan.kernels import Plan
from mlcc.targets.spelling import GENERATED_MARK, c_identifier, comment, quoted

RUNTIME_FOLDER = Path(__file__).with_name("runtime")


def header_source(name: str, plan: Plan, target: str) -> str:
    """It begins with a list of the model's tensors."""
    lines = comment(f"The C interface of the model {quoted(name)}, for {target}.")
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        for index, port in enumerate(ports):
            optional = "" if port.default is None else ", optional"
            lines.append(f"//   {role} {index}: {quoted(port.name)}, {port.type.dtype}[{_shape(port.type)}]{optional}")
    for index, tensor in enumerate(plan.state.tensors if plan.state else ()):
        lines.append(f"//   state {index}: {quoted(tensor.input)}, {tensor.local.dtype}[{_shape(tensor.type)}]")
    for size in plan.sizes:
        lines.append(f"//   dimension {quoted(size.name)}: {size.low} to {size.high}, usually {size.usual}")

    template = string.Template((RUNTIME_FOLDER / "library.h.in").read_text())
    types = (RUNTIME_FOLDER / "types.h").read_text()
    return f"{GENERATED_MARK}\n" + template.substitute(prefix=c_identifier(name), summary="\n".join(lines), types=types)


def _shape(tensor: TensorType) -> str:
    return ", ".join(str(dim) if isinstance(dim, int) else quoted(str(dim)) for dim in tensor.shape)
