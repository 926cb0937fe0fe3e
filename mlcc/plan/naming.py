"""Names kernels for the people who read profiles."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlcc.ir import Node, ops
from mlcc.ir import scalar as sc
from mlcc.plan.groups import Group, Kind

_TELLING_PRIMITIVES = ("erf", "tanh", "sigmoid", "exp", "rsqrt", "maximum", "minimum", "where", "multiply", "add")


def kernel_name(group: Group, nodes: Sequence[Node]) -> str:
    """The anchor, then the most telling thing that each other node does: `conv3x3_maximum`."""
    others = (_word_for(node) for node in nodes if node is not group.anchor or group.kind is Kind.LOOP)
    words = list(dict.fromkeys(filter(None, (_word_for(group.anchor), *others))))
    return "_".join(words[:3]) or "copy"


def _word_for(node: Node) -> str:
    match node.op:
        case ops.Conv(windows=windows):
            kind = "depthwise" if node.op.groups > 1 and node.inputs[1].shape[-1] == 1 else "conv"
            return kind + "x".join(str(window.taps) for window in windows)
        case ops.Reduce(combine=combine) | ops.Pool(combine=combine):
            return f"{node.op.name.lower()}_{combine}"
        case ops.Elementwise(expression=expression):
            used = {scalar.name for scalar in sc.walk(expression) if isinstance(scalar, sc.Call)}
            return next((name for name in (*_TELLING_PRIMITIVES, *sorted(used)) if name in used), "")
        case ops.Custom(title=title):
            return "custom_" + re.sub(r"[^a-z0-9]", "", title.rpartition(".")[2].lower())
        case ops.View() | ops.Stored():
            return ""
    return node.op.name.lower()
