"""Fits the rates of the wgmma time estimate to measured timings, and says how well the estimate then chooses.

    python -m benchmarks.fit_estimates

data/reference_sweep.csv has 2,021 checked H100 timings of a hand-written kernel with the same pipeline: fp16, bias
and ReLU, each launch chained behind itself with cold weights.
"""

from __future__ import annotations

import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from mlcc.targets.cuda.templates.wgmma_costs import Load, Rates, estimate_us
from mlcc.targets.gpus import DEFAULT_TARGET

DATA = Path(__file__).parent / "data"
Space = list[tuple[Load, float]]  # The timed schedules of one problem.


def reference_spaces() -> list[Space]:
    spaces: dict[tuple[str, ...], Space] = defaultdict(list)
    with (DATA / "reference_sweep.csv").open() as file:
        for row in csv.DictReader(file):
            spaces[tuple(row.values())[:8]].append((_reference_load(row), float(row["pdl_us"])))
    return list(spaces.values())


def _reference_load(row: dict[str, str]) -> Load:
    m, n, k, tile_m, tile_n, stages, consumers, split = (
        int(row[name]) for name in ("m", "n", "k", "tile_m", "tile_n", "stages", "consumers", "split_k")
    )
    shared = stages * (tile_m + tile_n) * 128 + (tile_m * tile_n * 4 if split > 1 else 16384 * consumers) + 1200
    persistent = row["schedule"] != "one_tile"
    inputs = int(row["batch"]) * int(row["size"]) ** 2 * k // 9 if row["op"] != "gemm" else m * k
    return Load(
        tiles=-(-m // tile_m) * -(-n // tile_n),
        steps=-(-k // (64 * split)),
        tile_m=tile_m,
        tile_n=tile_n,
        consumers=consumers,
        turns=2 if row["schedule"] == "pingpong" else 1,
        depth_groups=1,
        cluster=split,
        stages=stages,
        persistent=persistent,
        resident=1 if persistent else max(1, min(DEFAULT_TARGET.shared_bytes_per_multiprocessor // shared, 3)),
        left_bytes=min(tile_m, m) * 128,
        right_bytes=tile_n * 128,
        epilogue_instructions=4,
        epilogue_bytes=2,
        weight_bytes=2 * n * k,
        activation_bytes=2 * (inputs + m * n),
    )


def fit(spaces: Sequence[Space]) -> Rates:
    """Least squares on log times. Near-best schedules count most, and each rate is drawn towards its present value."""
    start = np.log(astuple(Rates()))

    def residuals(logs: np.ndarray) -> list[float]:
        rates, errors = Rates(*np.exp(logs)), list(0.1 * (logs - start))
        for space in spaces:
            best = min(time for _, time in space)
            errors += [math.log(estimate_us(load, DEFAULT_TARGET, rates) / time) * best / time for load, time in space]
        return errors

    return Rates(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=30).x))


def regret(spaces: Sequence[Space], rates: Rates, tries: int) -> float:
    """How much slower the best of the first `tries` choices is than the best of all (a geometric mean)."""
    logs = []
    for space in spaces:
        ranked = sorted(space, key=lambda timed: estimate_us(timed[0], DEFAULT_TARGET, rates))
        logs.append(math.log(min(time for _, time in ranked[:tries]) / min(time for _, time in space)))
    return math.exp(sum(logs) / len(logs)) - 1


def main() -> None:
    spaces = reference_spaces()
    fitted = fit(spaces)
    for label, rates in (("present", Rates()), ("fitted", fitted)):
        print(
            f"{label}: first choice {regret(spaces, rates, 1):.1%} off, best of four {regret(spaces, rates, 4):.1%} off"
        )
    for name, value in asdict(fitted).items():
        print(f"    {name}: float = {value:.3g}")


if __name__ == "__main__":
    main()
