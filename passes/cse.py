"""Common subexpression elimination, for constants too."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from mlcc.ir import Array, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir.graph import merged_origins
from mlcc.ir.replaceable import may_change
from mlcc.passes.common.constants import same_bits, sample

_LARGE_MATRIX = 1 << 16


def share_equal_nodes(graph: Graph) -> Graph:
    """Afterwards, no two nodes apply one operator to the same inputs, and no two constants are equal.

    A large matrix that is another's transpose, as tied embeddings are, is a view of the same memory.
    """
    graph = _share_transposes(graph)
    contents = _constant_keys(graph)
    classes: dict[Hashable, list[Node]] = {}
    first: dict[Node, Node] = {}
    twins: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        key = contents.get(node) or (node.op, node.dtype, *(first[operand] for operand in node.inputs))
        twins[node] = classes.setdefault(key, [])
        twins[node].append(node)
        first[node] = twins[node][0]
    if len(classes) == len(graph.nodes):
        return graph

    def share(rewriter: Rewriter, node: Node) -> Node | None:
        original = rewriter.original
        if first[original] is not original:
            return rewriter.copies[first[original]]
        if len(twins[original]) == 1:
            return None
        rewriter.origins = merged_origins(twins[original])
        return rewriter.add(node.op, *node.inputs, dtype=node.dtype)

    return rewrite(graph, share)


def _fingerprint(array: Array) -> Hashable:
    return array.dtype, array.shape, sample(array).tobytes()


def _constant_keys(graph: Graph) -> dict[Node, Hashable]:
    """Keys that are equal for equal constants. Only those that look alike are read in full."""
    alike: defaultdict[Hashable, list[tuple[Node, ops.Constant]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant):
            alike[_fingerprint(node.op.array)].append((node, node.op))
    shared = (group for group in alike.values() if len(group) > 1 and not may_change(group[0][1].array))
    keys: dict[Node, Hashable] = {node: node for group in alike.values() for node, _ in group}
    return keys | {node: op.digest for group in shared for node, op in group}


def _share_transposes(graph: Graph) -> Graph:
    seen: dict[Hashable, Array] = {}

    def share(rewriter: Rewriter, node: Node) -> Node | None:
        array = node.array
        if array is None or array.ndim != 2 or array.size < _LARGE_MATRIX or may_change(array):
            return None
        twin = seen.get(_fingerprint(array.T))
        if twin is None:
            seen.setdefault(_fingerprint(array), array)
            return None
        is_shared = twin.ctypes.data == array.ctypes.data
        return None if is_shared or not same_bits(twin.T, array) else rewriter.constant(twin.T)

    return rewrite(graph, share)
