"""TfIdfVectorizer: counts the n-grams of integer tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.lookup import look_up
from mlcc.importer.operators.ml_features import as_rows, refuse_strings
from mlcc.importer.registry import operator
from mlcc.ir import Array, DType, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc


@operator("TfIdfVectorizer")
def count_ngrams(
    b: Lowering,
    x: Node,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Node:
    refuse_strings(pool_strings=pool_strings)
    one_of(mode, "mode", "TF", "IDF", "TFIDF")
    require(1 <= min_gram_length <= max_gram_length and max_skip_count >= 0, "the lengths or skips are out of order")
    require(ngram_indexes and min(ngram_indexes) >= 0, "ngram_indexes must list columns")
    rows, width = as_rows(b, x), max(ngram_indexes) + 1

    counts = b.full((rows.shape[0], width + 1), 0, DType.INT32)  # The last column collects what is not in the pool.
    for grams, columns in _pools(pool_int64s, ngram_counts, ngram_indexes):
        if grams.size and min_gram_length <= grams.shape[1] <= max_gram_length:
            skips = 0 if grams.shape[1] == 1 else min(max_skip_count, ix.upper(rows.shape[1]))
            found = _columns_found(b, rows, grams, columns, skips, width)
            counts = b.add(ops.Scatter((0, None), "add"), counts, b.full(found.shape, 1, DType.INT32), found)

    result = b.cast(b.slice(counts, 1, 0, width), DType.FLOAT32)
    if mode == "IDF":
        result = b.map(lambda count: sc.call("minimum", count, 1), result)
    if mode != "TF" and weights:
        require(len(weights) == len(ngram_indexes), "each n-gram needs one weight")
        by_column = np.zeros(width, np.float32)
        by_column[list(ngram_indexes)] = weights
        result = b.call("multiply", result, b.constant(by_column))
    return result if x.rank == 2 else b.squeeze(result, [0])


def _pools(pool: Sequence[int], starts: Sequence[int], columns: Sequence[int]) -> Iterator[tuple[Array, Array]]:
    """For each length, a row for each n-gram, and their columns in the output."""
    first = 0
    for length, (start, end) in enumerate(itertools.pairwise([*starts, len(pool)]), 1):
        require(0 <= start <= end <= len(pool) and (end - start) % length == 0, "ngram_counts does not fit the pool")
        grams = np.array(pool[start:end], np.int64).reshape(-1, length)
        require(first + len(grams) <= len(columns), "ngram_indexes needs a column for each n-gram")
        yield grams, np.array(columns[first : first + len(grams)], np.int32)
        first += len(grams)


def _columns_found(b: Lowering, rows: Node, grams: Array, columns: Array, skips: int, elsewhere: int) -> Node:
    """The column of the n-gram at each start and skip. A prefix has a number, which is -1 if the pool lacks it."""
    samples, length = rows.shape
    vocabulary, digits = np.unique(grams, return_inverse=True)
    base = len(vocabulary) + 1  # The highest digit is for any other token, and for what lies past the end.
    tokens = look_up(b, rows, vocabulary, np.arange(base - 1, dtype=np.int64), base - 1)

    def tokens_at(place: int) -> Node:
        return b.view(
            tokens,
            (samples, skips + 1, length),
            lambda sample, skip, start: (sample, start + place * (skip + 1)),
            lambda _, skip, start: [length - 1 - start - place * (skip + 1)],
            base - 1,
        )

    first, *later = digits.reshape(grams.shape).T.astype(np.int64)
    keys, prefixes = first, tokens_at(0)
    for place, next_digits in enumerate(later, 1):
        if place > 1:  # Numbered afresh, prefixes of any length fit 64 bits.
            distinct, keys = np.unique(keys, return_inverse=True)
            prefixes = look_up(b, prefixes, distinct, np.arange(len(distinct), dtype=np.int64), -1)
        keys = keys * base + next_digits
        prefixes = b.map(lambda prefix, digit: prefix * base + digit, prefixes, tokens_at(place))
    return b.reshape(look_up(b, prefixes, keys, columns, elsewhere), (samples, (skips + 1) * length))
