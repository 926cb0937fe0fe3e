"""Gradient-boosted trees that learn how far an estimate is off, from features that transfer between shapes."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from mlcc.ir import Array
from mlcc.problems import Work
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import Backend
from mlcc.targets.template import Schedule

Features: TypeAlias = Mapping[str, float]

EXPERIENCE_FOLDER = Path(__file__).parent / "experience"

_FEWEST_EXAMPLES = 24


@dataclass(frozen=True)
class Example:
    """A timed schedule."""

    template: str
    features: Features
    residual: float  # The logarithm of its time over its estimate.
    weight: float

    @staticmethod
    def of(template: str, features: Features, time_us: float, best_us: float) -> Example:
        """It matters little how bad a bad schedule is, so those near their task's best time weigh most."""
        return Example(template, features, math.log(time_us / features["estimate_us"]), (best_us / time_us) ** 2)


def features_of(task: Task, work: Work, schedule: Schedule, estimate_us: float, backend: Backend) -> Features:
    """The knobs, the estimate against the roofline, and whatever the template adds."""
    knobs: dict[str, float] = {}
    for name, value in schedule.knobs.items():
        knobs |= {name: value} if isinstance(value, int) else {f"{name}={value}": 1}

    own = backend.templates[schedule.template].features(task.problem, schedule.knobs, task.sizes)
    rates = {"bytes_per_us": work.bytes / estimate_us, "multiply_adds_per_us": work.multiply_adds / estimate_us}
    return {**(own or knobs), **rates, "estimate_us": estimate_us}


class CostModel:
    """Trees for each template. One with too few examples is left to its estimate."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        by_template = defaultdict(list)
        for example in examples:
            by_template[example.template].append(example)
        self._trees = {name: _Trees(own) for name, own in by_template.items() if len(own) >= _FEWEST_EXAMPLES}

    def predict(self, templates: Sequence[str], features: Sequence[Features]) -> Array:
        """The microseconds of each schedule, given its template and its features."""
        times = np.array([row["estimate_us"] for row in features], np.float64)
        for name, trees in self._trees.items():
            if rows := [row for row, template in enumerate(templates) if template == name]:
                times[rows] *= np.exp(trees.residuals([features[row] for row in rows]))
        return times


class _Trees:
    def __init__(self, examples: Sequence[Example]) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor  # It takes a second to import.

        self._names = _names(examples)
        self._regressor = HistGradientBoostingRegressor(
            max_iter=100, learning_rate=0.1, max_leaf_nodes=16, min_samples_leaf=8, early_stopping=False, random_state=0
        )
        matrix = self._matrix([example.features for example in examples])
        residuals = [example.residual for example in examples]
        with _one_thread():
            self._regressor.fit(matrix, residuals, [example.weight for example in examples])

    def residuals(self, features: Sequence[Features]) -> Array:
        with _one_thread():
            return np.asarray(self._regressor.predict(self._matrix(features)))

    def _matrix(self, features: Sequence[Features]) -> Array:
        return np.array([[row.get(name, 0.0) for name in self._names] for row in features])


def _names(examples: Iterable[Example]) -> list[str]:
    return sorted({name for example in examples for name in example.features})


def _one_thread() -> Any:
    """OpenMP's spinning threads crawl while compilers have every core."""
    return _thread_pools().limit(limits=1, user_api="openmp")


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def read_experience(backend: Backend) -> list[Example]:
    """The examples that mlcc ships, less those of templates that have changed since."""
    path = EXPERIENCE_FOLDER / f"{backend.target}.json"
    tables = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return [
        Example(name, dict(zip(table["features"], values, strict=True)), residual, weight)
        for name, table in tables.items()
        if name in backend.templates and table["version"] == backend.templates[name].version
        for residual, weight, *values in table["rows"]
    ]


def format_experience(examples: Sequence[Example], backend: Backend) -> str:
    """What `read_experience` reads."""
    tables = {}
    for template in sorted({example.template for example in examples}):
        own = [example for example in examples if example.template == template]
        names = _names(own)
        rows = []
        for example in own:
            values = example.residual, example.weight, *(example.features.get(name, 0) for name in names)
            rows.append([json.loads(f"{value:.3g}") for value in values])
        tables[template] = {"version": backend.templates[template].version, "features": names, "rows": rows}
    return json.dumps(tables, separators=(",", ":")).replace("],[", "],\n[") + "\n"
