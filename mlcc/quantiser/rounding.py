"""Rounds weights to codes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.cluster import KMeans

from mlcc.ir import Array, DType
from mlcc.quantiser.settings import Group, Scheme

_SHRINKINGS = 1.0, 1.06, 0.96, 0.92, 0.88, 0.83, 0.77  # Of the scale at which the peak just fits.
_ROWS_AT_ONCE = 1 << 18  # Weights, so that a search's passes stay in the cache.
_DAMPING = 0.01
_BLOCK = 128
_CLUSTERED = 1 << 18
_FLOAT8 = DType.FLOAT8_E4M3


@dataclass(frozen=True, eq=False)
class Grid:
    """The levels that codes stand for. With 4 bits, one end is longer, and a scale's sign turns it towards the peak."""

    scheme: Scheme
    codebook: Array | None = None  # Rising int8 levels.

    @property
    def longest(self) -> float:
        if self.codebook is not None:
            return float(self.codebook[0])
        return {Scheme.W4: -8, Scheme.FP8: _FLOAT8.largest}.get(self.scheme, 127)

    @cached_property
    def _by_halves(self) -> Array:
        """The nearest level for each half step from -128, between which no choice changes."""
        levels = np.asarray(self.codebook, np.float32)
        return np.asarray(levels[np.abs((np.arange(512)[:, None] + 0.5) / 2 - 128 - levels).argmin(1)])

    def nearest(self, steps: Array) -> Array:
        if self.codebook is not None:
            return np.asarray(self._by_halves[np.clip(steps * 2 + 256, 0, 511).astype(np.int16)])
        if self.scheme is Scheme.FP8:
            return np.asarray(np.clip(steps, -self.longest, self.longest).astype(_FLOAT8.numpy).astype(np.float32))
        return np.asarray(np.clip(np.rint(steps), *((-8, 7) if self.scheme is Scheme.W4 else (-127, 127))))


@dataclass(frozen=True)
class Rounded:
    """A matrix `[rows, depth]` as levels, with a scale for each `group` of a row, or one for all rows."""

    levels: Array
    scales: Array
    group: int

    @property
    def values(self) -> Array:
        return np.asarray(self.levels * _spread(self.scales, self.group, self.levels.shape[1]))


def round_matrix(matrix: Array, grid: Grid, group: Group, *, searches: bool, moments: Array | None) -> Rounded:
    """`moments` is the mean of `x xᵀ`, for the vectors that the matrix multiplies."""
    importance = None if moments is None else np.diag(moments)
    depth = matrix.shape[1]
    length = min(group, depth) if isinstance(group, int) else depth
    weights = matrix.astype(np.float32)

    if group == "tensor":
        scales = _scales(weights.reshape(1, -1), grid, weights.size, searches, None)
    else:
        parts = np.array_split(weights, min(-(-weights.size // _ROWS_AT_ONCE), len(weights)))
        scales = np.concatenate([_scales(part, grid, length, searches, importance) for part in parts])
    scales = scales.astype(matrix.dtype)  # As the file will have them.
    scales[scales == 0] = np.finfo(scales.dtype).smallest_subnormal if scales.dtype == np.float16 else 1

    spread = _spread(scales, length, depth)
    levels = grid.nearest(weights / spread) if moments is None else _compensated(weights, spread, grid, moments)
    return Rounded(levels.astype(_FLOAT8.numpy if grid.scheme is Scheme.FP8 else np.int8), scales, length)


def _spread(scales: Array, group: int, depth: int) -> Array:
    return np.repeat(scales.astype(np.float32), group, 1)[:, :depth]


def _in_groups(matrix: Array, length: int) -> Array:
    return np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % length)]).reshape(len(matrix), -1, length)


def _peaks(groups: Array) -> Array:
    """The value of greatest magnitude in each, with its sign."""
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    return np.asarray(np.where(-low > high, low, high))


def _scales(matrix: Array, grid: Grid, length: int, searches: bool, importance: Array | None) -> Array:
    groups = _in_groups(matrix, length)
    fitting = _peaks(groups) / grid.longest
    if grid.scheme.bits == 8:
        return np.asarray(np.abs(fitting[..., 0]))
    if not searches:
        return np.asarray(fitting[..., 0])

    steps = groups / np.where(fitting == 0, 1, fitting)
    weighting = 1 if importance is None else _in_groups(importance[None].astype(np.float32), length)
    errors = [(np.square(grid.nearest(steps / share) * share - steps) * weighting).sum(-1) for share in _SHRINKINGS]
    return np.asarray(fitting[..., 0] * np.array(_SHRINKINGS, np.float32)[np.argmin(errors, 0)])


def _compensated(weights: Array, scales: Array, grid: Grid, moments: Array) -> Array:
    """GPTQ: rounds a column at a time, the most important first, and has the later columns make up for its error."""
    order = np.argsort(-np.diag(moments), kind="stable")
    hessian = moments[np.ix_(order, order)].astype(np.float64)
    hessian[np.diag_indices_from(hessian)] += _DAMPING * np.diag(hessian).mean() or 1
    factor = np.linalg.cholesky(np.linalg.inv(hessian)).astype(np.float32)

    columns, steps = (np.ascontiguousarray(np.broadcast_to(x, weights.shape).T[order]) for x in (weights, scales))
    levels = np.empty_like(columns)
    for first in range(0, len(columns), _BLOCK):
        end = min(first + _BLOCK, len(columns))
        errors = np.empty((end - first, columns.shape[1]), np.float32)
        for at in range(first, end):
            column = columns[at] - factor[at, first:at] @ errors[: at - first]
            levels[at] = grid.nearest(column / steps[at])
            errors[at - first] = (column - levels[at] * steps[at]) / factor[at, at]
        columns[end:] -= factor[end:, first:end] @ errors
    return np.asarray(levels[np.argsort(order)].T)


def fit_codebook(matrices: Iterable[Array], count: int, group: Group) -> Array:
    """Sixteen int8 levels by k-means, for `count` matrices whose groups have their peaks at -127.

    All layers share them, so that siblings can still become one product.
    """
    random, drawn = np.random.default_rng(0), []
    for matrix in matrices:
        length = min(group, matrix.shape[1]) if isinstance(group, int) else matrix.shape[1]
        rows = matrix[random.integers(len(matrix), size=-(-_CLUSTERED // count // matrix.shape[1]))].astype(np.float32)
        peaks = _peaks(matrix.reshape(1, 1, -1) if group == "tensor" else _in_groups(rows, length))[..., 0]
        drawn.append((rows / _spread(np.where(peaks == 0, 1, peaks), length, rows.shape[1])).ravel())

    start = np.linspace(-127, 112, 16)
    points = np.concatenate([-127 * np.concatenate(drawn), start])[:, None]
    centres = KMeans(16, init=start[:, None], n_init=1).fit(points).cluster_centers_
    return np.asarray(np.sort(np.rint(centres[:, 0])).astype(np.int8))
