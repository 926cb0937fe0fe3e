"""What each operator of the rules means: one IR operator, on a narrower range of shapes than the IR allows.

The generator, the tests of the axioms and the compiler all go through `lower`, so they cannot disagree.

| Term | Meaning |
|---|---|
| `add(A, B)`, `mul(A, B)` | Of equal shapes: several axioms are false under broadcasting |
| `scale[s](A)` | Times a number |
| `bias(A, V)` | Plus a vector, `[1, ..., 1, n]`, along the last axis |
| `activate[f](A)` | Relu, or any other function of one element |
| `matmul(A, B)`, `transpose(A)` | Over the last two axes |
| `conv[p](X, F)` | Channels last, one group, no bias; `p` is a `Sliding` for each spatial axis |
| `enlarge[n](F)` | The filter with zeros all around it, up to `n` taps |
| `maxpool[q](X)`, `sumpool[q](X)` | `q` are the windows |
| `concat[k](A, B)` | `k` counts from the end, except that 0 is the first of three or more axes |
| `head[k](A)`, `tail[k](A)` | The parts before and after the latest seam that a `concat[k]` left |

Where the axes of two operands meet, their seams must line up. A proof may take such an operator apart block by block,
so without this it could pass through terms that have no meaning, and the rule would be false.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from mlcc.errors import ShapeError
from mlcc.ir import Builder, DType, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Dim
from mlcc.passes.substitution.terms import Term, subterms

Seam: TypeAlias = "tuple[Dim, Seam, Seam] | None"  # Where an axis was last joined, and the seams of the two parts.
Seams: TypeAlias = tuple[Seam, ...]


class SeamedType(NamedTuple):
    """A tensor's type, and the seams along each of its axes."""

    type: TensorType
    seams: Seams

    @staticmethod
    def of(tensor: TensorType, axis: int = 0, cut: Dim | None = None) -> SeamedType:
        """With one seam, at `cut` along `axis`, or with none."""
        seams = (None,) * tensor.rank
        return SeamedType(tensor, seams if cut is None else _with(seams, axis, (cut, None, None)))

    @property
    def shape(self) -> ix.Shape:
        return self.type.shape


class Activation(NamedTuple):
    """A function of `Argument(0)`, and the type of its result."""

    expression: sc.Scalar
    dtype: DType


class Sliding(NamedTuple):
    """A window without its size. Padding is counted from the middle tap, so a filter can grow around that."""

    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @staticmethod
    def of(window: ops.Window) -> Sliding:
        half = window.reach // 2
        return Sliding(window.stride, window.dilation, window.before - half, window.after - (window.reach - half))

    def window(self, taps: int) -> ops.Window:
        reach = (taps - 1) * self.dilation
        return ops.Window(taps, self.stride, self.dilation, self.before + reach // 2, self.after + reach - reach // 2)


def axis_name(axis: int, rank: int) -> int:
    """The one attribute that names this axis."""
    return 0 if axis == 0 and rank >= 3 else axis - rank


@lru_cache(maxsize=1 << 14)
def lower(operator: str, attribute: Hashable, *operands: SeamedType) -> tuple[ops.Op, SeamedType] | None:
    """The IR operator and the type of its result, or None if the operands do not suit the operator."""
    first = operands[0].type
    if operator != "bias" and any(operand.type.dtype is not first.dtype for operand in operands):
        return None
    if not first.rank or any(operand.type.rank != first.rank or 0 in operand.shape for operand in operands):
        return None

    try:
        op, seams = _OPERATORS[operator](attribute, *operands)
        shape = op.infer([operand.type for operand in operands]).shape
    except ShapeError:
        return None
    dtype = attribute.dtype if isinstance(attribute, Activation) else first.dtype
    return op, SeamedType(TensorType(dtype, shape), seams)


def attribute_of(term: Term, attributes: Mapping[Any, Any]) -> Hashable:
    """The value of a term's attribute."""
    return attributes[term.attribute] if isinstance(term.attribute, str) else term.attribute


def infer(
    roots: Sequence[Term], given: Mapping[Term, SeamedType], attributes: Mapping[Any, Any]
) -> dict[Term, SeamedType] | None:
    """The type of every subterm from those of the variables, or None if one is ill shaped."""
    types = dict(given)
    for term in subterms(*roots):
        if term.operands:
            operands = (types[operand] for operand in term.operands)
            lowered = lower(term.operator, attribute_of(term, attributes), *operands)
            if lowered is None:
                return None
            types[term] = lowered[1]
    return types


# ---- One function for each operator. It returns the IR operator and the result's seams. ---------------------------

_Lowered: TypeAlias = tuple[ops.Op, Seams]


def _require(condition: bool) -> None:
    if not condition:
        raise ShapeError("the operands do not suit the operator")


def _with(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return tuple(item if place == axis % len(items) else old for place, old in enumerate(items))


def _line_up(left: Seam, right: Seam) -> bool:
    return left is None or right is None or (left[0] == right[0] and all(map(_line_up, left[1:], right[1:])))


def _shared(left: Seams, right: Seams) -> Seams:
    _require(all(map(_line_up, left, right)))
    return tuple(seam if seam == other else None for seam, other in zip(left, right, strict=True))


def _outer(x: SeamedType, channels: Seam) -> Seams:
    """Only the seams of the first and the last axis survive a window."""
    return (x.seams[0], *[None] * (len(x.seams) - 2), channels)


def _arithmetic(primitive: str, x: SeamedType, y: SeamedType) -> ops.Op:
    return ops.Elementwise(sc.call(primitive, sc.argument(0, x.type.dtype), sc.argument(1, y.type.dtype)))


def _binary(primitive: str, _: None, x: SeamedType, y: SeamedType) -> _Lowered:
    _require(x.shape == y.shape)
    return _arithmetic(primitive, x, y), _shared(x.seams, y.seams)


def _bias(_: None, x: SeamedType, vector: SeamedType) -> _Lowered:
    _require(vector.shape == (*[1] * (len(x.shape) - 1), x.shape[-1]))
    return _arithmetic("add", x, vector), (*x.seams[:-1], *_shared(x.seams[-1:], vector.seams[-1:]))


def _scale(factor: sc.Number, x: SeamedType) -> _Lowered:
    return ops.Elementwise(sc.argument(0, x.type.dtype) * factor), x.seams


def _activate(function: Activation, x: SeamedType) -> _Lowered:
    return ops.Elementwise(function.expression), x.seams


def _matmul(_: None, x: SeamedType, y: SeamedType) -> _Lowered:
    _require(len(x.shape) >= 2 and _line_up(x.seams[-1], y.seams[-2]))
    return ops.MatMul(), (*[None] * (len(x.shape) - 2), x.seams[-2], y.seams[-1])


def _conv(slidings: tuple[Sliding, ...], x: SeamedType, filters: SeamedType) -> _Lowered:
    _require(filters.type.is_static and len(slidings) + 2 == len(filters.shape))
    _require(_line_up(x.seams[-1], filters.seams[-1]))
    windows = tuple(map(Sliding.window, slidings, map(ix.concrete, filters.shape[1:-1])))
    _require(all(ix.never_negative(pad) for window in windows for pad in (window.before, window.after)))
    return ops.Conv(windows), _outer(x, filters.seams[0])


def _pool(combine: str, windows: tuple[ops.Window, ...], x: SeamedType) -> _Lowered:
    return ops.Pool(combine, windows), _outer(x, x.seams[-1])


def _view(x: SeamedType, make: Callable[[Builder, Any], Any]) -> ops.Op:
    """The operator that the IR's builder makes for an index map. One that would change nothing is refused."""
    builder = Builder()
    op: ops.Op = make(builder, builder.input("x", x.type.dtype, x.shape)).op
    _require(isinstance(op, ops.View))
    return op


def _transpose(_: None, x: SeamedType) -> _Lowered:
    order = (*range(len(x.shape) - 2), -1, -2)
    return _view(x, lambda builder, node: builder.transpose(node, order)), tuple(x.seams[axis] for axis in order)


def _enlarge(taps: tuple[int, ...], filters: SeamedType) -> _Lowered:
    _require(filters.type.is_static and len(taps) + 2 == len(filters.shape))
    growth = [wanted - ix.concrete(found) for wanted, found in zip(taps, filters.shape[1:-1], strict=True)]
    _require(all(added >= 0 and added % 2 == 0 for added in growth))
    pads = [(added // 2, added // 2) for added in (0, *growth, 0)]
    return _view(filters, lambda builder, node: builder.pad(node, pads)), _outer(filters, filters.seams[-1])


def _axis(name: int, x: SeamedType) -> int:
    rank = len(x.shape)
    _require(-rank <= name <= 0 and axis_name(name % rank, rank) == name)
    return name % rank


def _concat(name: int, x: SeamedType, y: SeamedType) -> _Lowered:
    axis = _axis(name, x)
    others = _shared(_with(x.seams, axis, None), y.seams)
    return ops.Concat(axis), _with(others, axis, (x.shape[axis], x.seams[axis], y.seams[axis]))


def _split(is_head: bool, name: int, x: SeamedType) -> _Lowered:
    axis = _axis(name, x)
    if (seam := x.seams[axis]) is None:
        raise ShapeError("there is no seam to split at")
    cut, before, after = seam
    start, length, inner = (0, cut, before) if is_head else (cut, x.shape[axis] - cut, after)
    return _view(x, lambda builder, node: builder.slice(node, axis, start, length)), _with(x.seams, axis, inner)


_OPERATORS: dict[str, Callable[..., _Lowered]] = {
    "add": partial(_binary, "add"),
    "mul": partial(_binary, "multiply"),
    "scale": _scale,
    "bias": _bias,
    "activate": _activate,
    "matmul": _matmul,
    "transpose": _transpose,
    "conv": _conv,
    "enlarge": _enlarge,
    "maxpool": partial(_pool, "maximum"),
    "sumpool": partial(_pool, "add"),
    "concat": _concat,
    "head": partial(_split, True),
    "tail": partial(_split, False),
}
