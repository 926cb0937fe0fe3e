"""A program as one formula for an element of its result, and that formula's exact values on random inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mlcc.errors import InternalError
from mlcc.ir import Array, Builder, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator
from mlcc.ir.index import Index
from mlcc.passes.mutation.products import Extents, extents_of

PRIME = 2**31 - 1  # The product of two residues fits in 64 bits.
TRIALS = 2  # Different bilinear forms agree on one trial with probability at most 2 / PRIME.


def formula_of(shapes: Sequence[Extents], program: Callable[[Builder, list[Node], DType], Node]) -> sc.Scalar:
    """The element at `axes_of(shape)` of what `program` builds, in which buffer i is an operand of `shapes[i]`."""
    builder = Builder()
    operands = [builder.input(str(number), DType.FLOAT32, shape) for number, shape in enumerate(shapes)]

    def element(node: Node, at: tuple[Index, ...]) -> sc.Scalar:
        if node in operands:
            return sc.load(node.dtype, operands.index(node), ix.flatten(at, node.shape))
        op = replace(node.op, sparse=False) if isinstance(node.op, ops.Conv) else node.op  # Residues are all finite.
        return op.element([ops.Tensor(operand.type, partial(element, operand)) for operand in node.inputs], at)

    result = program(builder, operands, DType.FLOAT32)
    return element(result, ix.axes_of(result.shape))


def agree(first: sc.Scalar, second: sc.Scalar, shape: Extents, positions: Array) -> Array:
    """Whether two formulas are the same polynomial, at each row of `positions`. Nothing else is evaluated."""
    variables = dict(zip(ix.axes_of(shape), positions.T[:, None, :], strict=True))
    equal = _residues(first, variables) == _residues(second, variables)
    return np.asarray(np.broadcast_to(equal, (TRIALS, len(positions))).all(axis=0))


def _residues(node: sc.Scalar, variables: Mapping[Index, Array]) -> Array:
    """The values modulo `PRIME`. The last axes are the trial and the position, after one for a sum's terms."""
    match node:
        case sc.Literal(value=0):
            return np.zeros((), np.int64)
        case sc.Load():
            evaluator = Evaluator(variables=variables)
            return np.asarray(_random_input(node.buffer, evaluator.index(node.offset)) * evaluator.holds(node.mask))
        case sc.Call(name="where", arguments=(sc.Holds(conditions=conditions), inside, outside)):
            holds = Evaluator(variables=variables).holds(conditions)
            return np.where(holds, _residues(inside, variables), _residues(outside, variables))
        case sc.Call(name="add", arguments=(left, right)):
            return np.asarray((_residues(left, variables) + _residues(right, variables)) % PRIME)
        case sc.Call(name="multiply", arguments=(left, right)):
            return np.asarray(_residues(left, variables) * _residues(right, variables) % PRIME)
        case sc.Reduction(combine="add"):
            extents = extents_of(node.extents)
            steps = dict(zip(node.variables, np.indices(extents).reshape(len(extents), -1, 1, 1), strict=True))
            terms = _residues(node.body, {**variables, **steps}) + np.zeros((math.prod(extents), 1, 1), np.int64)
            return np.asarray(terms.sum(axis=0) % PRIME)
    raise InternalError(f"a mutant's formula holds a {type(node).__name__} that is not multilinear")


def _random_input(buffer: int, offsets: Array) -> Array:
    """An input is a hash of the address (SplitMix64's), so no tensor is ever made."""
    streams = (buffer * TRIALS + 1 + np.arange(TRIALS)[:, None]) << 56
    bits = (streams + offsets).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray((bits >> np.uint64(1)).astype(np.int64) % PRIME)
