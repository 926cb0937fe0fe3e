"""Attention as one problem, whose scores never reach memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Index
from mlcc.ir.ops.matrices import attention_weights
from mlcc.ir.types import Array
from mlcc.problems.base import Problem, count_points, extent_of
from mlcc.problems.formats import Format
from mlcc.problems.keys import Part
from mlcc.problems.operands import Operand, Strided

_MOST_SHARING = 128


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """`ops.Attention`, with its leading axes flattened into `batch`.

    The outer axes of `queries`, `keys` and `values` are `query`, `key` and `key`; their depths are `depth`, `depth`
    and `column`. In `score`, which is in terms of batch, query and key, `ACCUMULATOR` is the dot product. In the
    stores, which are in terms of batch, query and column, it is the weighted sum of the values.
    """

    format: Format
    batch: Index
    query: Index
    key: Index
    depth: Index
    column: Index
    queries: Operand
    keys: Operand
    values: Operand
    score: sc.Scalar
    zero_nan_weights: bool

    title = "Attention"

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        return self.queries, self.keys, self.values

    @property
    def layouts(self) -> tuple[Strided, ...]:
        """Those of the three operands if all are matrices in memory, and otherwise none."""
        layouts = tuple(operand.layout for operand in self.operands if isinstance(operand.layout, Strided))
        return layouts if len(layouts) == len(self.operands) else ()

    @cached_property
    def sharing(self) -> int:
        """How many consecutive batches have the same keys and values, as grouped heads do."""
        batches = extent_of(self.batch)
        for count in range(_MOST_SHARING, 1, -1):
            if ix.divides(count, batches):
                member = ix.variable("member", count)
                batch = ix.bind([self.batch], [ix.variable("group", batches // count) * count + member])
                if not any(sc.substitute(x.element, batch).depends_on(member) for x in (self.keys, self.values)):
                    return count
        return 1

    def axis_groups(self) -> tuple[tuple[Index, ...], ...]:
        return (self.batch,), (self.query,), (self.column,)

    def inner_variables(self) -> tuple[Index, ...]:
        return self.key, self.depth

    def expressions(self) -> Iterator[sc.Scalar]:
        yield from (operand.element for operand in self.operands)
        yield from (self.score, *super().expressions())

    @property
    def operand_format(self) -> Format:
        return self.format

    def accumulators(self, evaluator: Evaluator) -> Sequence[Array]:
        evaluator = evaluator.over({self.key: np.arange(count_points([self.key], evaluator.sizes))})
        queries = self.queries.matrices(evaluator, self.query, self.depth)
        keys = self.keys.matrices(evaluator, self.key, self.depth)
        values = self.values.matrices(evaluator, self.column, self.key)

        dots = queries @ keys.mT
        scores, _ = np.broadcast_arrays(replace(evaluator, arguments=[dots], known={}).scalar(self.score), dots)
        return [attention_weights(scores, self.zero_nan_weights) @ values.mT]

    def typical_magnitudes(self, sizes: Sizes) -> Mapping[int, float]:
        return dict.fromkeys(range(len(self.slots)), 0.5)

    def mask_slots(self) -> Sequence[int]:
        return [node.buffer for node in sc.walk(self.score) if isinstance(node, sc.Load)]

    def multiply_adds(self, sizes: Sizes | None = None) -> int:
        pairs = count_points((self.batch, self.query, self.key), sizes)
        return pairs * (count_points([self.depth], sizes) + count_points([self.column], sizes))

    def _bytes_moved(self, sizes: Sizes | None) -> int:
        """Three matrices are counted apart, since they are often slices of one buffer."""
        if not self.layouts:
            return super()._bytes_moved(sizes)
        matrices = (self.query, self.depth), (self.key, self.depth), (self.key, self.column)
        elements = sum(count_points((self.batch, *axes), sizes) for axes in matrices)
        other_loads = [load for load in self.loads() if all(load is not operand.element for operand in self.operands)]
        return elements * self.format.dtype.bytes + self._distinct_bytes([*other_loads, *self.stores], sizes)

    def outline(self, sizes: Sizes) -> str:
        return f"{self.format} {super().outline(sizes)}" if self.layouts else super().outline(sizes)

    @property
    def tag(self) -> str:
        return "AttentionProblem" if self.layouts else "DecodeAttention"

    def _key_parts(self) -> Sequence[Part]:
        axes = self.batch, self.query, self.key, self.depth, self.column
        if self.layouts:
            return self.format, *axes, *self.layouts, self.score, self.zero_nan_weights
        return *axes, *(operand.element for operand in self.operands), self.score, self.zero_nan_weights

    def access_pattern(self, sizes: Sizes) -> Part:
        if not self.layouts:
            return super().access_pattern(sizes)
        return self.score.depends_on(self.query)  # As a causal mask does, which lets tiles be skipped.
