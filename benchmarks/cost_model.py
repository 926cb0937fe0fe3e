"""Says how well the cost model chooses for a shape that it has never seen, beside the estimate alone and random search.

    python -m benchmarks.cost_model

Each shape of data/reference_sweep.csv (see fit_estimates.py) was timed exhaustively on an H100. Each is held out in
turn, and the trees learn from the others. The estimate's own rates were fitted to all of these shapes, so
`--refit-estimate` also fits those again, each time without the quarter of the shapes that has the held-out one.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence

import numpy as np

from benchmarks.fit_estimates import Space, fit, reference_spaces
from mlcc.targets.cuda.templates.gemm.wgmma_costs import WgmmaRates, estimate_us, features_of
from mlcc.targets.gpus import DEFAULT_TARGET
from mlcc.tuning.cost_model import CostModel, Example, Features

TRIES = (1, 4)
FOLDS = 4
TEMPLATE = "wgmma"


def features(space: Space, rates: WgmmaRates) -> list[Features]:
    return [
        {**features_of(launch, DEFAULT_TARGET), "estimate_us": estimate_us(launch, DEFAULT_TARGET, rates)}
        for launch, _ in space
    ]


def predict_held_out(space: Space, others: Sequence[Space], rates: WgmmaRates) -> np.ndarray:
    examples = [
        Example.of(TEMPLATE, figures, time, min(time for _, time in other))
        for other in others
        for figures, (_, time) in zip(features(other, rates), other, strict=True)
    ]
    return CostModel(examples).predict([TEMPLATE] * len(space), features(space, rates))


def loss(space: Space, predictions: Sequence[float] | np.ndarray, tries: int) -> float:
    """The logarithm of how much slower the best of the first choices is than the best of all."""
    times = np.array([time for _, time in space])
    return math.log(times[np.argsort(predictions, kind="stable")[:tries]].min() / times.min())


def random_loss(space: Space, tries: int) -> float:
    """The exact mean of `loss` over all orders."""
    times, count = sorted(time for _, time in space), len(space)
    chances = (math.comb(count - 1 - rank, tries - 1) / math.comb(count, tries) for rank in range(count))
    return sum(chance * math.log(time / times[0]) for chance, time in zip(chances, times, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--refit-estimate", action="store_true")
    options = parser.parse_args()
    spaces = reference_spaces()
    losses: dict[str, list[list[float]]] = {"Random": [], "Estimate": [], "Estimate and trees": []}
    folds = [[space for number, space in enumerate(spaces) if number % FOLDS != fold] for fold in range(FOLDS)]
    fitted = [fit(known) if options.refit_estimate else WgmmaRates() for known in folds]
    for number, space in enumerate(spaces):
        others = [other for other in spaces if other is not space]
        rates = fitted[number % FOLDS]
        estimates = [figures["estimate_us"] for figures in features(space, rates)]
        predictions = predict_held_out(space, others, rates)
        losses["Random"].append([random_loss(space, tries) for tries in TRIES])
        losses["Estimate"].append([loss(space, estimates, tries) for tries in TRIES])
        losses["Estimate and trees"].append([loss(space, predictions, tries) for tries in TRIES])
    print(
        f"{len(spaces)} shapes, {sum(map(len, spaces))} timings. Time over the best schedule's, as geometric means:\n"
    )
    print("| Ranking | First choice | Best of four |\n|---|--:|--:|")
    for name, rows in losses.items():
        print(f"| {name} | " + " | ".join(f"{math.exp(mean) - 1:.1%}" for mean in np.mean(rows, axis=0)) + " |")


if __name__ == "__main__":
    main()
