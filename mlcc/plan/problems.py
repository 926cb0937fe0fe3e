"""What a kernel has to compute, with nothing said about how.

A problem names its buffers by position and nothing else, so the equal layers of a model are equal problems: they
share one schedule, one tuning record and one compiled kernel. Offsets are in elements, and every buffer starts at a
multiple of 16 bytes. A loop variable of extent 1 is the integer 0; `extent_of` works for both.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, StrEnum

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.groups import FEW_ROWS
from mlcc.ir.index import Dim, Index
from mlcc.ir.ops import Window
from mlcc.ir.types import DType

ACCUMULATOR = sc.argument(0, DType.FLOAT32)  # A matrix kernel's own result, in the expressions that follow it.
SIBLING_ACCUMULATOR = sc.argument(1, DType.FLOAT32)


def extent_of(variable: Index) -> Dim:
    atom = ix.as_atom(variable)
    return atom.extent if isinstance(atom, ix.Variable) else 1


class Access(Enum):
    WEIGHT = "weight"  # Never changes, so it may be read before the previous kernel has finished.
    READ = "read"
    WRITE = "write"


@dataclass(frozen=True)
class Slot:
    dtype: DType
    access: Access


@dataclass(frozen=True)
class Store:
    """Writes `value`, rounded to the buffer's type, where `mask` holds."""

    buffer: int
    offset: Index
    value: sc.Scalar
    mask: sc.Conditions = ()

    def substitute(self, bindings: ix.Bindings, mask: sc.Conditions = ()) -> Store:
        """With variables replaced. Where the extra `mask` fails, nothing is read or written."""
        extra = _open(mask)
        value = sc.substitute(self.value, bindings)
        own = tuple(ix.substitute(one, bindings) for one in self.mask)
        offset = ix.substitute(self.offset, bindings)
        return Store(self.buffer, offset, sc.masked(value, extra) if extra else value, _open(own + extra))


def _open(conditions: sc.Conditions) -> sc.Conditions:
    remaining = sc.open_conditions(conditions)
    return (-1,) if remaining is None else remaining


@dataclass(frozen=True)
class Problem:
    slots: tuple[Slot, ...]
    stores: tuple[Store, ...]
    exact: bool  # Whether division, exp and the like must be as accurate as the C library's.

    def expressions(self) -> Iterator[sc.Scalar]:
        """Everything that the kernel evaluates."""
        return (store.value for store in self.stores)

    def variables(self) -> tuple[Index, ...]:
        """The variables that the stores range over, outermost first."""
        raise NotImplementedError

    @property
    def may_release_on_entry(self) -> bool:
        """Whether its kernel may let the next one start before it has itself waited for the previous one."""
        return False

    @property
    def sizes(self) -> tuple[ix.Size, ...]:
        """The run-time dimensions that the kernel needs, by name."""
        extents = [extent_of(variable) for variable in self.variables()]
        indices = [*extents, *(one for store in self.stores for one in (store.offset, *store.mask))]
        for node in sc.walk(*self.expressions()):
            indices += [*node.indices, *(node.extents if isinstance(node, sc.Reduction) else ())]
        found = {leaf for index in [*indices, *self._inner_extents()] for leaf in ix.leaves(index)}
        return tuple(sorted(leaf for leaf in found if isinstance(leaf, ix.Size)))

    def _inner_extents(self) -> list[Dim]:
        return []


@dataclass(frozen=True)
class LoopNest(Problem):
    """Makes the stores once for each value of `axes`. The last axis is the one along which memory is adjacent.

    The values may contain short reductions, such as a pooling window.
    """

    axes: tuple[Index, ...]

    def variables(self) -> tuple[Index, ...]:
        return self.axes


@dataclass(frozen=True)
class RowNest(Problem):
    """Reductions over `columns` and the work around them, for each value of `rows`: a softmax, a norm, a global pool.

    A `Reduction` whose extents are those of `columns` and which does not depend on them is one value for the whole
    row, and its variables run as `columns` do. A store whose offset does not depend on `columns` is made once for
    each row. Memory is adjacent along the last of `columns` or else, if `rows_are_adjacent`, along the last of `rows`.
    """

    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    rows_are_adjacent: bool

    def variables(self) -> tuple[Index, ...]:
        return self.rows + self.columns


@dataclass(frozen=True)
class SequenceProblem(Problem):
    """For each `row`, turns `term` at every `source` into a `result` at every `column`.

    `term` is in terms of row and source, and the stores of row, column and `result`. The variables have those names.
    """

    row: Index
    column: Index
    source: Index
    term: sc.Scalar

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, self.term.dtype)

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.term, *super().expressions())

    def variables(self) -> tuple[Index, ...]:
        return self.row, self.column

    def _inner_extents(self) -> list[Dim]:
        return [extent_of(self.source)]


@dataclass(frozen=True)
class ScanProblem(SequenceProblem):
    """The result combines the terms up to and including the column's own."""

    combine: str


@dataclass(frozen=True)
class SortProblem(SequenceProblem):
    """The result is the source whose term has `column` others ahead of it, in the order of `ops.Sort`."""

    descending: bool

    @property
    def result(self) -> sc.Scalar:
        return sc.argument(0, DType.INT32)


@dataclass(frozen=True)
class ScatterProblem(SequenceProblem):
    """The result combines the terms whose `target` is the column. A term is evaluated only if its target is one."""

    combine: str
    target: sc.Scalar  # An int32, in terms of row and source.

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.target, *super().expressions())


class Format(StrEnum):
    """What a matrix product's operands are rounded to. Sums are always float32."""

    FLOAT16 = "Float16"
    BFLOAT16 = "BFloat16"
    TFLOAT32 = "TFloat32"  # Rounded to nearest, which the tensor cores do not do by themselves.
    FLOAT32 = "Float32"

    @property
    def dtype(self) -> DType:
        return {"Float16": DType.FLOAT16, "BFloat16": DType.BFLOAT16}.get(self.value, DType.FLOAT32)


@dataclass(frozen=True)
class Strided:
    """A matrix in a buffer of the format's own type, at `start + outer * outer_stride + depth * depth_stride`.

    `start` may depend on the batch variable. One of the strides is 1; the other, and `start`, are multiples of
    16 bytes.
    """

    buffer: int
    start: Index
    outer_stride: Dim
    depth_stride: Dim


@dataclass(frozen=True)
class Image:
    """A convolution's input, channels last and adjacent, in a buffer of the format's own type.

    The product's rows are output pixels, its batch is the group, and its depth runs over taps and then over the
    group's channels. `start`, the strides and the channels of a group are multiples of 16 bytes.
    """

    buffer: int
    start: Dim
    shape: ix.Shape  # [images, *spatial, channels of all groups]
    strides: ix.Shape
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class Weights:
    """A constant array `[1 or batches, outer, depth]` in a buffer of its own, which a template may repack."""

    buffer: int
    batched: bool


@dataclass(frozen=True)
class Patches:
    """The input of a convolution that is no `Image`, for a template that evaluates each of its elements just once.

    The product's depth runs over taps and then channels or, if `channels_first`, the other way round.
    """

    element: sc.Scalar  # In terms of `axes_of(shape)`.
    shape: ix.Shape  # [images, *spatial, channels of all groups]
    windows: tuple[Window, ...]
    channels_first: bool


@dataclass(frozen=True)
class Operand:
    """A matrix. `element` always says what it holds; `layout`, if there is one, allows copying it in bulk."""

    element: sc.Scalar
    layout: Strided | Image | Weights | None
    patches: Patches | None = None


@dataclass(frozen=True)
class Product(Problem):
    """A matrix product or convolution: `ACCUMULATOR` is the sum over `depth` of `left * right`.

    `left` is in terms of batch, row and depth, `right` of batch, column and depth, and the stores of batch, row,
    column and `ACCUMULATOR`. Only `right` is ever `Weights`, and only `left` an `Image`.
    """

    format: Format
    batch: Index
    row: Index
    column: Index
    depth: Index
    left: Operand
    right: Operand

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.left.element, *(one.element for one in self.rights), *super().expressions())

    @property
    def rights(self) -> tuple[Operand, ...]:
        return (self.right,)

    @property
    def streams_weights(self) -> bool:
        """Whether a few rows meet one constant matrix, so that each weight is needed only once."""
        return isinstance(self.right.layout, Weights) and self.batch == 0 and ix.upper(extent_of(self.row)) <= FEW_ROWS

    @property
    def may_release_on_entry(self) -> bool:
        return self.streams_weights

    def variables(self) -> tuple[Index, ...]:
        return self.batch, self.row, self.column

    def _inner_extents(self) -> list[Dim]:
        image = self.left.layout
        return [extent_of(self.depth), *((*image.shape, *image.strides) if isinstance(image, Image) else ())]


@dataclass(frozen=True)
class FusedProduct(Product):
    """A product that streams its weights, and does more than a plain product's templates can.

    `left` may contain reductions over its row, as a norm does. If there is a `sibling`, which is like `right`, the
    stores also have its product with `left`, as `SIBLING_ACCUMULATOR`.
    """

    sibling: Operand | None

    @property
    def rights(self) -> tuple[Operand, ...]:
        return (self.right, self.sibling) if self.sibling else (self.right,)


@dataclass(frozen=True)
class DecodeAttention(Problem):
    """`AttentionProblem` for a few queries, in float32, with operands that are formulas and need not be in memory."""

    batch: Index
    query: Index
    key: Index
    depth: Index
    column: Index
    queries: sc.Scalar
    keys: sc.Scalar
    values: sc.Scalar
    score: sc.Scalar
    zero_nan_weights: bool

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.queries, self.keys, self.values, self.score, *super().expressions())

    def variables(self) -> tuple[Index, ...]:
        return self.batch, self.query, self.column

    @property
    def may_release_on_entry(self) -> bool:
        return True

    def _inner_extents(self) -> list[Dim]:
        return [extent_of(self.key)]


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """`ops.Attention`, with its leading axes flattened into `batch`. The format is never `FLOAT32`.

    The outer axes of `queries`, `keys` and `values` are `query`, `key` and `key`; their depths are `depth`, `depth`
    and `column`, all with stride 1, and both head sizes are static multiples of 8, up to 256. In `score`, which is in
    terms of batch, query and key, `ACCUMULATOR` is the dot product. In the stores, which are in terms of batch, query
    and column, it is the weighted sum of the values.
    """

    format: Format
    batch: Index
    query: Index
    key: Index
    depth: Index
    column: Index
    queries: Strided
    keys: Strided
    values: Strided
    score: sc.Scalar
    zero_nan_weights: bool

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (self.score, *super().expressions())

    def variables(self) -> tuple[Index, ...]:
        return self.batch, self.query, self.column

    def _inner_extents(self) -> list[Dim]:
        matrices = (self.queries, self.keys, self.values)
        return [extent_of(self.key), *(one for matrix in matrices for one in (matrix.start, matrix.outer_stride))]
