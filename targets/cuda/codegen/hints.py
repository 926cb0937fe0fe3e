"""Spells out hints that pull what an expression will read into L2. They read no value, so they may precede the wait."""

from __future__ import annotations

from collections.abc import Collection

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.problems import Access
from mlcc.targets.cuda.codegen.emitter import Emitter


def write_prefetches(emitter: Emitter, root: sc.Scalar, known: Collection[Index], *, weights_only: bool) -> None:
    """One hint, at the first lane, for each load whose address follows from the `known` variables and the sizes."""
    first_lane = sc.substitute(root, ix.bind([emitter.lane], [0]))
    for node in sc.walk(first_lane):
        if not isinstance(node, sc.Load):
            continue
        wanted = not weights_only or emitter.problem.slots[node.buffer].access is Access.WEIGHT
        if wanted and all(isinstance(leaf, ix.Size) or leaf.expression in known for leaf in node.leaves):
            hint = f"ptx::prefetch_l2({emitter.address(node.buffer, node.offset)});"
            emitter.write(f"if ({emitter.conditions(node.mask)}) {hint}" if node.mask else hint)
