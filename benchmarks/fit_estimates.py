"""Fits the rates of the templates' time estimates to measured timings, and says how well they then choose.

    python -m benchmarks.fit_estimates                                # to data/reference_sweep.csv
    python -m benchmarks.fit_estimates FOLDER ... --records all.jsonl  # to what benchmarks.tune_zoo measured

The sweep has 2,021 checked H100 timings of a hand-written kernel with the wgmma template's pipeline: fp16, bias and
ReLU, each launch chained behind itself with cold weights.
"""

from __future__ import annotations

import argparse
import csv
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

from benchmarks.tune_zoo import measurements
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.templates.gemm.wgmma_costs import LaunchProfile, WgmmaRates, estimate_us
from mlcc.targets.cuda.templates.nests import warp_costs as nest_costs
from mlcc.targets.gpus import DEFAULT_TARGET

BACKEND = find_backend(DEFAULT_TARGET.name)
DATA = Path(__file__).parent / "data"
Space = list[tuple[Any, float]]  # The timed schedules of one problem, as inputs of a model.
Model = Callable[[Any, Any], float]


def reference_spaces() -> list[Space]:
    spaces: dict[tuple[str, ...], Space] = defaultdict(list)
    with (DATA / "reference_sweep.csv").open() as file:
        for row in csv.DictReader(file):
            spaces[tuple(row.values())[:8]].append((_reference_profile(row), float(row["pdl_us"])))
    return list(spaces.values())


def _reference_profile(row: dict[str, str]) -> LaunchProfile:
    m, n, k, tile_m, tile_n, stages, consumers, split = (
        int(row[name]) for name in ("m", "n", "k", "tile_m", "tile_n", "stages", "consumers", "split_k")
    )
    shared = stages * (tile_m + tile_n) * 128 + (tile_m * tile_n * 4 if split > 1 else 16384 * consumers) + 1200
    persistent = row["schedule"] != "one_tile"
    inputs = int(row["batch"]) * int(row["size"]) ** 2 * k // 9 if row["op"] != "gemm" else m * k
    return LaunchProfile(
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


def wgmma_model(launch: LaunchProfile, rates: WgmmaRates) -> float:
    return estimate_us(launch, DEFAULT_TARGET, rates)


def nest_model(arguments: tuple[Any, ...], rates: nest_costs.NestRates) -> float:
    return nest_costs.time_us(*arguments, rates)


def measured_spaces(tuned: Sequence[Any]) -> tuple[list[Space], list[Space]]:
    """The tuner's spaces as inputs of `wgmma_model`, and of `nest_model`."""
    gemms, nests = [], []
    for space in tuned:
        gemms.append([])
        nests.append([])
        for schedule, time in space.times.items():
            template = BACKEND.templates[schedule.template]
            arguments = space.task.problem, schedule.knobs, space.task.sizes
            if schedule.template == "wgmma":
                gemms[-1].append((template.profile(*arguments), time))
            elif schedule.template.endswith("_nest"):
                with mock.patch.object(nest_costs, "time_us") as model:
                    template.estimate(*arguments)
                nests[-1].append((model.call_args.args, time))
    return [space for space in gemms if space], [space for space in nests if space]


def fit(spaces: Sequence[Space], present: Any = None, model: Model = wgmma_model) -> Any:
    """Least squares on log times. Near-best schedules count most, and each rate is drawn towards its present value."""
    present = present or WgmmaRates()
    start = np.log(astuple(present))

    def residuals(logs: np.ndarray) -> list[float]:
        rates, errors = type(present)(*np.exp(logs).tolist()), list(0.1 * (logs - start))
        for space in spaces:
            best = min(time for _, time in space)
            errors += [math.log(model(launch, rates) / time) * best / time for launch, time in space]
        return errors

    return type(present)(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=30).x))


def regret(spaces: Sequence[Space], rates: Any, tries: int, model: Model = wgmma_model) -> float:
    """How much slower the best of the first `tries` choices is than the best of all (a geometric mean)."""
    logs = []
    for space in spaces:
        ranked = sorted(space, key=lambda timed: model(timed[0], rates))
        logs.append(math.log(min(time for _, time in ranked[:tries]) / min(time for _, time in space)))
    return math.exp(sum(logs) / len(logs)) - 1


def report(spaces: Sequence[Space], present: Any, model: Model) -> None:
    fitted = fit(spaces, present, model)
    print(f"{type(present).__module__}: {sum(map(len, spaces))} timings of {len(spaces)} problems")
    for label, rates in (("present", present), ("fitted", fitted)):
        first, four = (regret(spaces, rates, tries, model) for tries in (1, 4))
        print(f"  {label}: first choice {first:.1%} off, best of four {four:.1%} off")
    for name, value in asdict(fitted).items():
        print(f"    {name}: float = {value:.3g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--records", type=Path)
    parser.add_argument("--precision", nargs="+", default=["fp16"])
    options = parser.parse_args()
    if not options.records:
        return report(reference_spaces(), WgmmaRates(), wgmma_model)
    gemms, nests = measured_spaces(measurements(options.records, options.folders, options.precision, BACKEND))
    report(gemms, WgmmaRates(), wgmma_model)
    return report(nests, nest_costs.NestRates(), nest_model)


if __name__ == "__main__":
    main()
