"""The builder that operators are lowered with."""

from __future__ import annotations

import struct
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mlcc.errors import ModelError, ShapeError
from mlcc.importer import agreement
from mlcc.importer.float_sizes import name_float_size
from mlcc.importer.limits import check_size, lowest_sizes, negative_dims
from mlcc.importer.measuring import Measurer
from mlcc.importer.recorder import Recorder, defines_any
from mlcc.importer.symbolic import choice
from mlcc.importer.values import SMALL, Source, Values
from mlcc.ir import Array, Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.builder import normalise_axis
from mlcc.ir.index import Dim
from mlcc.ir.replaceable import may_change
from mlcc.ir.types import widen
from mlcc.options import Options


@dataclass(frozen=True)
class Packed:
    """An ONNX sequence whose length is known only at run time, as one tensor.

    Its items are stacked along a new first axis or, if they differ along a `ragged` one, concatenated along that.
    """

    tensor: Node
    ragged: int | None = None


class Site(NamedTuple):
    """The ONNX node that is being lowered, as messages name it, and its results and operands by their names."""

    title: str = "the model"
    tensors: tuple[str, ...] = ("size",)


Value: TypeAlias = Node | tuple[Node, ...] | Packed  # A tensor, or an ONNX sequence of them.
# Many operands began as attributes and became inputs in a later opset.
Ints: TypeAlias = Node | Sequence[Dim]
Float: TypeAlias = Node | float

_SEEDED = 1 << 23  # Streams have 24 bits, and the upper half of them is for nodes with a seed.


class Lowering(Builder):
    """A builder that knows the ONNX node being lowered, and the values of operands that do not depend on data."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.steps = Recorder()
        self.values = Values(lambda formula: name_float_size(self, formula))
        self.measurer = Measurer(self, options.bounds)
        self.learns = options.gradient_of is not None or options.trains
        # Branches and loops become straight-line code wherever they can.
        self.flattens = bool(options.megakernel) or self.learns
        self.updates: dict[Node, Node] = {}  # The next value of each running statistic.
        self.notices: list[str] = []

        self.site = Site()
        self.opset = 0  # The version of the current node's domain.
        self.wanted: tuple[bool, ...] = ()  # Which of the current node's outputs have a name.
        self.narrow: dict[Node, str] = {}  # The file's type for tensors that are held in a wider one.
        self.masks: dict[Node, Node] = {}  # For each vector of the positions that a mask selects, that mask.

        self.random_state = ops.Local(DType.UINT64, 2, is_state=True)  # A key, and the number of runs.
        self.state: set[Node] = set()  # The inputs that will live in the context.
        self.trips: list[Dim] = []  # The index of each loop around the current node.
        self._draws: Counter[Hashable] = Counter()

    def add(self, op: ops.Op, *inputs: Node, dtype: DType | None = None) -> Node:
        try:
            node = super().add(op, *inputs, dtype=dtype)
        except ShapeError:
            is_static = all(operand.type.is_static for operand in inputs)
            if is_static or (agreed := agreement.reconciled(self, op, inputs)) is None:
                raise
            node = super().add(op, *agreed, dtype=dtype)

        check_size(node.type)
        for dim in negative_dims(node.type):
            self._exclude_negative(dim, node)

        self.values.note(node)
        self.steps.add(node)
        return node

    def constant(self, value: ArrayLike, dtype: DType | None = None) -> Node:
        """Where weights are replaceable, a number that is a part of the graph itself is a formula instead."""
        array = np.asarray(value, dtype.numpy if dtype else None)
        if array.size == 1 and may_change(array):
            return self.full(array.shape, widen(array).item(), DType.of(array.dtype))
        return self.weight(array)

    def weight(self, array: Array) -> Node:
        return super().constant(array)

    def _exclude_negative(self, dim: Dim, node: Node) -> None:
        """Only a range that the user gave can be narrowed, and a branch need not fit sizes at which it is skipped."""
        if not self.steps.is_nested and not defines_any(self.steps.bodies[0], dim):
            message, found = "a dimension is negative at the smallest sizes", f"{node.type} at {lowest_sizes(dim)}"
            raise ModelError(message, found=found, hint="raise the minimum of a --dim")
        agreement.assume_zero(self, ix.minimum(dim, 0), "a result would have the size ", dim)

    def reshape(self, x: Node, shape: Sequence[Dim]) -> Node:
        if ix.product(shape) == x.type.elements:
            return super().reshape(x, shape)
        return agreement.reshaped(self, x, tuple(shape))

    def broadcast(self, x: Node, shape: Sequence[Dim]) -> Node:
        x = self.with_rank(x, len(shape))
        wanted = [1] * (x.rank - len(shape)) + list(shape)
        pairs = [agreement.common_dims(pair, broadcasts=True) or pair for pair in zip(x.shape, wanted, strict=True)]
        for dim, (_, agreed) in zip(wanted, pairs, strict=True):
            agreement.assume_equal(self, dim, agreed)
        return super().broadcast(self.with_shape(x, [own for own, _ in pairs]), [agreed for _, agreed in pairs])

    def with_shape(self, x: Node, shape: Sequence[Dim]) -> Node:
        """`x`, which must have this shape. Where that cannot be proved, it is checked at run time."""
        return x if x.shape == tuple(shape) else agreement.with_shape(self, x, shape)

    def is_state(self, x: Node) -> bool:
        """Whether it is such an input, or a view of one."""
        return self.is_state(x.inputs[0]) if isinstance(x.op, ops.View) else x in self.state

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def new_stream(self, seed: float | None = None) -> int:
        """A number for random draws: one that no other node has, or else one that the seed alone decides.

        A node that draws again, as in a loop, gets another each time.
        """
        key = None if seed is None else (self.origins, seed)
        self._draws[key] += 1
        if seed is None:
            return self._draws[key]
        return _SEEDED + zlib.crc32(struct.pack("<dq", seed, self._draws[key])) % _SEEDED

    # ---- Operands that are needed at compile time. Each raises `DataDependentError` if it depends on data. ----

    def array(self, operand: Node | Sequence[float] | float) -> Array:
        return self.values.array(operand) if isinstance(operand, Node) else np.asarray(operand)

    def dims(self, operand: Ints) -> list[Dim]:
        return self.values.dims(operand) if isinstance(operand, Node) else list(operand)

    def dim(self, operand: Node | int) -> Dim:
        dims = self.values.dims(operand) if isinstance(operand, Node) else [operand]
        require(len(dims) == 1, f"an operand has {len(dims)} elements where one is needed")
        return dims[0]

    def shape(self, operand: Ints) -> list[Dim]:
        """Unlike the others here, it may also depend on data, within a bound."""
        if isinstance(operand, Node) and self.is_computed(operand):
            dims = [self.measurer.bounded(element) for element in self.elements(operand)]
        else:
            dims = self.dims(operand)
        require(all(ix.upper(dim) >= 0 for dim in dims), f"the shape {dims} is negative")
        return dims

    def ints(self, operand: Ints) -> list[int]:
        return [fixed(dim, "an operand") for dim in self.dims(operand)]

    def integer(self, operand: Node | int) -> int:
        return fixed(self.dim(operand), "an operand")

    def axes(self, operand: Ints, rank: int) -> list[int]:
        axes = [normalise_axis(axis, rank) for axis in self.ints(operand)]
        require(len(set(axes)) == len(axes), f"the axes {axes} repeat")
        return axes

    # ---- Operands that may or may not be known ----

    def is_constant(self, node: Node) -> bool:
        return self.values.sources[node] is Source.CONSTANTS

    def is_data(self, node: Node) -> bool:
        return self.values.sources[node] is Source.DATA

    def is_computed(self, operand: Ints | Float | None) -> bool:
        """Whether an operand that decides a shape has to come from the device."""
        if not isinstance(operand, Node):
            return False
        return self.values.try_dims(operand) is None if self.varies(operand) else self.values.needs_data(operand)

    def varies(self, node: Node) -> bool:
        """Whether the values follow from variable sizes."""
        return self.values.sources[node] is Source.SIZES

    def number(self, operand: Float) -> sc.Number | None:
        """The value of a constant with one element."""
        if not isinstance(operand, Node):
            return operand
        if operand.type.elements != 1 or not self.is_constant(operand):
            return None
        if may_change(self.array(operand)) and not isinstance(operand.op, ops.Generate):
            return None
        number: sc.Number = self.array(operand).item()
        return number

    def operand(self, operand: Float, dtype: DType) -> Node:
        """A tensor, whether the file gave one or an attribute."""
        return operand if isinstance(operand, Node) else self.constant(operand, dtype)

    # ---- Tensors of sizes ----

    def measured(self, count: Node, most: Dim) -> Dim:
        """The size that an integer tensor of one element holds, which is at most `most`."""
        return self.measurer.capped(count, most)

    def elements(self, operand: Ints) -> list[Node]:
        """Each of a few integers as an int64 scalar."""
        if not isinstance(operand, Node):
            return [self.from_dims([dim], []) for dim in operand]
        count = fixed(operand.type.elements, "the length of an operand")
        require(count <= SMALL, f"an operand has {count} elements where a few are needed")
        flat = self.reshape(self.cast(operand, DType.INT64), [count])
        return [self.pick(flat, 0, position) for position in range(count)]

    def from_dims(self, dims: Sequence[Dim], shape: Sequence[Dim], dtype: DType = DType.INT64) -> Node:
        """A tensor with these elements."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(np.array(dims, dtype.numpy).reshape([ix.upper(dim) for dim in shape]))
        options = [sc.holds([dim - 1]) if dtype is DType.BOOL else sc.index_value(dim, dtype) for dim in dims]
        node = self.generate(shape, lambda *index: choice(ix.flatten(index, shape), options, dtype), dtype)
        self.values.remember(node, list(dims))
        return node

    def settle(self, node: Node) -> Node:
        """Replaces arithmetic on sizes by its outcome, so that a fixed dimension of a variable shape is a constant."""
        if self.values.sources[node] is not Source.SIZES or node.dtype.is_float or not node.inputs:
            return node
        dims = self.values.try_dims(node)
        if dims is None or any(not isinstance(dim, int) and max(map(abs, ix.bounds(dim))) >= 2**31 for dim in dims):
            return node
        return self.from_dims(dims, node.shape, node.dtype)

    # ---- Shared by several families of operators ----

    def wide(self, formula: Callable[..., sc.Scalar], *inputs: Node) -> Node:
        """`map` for an intermediate result, which is never stored in a half type."""
        result = formula(*(sc.argument(position, operand.dtype) for position, operand in enumerate(inputs)))
        return self.map(lambda *_: result, *inputs, dtype=result.dtype)

    def mean(self, x: Node, axes: Iterable[int]) -> Node:
        """The axes stay, with size 1, and the result has the arithmetic type."""
        axes = list(axes)
        total = self.reduce("add", x, axes)
        count = sc.index_value(ix.product(x.shape[axis] for axis in axes), total.dtype)
        return self.map(lambda value: value * (1 / count) if x.dtype.is_float else value / count, total)

    def arange(self, length: Dim, axis: int = 0, rank: int = 1, dtype: DType = DType.INT64) -> Node:
        """The numbers from 0 along one axis; the others have size 1."""
        shape = [length if position == axis % rank else 1 for position in range(rank)]
        return self.generate(shape, lambda *index: sc.index_value(index[axis], dtype), dtype)

    def along(self, vector: Node, axis: int, rank: int) -> Node:
        """The elements of a scalar or vector laid along one axis, to broadcast against a tensor of that rank."""
        shape = [vector.type.elements if position == axis % rank else 1 for position in range(rank)]
        return self.reshape(vector, shape)

    def pick(self, x: Node, axis: int, position: Dim) -> Node:
        """`x[..., position, ...]`, without the axis."""
        axis = normalise_axis(axis, x.rank)
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        return self.view(x, shape, lambda *index: (*index[:axis], position, *index[axis:]))

    def stack(self, parts: Sequence[Node], axis: int) -> Node:
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def flip(self, x: Node, axis: int) -> Node:
        return self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)

    def swap_last(self, x: Node) -> Node:
        """Transposes the matrices of a stack."""
        return self.move_axis(x, -1, -2)


def require(condition: object, problem: str) -> None:
    """Refuses operands or attributes that do not make sense."""
    if not condition:
        raise ShapeError(problem)


def fixed(dim: Dim, what: str) -> int:
    """A dimension that may not vary."""
    if not isinstance(dim, int):
        raise ModelError(f"{what} must be fixed", found=str(dim), hint="give that --dim one value")
    return dim


def one_of(value: object, attribute: str, *allowed: object) -> None:
    """Refuses an attribute's value unless it is listed."""
    if value not in allowed:
        raise ModelError(f"{attribute}={value!r} is not supported", needed=f"one of {list(allowed)}")
