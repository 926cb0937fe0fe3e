"""An output that depends on random draws can only be as near to onnxruntime's as two of its own runs are."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np

from mlcc.ir import Array
from mlcc.verify.comparison import Comparison, compare
from mlcc.verify.quantised import MARGIN
from mlcc.verify.reference import Reference

log = logging.getLogger("mlcc")

_RUNS = 8


def compare_random_outputs(
    reference: Reference,
    feeds: Mapping[str, Array],
    expected: Mapping[str, Array],
    found: Mapping[str, Array],
    plain: Mapping[str, Comparison],
) -> dict[str, Comparison]:
    """New comparisons for the failed outputs that differ between runs of onnxruntime."""
    failed = [name for name, result in plain.items() if not result.passed and found[name].dtype == expected[name].dtype]
    runs = [reference.run(feeds) for _ in range(_RUNS if failed else 0)]

    comparisons = {}
    for name in failed:
        own = expected[name].astype(np.float64)
        errors = [compare(run[name].astype(np.float64), own, np.inf).error for run in runs]
        if None in errors:
            log.warning("%r is not compared, since even its shape is random; turn the noise off to check it", name)
            comparisons[name] = Comparison(None, np.inf)
        elif (spread := max(filter(None, errors), default=0)) * MARGIN > plain[name].bound:
            log.warning("%r is random, so its bound is %g times what onnxruntime's own runs differ by", name, MARGIN)
            comparisons[name] = compare(found[name].astype(np.float64), own, MARGIN * spread)
    return comparisons
