"""Works out, before the model runs, the values of the tensors that shapes are made from.

No operator takes part in this. Constants are computed by the IR's NumPy references. An element that depends on
variable sizes is read off the IR's own formula for it, and then turned into a `Dim`.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from enum import IntEnum
from functools import partial

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.limits import MAX_EVALUATED_ELEMENTS
from mlcc.importer.symbolic import NameSize, NotSymbolic, as_index, choice
from mlcc.ir import Array, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import concrete_shape
from mlcc.ir.index import Dim, Index
from mlcc.ir.interpreter import evaluate_node

SMALL = 64  # The most elements that are followed one by one.


class DataDependentError(ModelError):
    """Values were needed at compile time, and they come from graph inputs.

    `inputs` names them if they are shape-like: short vectors of sizes, axes or scales, which a caller may well fix.
    """

    inputs: tuple[str, ...] = ()


class Source(IntEnum):
    """What a tensor's values depend on. A node's is at least that of each operand."""

    CONSTANTS = 0
    SIZES = 1
    DATA = 2


class Values:
    """Answers lazily, and remembers its answers."""

    def __init__(self, name_size: NameSize) -> None:
        self.name_size = name_size
        self.sources: dict[Node, Source] = {}
        self.defaults_used: dict[str, None] = {}  # Optional inputs that had to be taken at their defaults.
        self._arrays: dict[Node, Array] = {}
        self._dims: dict[Node, list[Dim]] = {}
        self._elements: dict[tuple[Node, tuple[Index, ...]], sc.Scalar] = {}

    def note(self, node: Node) -> None:
        """Classifies a new node."""
        source = max((self.sources[operand] for operand in node.inputs), default=Source.CONSTANTS)
        self.sources[node] = source if source is Source.DATA else max(source, _own_source(node))

    def remember(self, node: Node, dims: list[Dim]) -> None:
        """Records the elements of a node that was made from them."""
        self._dims[node] = dims

    def array(self, node: Node) -> Array:
        """The values, which must not vary."""
        if self._source_given_defaults(node) is Source.CONSTANTS:
            return self._evaluate(node)
        if varying := [dim for dim in self.dims(node) if not isinstance(dim, int)]:
            raise ModelError("an operand that must be fixed varies", found=str(varying[0]), hint="fix it with --dim")
        return np.array(self.dims(node), node.dtype.numpy).reshape(concrete_shape(node.shape, {}))

    def dims(self, node: Node) -> list[Dim]:
        """The elements in row-major order, as integers that may depend on sizes."""
        if self._source_given_defaults(node) is Source.CONSTANTS:
            return [int(element) for element in self._evaluate(node).reshape(-1).tolist()]
        if (dims := self.try_dims(node)) is None:
            message = "a shape depends on variable sizes in a way that cannot be followed"
            raise ModelError(message, found=f"{node.type} from {list(node.origins)}", hint="fix the sizes with --dim")
        return list(dims)  # A copy, since the caller may change it and the original is remembered.

    def try_dims(self, node: Node) -> list[Dim] | None:
        """As `dims`, for a node that does not depend on data. None unless it is small and its elements are exact."""
        if node not in self._dims:
            if not node.type.is_static or ix.upper(node.type.elements) > SMALL:
                return None
            try:
                self._dims[node] = [as_index(self._formula(node, index), self.name_size) for index in _indices(node)]
            except (NotSymbolic, RecursionError):
                return None
        return self._dims[node]

    def try_formula(self, node: Node, index: tuple[Index, ...]) -> sc.Scalar | None:
        """One element of a node that does not depend on data."""
        try:
            return self._formula(node, index)
        except (NotSymbolic, RecursionError):
            return None

    def needs_data(self, node: Node) -> bool:
        """Whether the values stay unknown even if optional inputs are taken at their defaults."""
        return self.sources[node] is Source.DATA and any(map(_is_run_time_data, _ancestors(node, ())))

    def data_error(self, node: Node) -> DataDependentError:
        """The error for a node whose values are needed at compile time."""
        inputs = [ancestor for ancestor in _ancestors(node, ()) if isinstance(ancestor.op, ops.Input)]
        required = tuple(x.op.label for x in inputs if isinstance(x.op, ops.Input) and x.op.default is None)
        origin = f"input {', '.join(map(repr, required))}" if required else "random numbers or an earlier loop"
        error = DataDependentError(
            "an operand that must be known when compiling depends on data",
            found=f"an operand that is computed from {origin}",
            needed="axes, ranks and steps that follow from constants and from the shapes of the inputs",
            hint="export the model with this operand constant, or end it before this node with --to",
        )
        error.inputs = required if all(map(_is_shape_like, inputs)) else ()
        return error

    def _source_given_defaults(self, node: Node) -> Source:
        """Raises unless the node is known once optional inputs are taken at their defaults."""
        if self.sources[node] is not Source.DATA:
            return self.sources[node]
        if self.needs_data(node):
            raise self.data_error(node)

        ancestors = _ancestors(node, ())
        self.defaults_used.update((x.op.label, None) for x in ancestors if isinstance(x.op, ops.Input))
        return max((_own_source(x) for x in ancestors if not isinstance(x.op, ops.Input)), default=Source.CONSTANTS)

    def _evaluate(self, root: Node) -> Array:
        for node in _ancestors(root, self._arrays):
            if not isinstance(node.op, ops.Stored) and ix.upper(node.type.elements) > MAX_EVALUATED_ELEMENTS:
                raise ModelError("a shape is computed from a tensor that is too large", found=str(node.type))
            self._arrays[node] = evaluate_node(node, [self._arrays[operand] for operand in node.inputs])
        return self._arrays[root]

    def _formula(self, node: Node, index: tuple[Index, ...]) -> sc.Scalar:
        if (node, index) not in self._elements:
            self._elements[node, index] = self._derive(node, index)
        return self._elements[node, index]

    def _derive(self, node: Node, index: tuple[Index, ...]) -> sc.Scalar:
        stored = isinstance(node.op, ops.Stored)
        if not (stored or node in self._dims or self.sources[node] is Source.CONSTANTS):
            tensors = [ops.Tensor(operand.type, partial(self._formula, operand)) for operand in node.inputs]
            return node.op.element(tensors, index)
        position = ix.flatten(index, node.shape)
        if node in self._dims:
            return choice(position, [sc.index_value(dim, node.dtype) for dim in self._dims[node]], node.dtype)
        array = self._evaluate(node)
        if isinstance(position, int) and 0 <= position < array.size:
            return sc.literal(array.flat[position].item(), node.dtype)
        if array.size > SMALL:
            raise NotSymbolic
        return choice(position, [sc.literal(element, node.dtype) for element in array.reshape(-1).tolist()], node.dtype)


def _own_source(node: Node) -> Source:
    leaves: Sequence[ix.Atom] = ()
    match node.op:
        case ops.Input() | ops.Fetch():
            return Source.DATA
        case ops.Generate(expression=expression) | ops.Elementwise(expression=expression):
            leaves = expression.leaves
        case ops.View():
            leaves = [leaf for index in (*node.op.indices, *node.op.conditions) for leaf in ix.leaves(index)]
    varies = not node.type.is_static or any(isinstance(leaf, ix.Size) for leaf in leaves)
    return Source.SIZES if varies else Source.CONSTANTS


def _is_run_time_data(node: Node) -> bool:
    return isinstance(node.op, ops.Fetch) or (isinstance(node.op, ops.Input) and node.op.default is None)


def _is_shape_like(node: Node) -> bool:
    return node.rank <= 1 and ix.upper(node.type.elements) <= SMALL


def _indices(node: Node) -> Iterator[tuple[int, ...]]:
    return itertools.product(*(range(ix.upper(dim)) for dim in node.shape))


def _ancestors(root: Node, known: Container[Node]) -> list[Node]:
    """The nodes that `root` needs and then itself, operands first, stopping at those that are `known`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and node not in known:
            seen.add(node)
            stack += [(node, True), *((operand, False) for operand in reversed(node.inputs))]
    return order
