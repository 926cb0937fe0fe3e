"""Mixed precision: chooses which float32 tensors are stored in a half type.

Half types only store, and kernels compute in float32. So no formula changes, and a conversion is needed only where
a product reads a value that has to stay wide.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from mlcc.errors import InputError
from mlcc.ir import Array, DType, Graph, Node, Rewriter, ops, rewrite
from mlcc.ir import scalar as sc
from mlcc.ir.residency import keep
from mlcc.options import Precision
from mlcc.passes.common import views
from mlcc.passes.common.algebra import quantises
from mlcc.passes.common.formulas import before_widening
from mlcc.passes.common.products import PRODUCTS, matrix_operands, multiplies_codes
from mlcc.passes.common.ranges import huge_nodes, largest_constant, largest_finite
from mlcc.passes.common.sensitivity import find_sensitivity

HALF_TYPES = {Precision.FP16: DType.FLOAT16, Precision.BF16: DType.BFLOAT16}
_LARGE_TABLE = 1 << 20
_MOVERS = (ops.View, ops.Concat, ops.Gather)


@dataclass(frozen=True)
class Excerpt:
    """Says that a graph was cut out of a larger one, to be costed. These ports are activations there."""

    inputs: frozenset[Node] = frozenset()
    outputs: frozenset[Node] = frozenset()


def check_patterns(graph: Graph, patterns: Sequence[str]) -> None:
    """Raises `InputError` for a pattern that names no node."""
    names = list(dict.fromkeys(origin for node in graph.nodes for origin in node.origins))
    for pattern in patterns:
        if not _matches(names, [pattern]):
            raise InputError(
                f"--keep-fp32 {pattern!r} matches no node",
                found=f"nodes named like {', '.join(map(repr, names[-3:]))}" if names else "no named nodes",
                needed="a part of an ONNX node's name, or a shell-style pattern for the whole of it",
                hint="mlcc inspect MODEL.onnx --ir, which lists the names",
            )


def _matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(pattern in name or fnmatchcase(name, pattern) for name in names for pattern in patterns)


def kept_from_the_start(graph: Graph, patterns: Sequence[str]) -> set[Node]:
    """The kept nodes with no rounding before them. Only for those are strict products worth their time."""
    kept = {node for node in graph.nodes if _matches(node.origins, patterns)}
    unrounded: set[Node] = set()
    for node in graph.nodes:
        rounds = node.dtype.is_half or (isinstance(node.op, PRODUCTS) and node not in kept)
        if not rounds and unrounded.issuperset(node.inputs):
            unrounded.add(node)
    return kept & unrounded


def mix_precision(graph: Graph, half: DType, keep_fp32: Sequence[str] = (), excerpt: Excerpt | None = None) -> Graph:
    """Afterwards, products multiply `half` operands, and the activations between them are stored as `half`.

    These stay float32: the graph's inputs and outputs, small constants, statistics, values that may be huge, and
    whatever has not yet met a product. So do sensitive values, such as positions and angles, and with their operands
    the nodes that match `keep_fp32`. A graph whose products already have half operands is left as it is.

    An `excerpt` gets the types that it has in the whole graph. Its matrices are not converted, but become zeros.
    """
    if any(operand.dtype.is_half for node in graph.nodes for operand in matrix_operands(node)):
        return graph
    return rewrite(graph, _Narrower(graph, half, keep_fp32, excerpt).retype)


def only_rounded(graph: Graph, caches: Iterable[Node], keep_fp32: Sequence[str]) -> set[Node]:
    """Those of the float32 tensors whose values are at most moved or scaled, on their way into half products."""
    if any(operand.dtype.is_half for node in graph.nodes for operand in matrix_operands(node)):
        return set()
    wide, huge = find_sensitivity(graph).wide, huge_nodes(graph)
    rounded: set[Node] = set()
    multiplied: set[Node] = set()
    for node in reversed(graph.nodes):
        products = [user for user in graph.users[node] if node in matrix_operands(user)]
        others = [user for user in graph.users[node] if user not in products]
        is_kept = any(_matches(x.origins, keep_fp32) for x in (node, *products))
        if not is_kept and node not in wide and node not in huge and all(x in rounded and _carries(x) for x in others):
            rounded.add(node)
        if products or not multiplied.isdisjoint(others):
            multiplied.add(node)
    return {cache for cache in caches if cache.dtype is DType.FLOAT32 and cache in rounded and cache in multiplied}


def _carries(node: Node) -> bool:
    is_scale = isinstance(node.op, ops.Elementwise) and sum(x.type.elements != 1 for x in node.inputs) == 1
    return is_scale or isinstance(node.op, (*_MOVERS, ops.Scatter, ops.Fetch))


def _moved(node: Node) -> tuple[Node, ...]:
    """The inputs whose type the node must share."""
    if isinstance(node.op, ops.Gather):
        return node.inputs[:1]
    return node.inputs if isinstance(node.op, _MOVERS) else ()


def _find_pinned(graph: Graph, kept: set[Node], sensitive: set[Node], excerpt: Excerpt) -> set[Node]:
    """The nodes that must be stored as they are."""
    kept = kept | {node for node in graph.nodes if isinstance(node.op, ops.Custom)}
    kept_operands = (operand for node in kept for operand in node.inputs)
    pinned = {*(graph.results - excerpt.outputs), *sensitive, *kept, *kept_operands}
    for node in reversed(graph.nodes):
        if node in pinned:
            pinned.update(_moved(node))
    return pinned


def _find_activations(graph: Graph, seeds: set[Node]) -> set[Node]:
    """What descends from the seeds or from an embedding, other than through statistics alone."""
    gathers = (node for node in graph.nodes if isinstance(node.op, ops.Gather))
    activations = seeds | {node for node in gathers if _is_narrowed_table(node.inputs[0])}
    codes: set[Node] = set()  # Integers that stand for activations.
    for node in graph.nodes:
        sources = _moved(node) or node.inputs
        follows = any(source in activations and (source.dtype.is_float or source in codes) for source in sources)
        if multiplies_codes(node) or (follows and not isinstance(node.op, ops.Reduce)):
            activations.add(node)
        if multiplies_codes(node) or _quantises(node) or (node.dtype.is_integer and not codes.isdisjoint(sources)):
            codes.add(node)
    return activations


def _quantises(node: Node) -> bool:
    return isinstance(node.op, ops.Elementwise) and quantises(node.op.expression)


def _is_narrowed_table(table: Node) -> bool:
    if isinstance(table.op, ops.Unpack):
        return True
    is_large = table.array is not None and table.array.size >= _LARGE_TABLE
    return is_large and table.dtype is DType.FLOAT32 and largest_constant(table) <= DType.FLOAT16.largest


def _find_narrow(graph: Graph, products: set[Node], pinned: set[Node], excerpt: Excerpt) -> set[Node]:
    """The nodes to store in the half type. One that only moves data will follow its input."""
    activations = _find_activations(graph, products | excerpt.inputs)
    huge = huge_nodes(graph)

    only_multiplied: set[Node] = set()  # These would be rounded in any case, before anything read them.
    multiplied: set[Node] = set()
    only_joins_activations: set[Node] = set()
    narrow: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.dtype is not DType.FLOAT32 or node in pinned:
            continue

        readers = graph.users[node]
        movers = [reader for reader in readers if isinstance(reader.op, _MOVERS)]
        multipliers = [reader for reader in readers if reader in products and node in matrix_operands(reader)]
        others = [reader for reader in readers if not isinstance(reader.op, _MOVERS) and reader not in multipliers]

        if multipliers or not multiplied.isdisjoint(movers):
            multiplied.add(node)
        if not others and only_multiplied.issuperset(movers) and node not in excerpt.outputs:
            only_multiplied.add(node)
        if activations.issuperset(others) and only_joins_activations.issuperset(movers):
            only_joins_activations.add(node)

        is_activation = node in activations or (node in multiplied and node in only_joins_activations)
        if not _is_sum(node) and (node in only_multiplied or (is_activation and _fits(graph, node, huge))):
            narrow.add(node)
    return narrow


def _is_sum(node: Node) -> bool:
    is_pooled = isinstance(node.op, ops.Pool) and node.op.combine == "add"
    return isinstance(node.op, ops.Reduce | ops.Scan) or is_pooled or multiplies_codes(node)


def _fits(graph: Graph, node: Node, huge: set[Node]) -> bool:
    """What a softmax reads may hold a mask that was fed as an input, whose size cannot be known here."""
    feeds_maximum = any(isinstance(user.op, ops.Reduce) and user.op.combine == "maximum" for user in graph.users[node])
    return node not in huge and not feeds_maximum


class _Narrower:
    def __init__(self, graph: Graph, half: DType, keep_fp32: Sequence[str], excerpt: Excerpt | None) -> None:
        self._half, self._largest = half, half.largest
        self._keeps_values = excerpt is None
        self._excerpt = excerpt or Excerpt()

        kept = {node for node in graph.nodes if node.inputs and _matches(node.origins, keep_fp32)}
        sensitivity = find_sensitivity(graph)
        self._of_codes = set(filter(multiplies_codes, graph.nodes))
        wide_products = kept | sensitivity.wide_products | self._of_codes
        self._products = {
            node
            for node in graph.nodes
            if isinstance(node.op, PRODUCTS) and node.dtype is DType.FLOAT32 and node not in wide_products
        }
        self._pinned = _find_pinned(graph, kept, sensitivity.wide, self._excerpt)
        self._narrow = _find_narrow(graph, self._products, self._pinned, self._excerpt)

        self._converted: dict[tuple[Node, DType], Node] = {}
        self._arrays: dict[Hashable, Array] = {}

    def retype(self, rewriter: Rewriter, node: Node) -> Node | None:
        original, inputs = rewriter.original, list(node.inputs)
        if original in self._excerpt.inputs and original in self._narrow and isinstance(node.op, ops.Input):
            return rewriter.input(node.op.label, self._half, node.shape)
        if (
            original.dtype is not DType.FLOAT32
            or not inputs
            or not (self._products or self._of_codes or self._excerpt.inputs)
        ):
            return None

        dtype = self._half if original in self._narrow else original.dtype
        if (source := before_widening(node)) is not node and source.dtype is dtype:
            return source
        if moved := _moved(node):
            dtype = self._moved_dtype(node, original, dtype)
            inputs[: len(moved)] = (self._stored_as(rewriter, source, dtype) for source in moved)
        elif original in self._products:
            operands = matrix_operands(node)
            inputs[: len(operands)] = (self._operand(rewriter, operand) for operand in operands)

        if dtype is node.dtype and tuple(inputs) == node.inputs:
            return None
        return rewriter.add(node.op, *inputs, dtype=dtype)

    def _moved_dtype(self, node: Node, original: Node, wanted: DType) -> DType:
        source = node.inputs[0]
        match node.op:
            case ops.Concat():
                return wanted
            case ops.View(fill=sc.Literal(value=fill)) if self._largest < abs(fill) < np.inf:
                return DType.FLOAT32
            case ops.Gather() if source.array is not None and original not in self._pinned:
                pays = wanted is self._half or source.array.size >= _LARGE_TABLE
                return self._half if pays and largest_constant(source) <= self._largest else source.dtype
        return source.dtype

    def _operand(self, rewriter: Rewriter, x: Node) -> Node:
        """`x` as a half. A copy comes before a view if it is then smaller, or made as the source is written."""
        if x.dtype is not self._half and isinstance(x.op, ops.View) and not x.op.conditions:
            (source,) = x.inputs
            is_computed_whole = not self._is_model_input(source) and x.type.elements == source.type.elements
            if is_computed_whole or views.is_reshape(x.op, source.shape) or views.expands(x.op, source.shape):
                return rewriter.add(x.op, self._operand(rewriter, source))
        return self._stored_as(rewriter, x, self._half)

    def _is_model_input(self, node: Node) -> bool:
        return isinstance(node.op, ops.Input) and node not in self._excerpt.inputs

    def _stored_as(self, rewriter: Rewriter, x: Node, dtype: DType) -> Node:
        if x.dtype is not dtype and (x, dtype) not in self._converted:
            self._converted[x, dtype] = self._convert(rewriter, x, dtype)
        return self._converted.get((x, dtype), x)

    def _convert(self, rewriter: Rewriter, x: Node, dtype: DType) -> Node:
        if before_widening(x).dtype is dtype:
            return before_widening(x)
        if isinstance(x.op, ops.Unpack):
            return rewriter.add(x.op, *x.inputs, dtype=dtype)
        return rewriter.cast(x, dtype) if x.array is None else rewriter.constant(self._narrowed(x.array))

    def _narrowed(self, array: Array) -> Array:
        """Finite values stay finite. A matrix and its transpose go on sharing their memory."""
        if not self._keeps_values and array.ndim >= 2:
            return np.broadcast_to(np.zeros((), self._half.numpy), array.shape)
        if array.ndim == 2 and array.strides[0] < array.strides[1]:
            return self._narrowed(array.T).T
        key = (array.ctypes.data, array.shape, array.strides)
        if key not in self._arrays:
            if largest_finite(array) > self._largest:
                array = np.where(np.isfinite(array), np.clip(array, -self._largest, self._largest), array)
            self._arrays[key] = keep(array.astype(self._half.numpy))
        return self._arrays[key]
