"""Times mlcc's float32 products beside OpenBLAS's, on this machine's CPU.

    python -m benchmarks.blas [--json FILE]

OpenBLAS runs twice: as NumPy calls it, on its own threads, and as the `blas` template does, in the best of its first
few schedules. mlcc's own product is untuned. They take turns, and each one's best round counts.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_info

import mlcc
from mlcc.compiler import lower
from mlcc.ir import Array, Builder, DType
from mlcc.library import write_library
from mlcc.options import Options, Precision
from mlcc.problems import Problem
from mlcc.runtime.cpu import find_cpu
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend
from mlcc.targets.executable import Chooser
from mlcc.targets.template import Schedule

PRODUCTS = {  # Rows, columns and depth.
    "One token": (1, 4096, 4096),
    "Eight tokens": (8, 4096, 1024),
    "BERT's projection": (128, 768, 768),
    "BERT's MLP": (128, 3072, 768),
    "An early 1x1 convolution": (3136, 256, 64),
    "A late 1x1 convolution": (49, 2048, 512),
    "Square": (1024, 1024, 1024),
}
_SCHEDULES, _TURNS, _ROUND_SECONDS = 4, 5, 0.05
_IDLE_SECONDS = 0.15  # For the last one's threads to stop spinning.


def compiled(x: Array, weights: Array, choose: Chooser | None) -> Callable[[], Array]:
    b, backend = Builder(), find_backend("cpu").with_libraries(["blas"])
    graph = b.finish({"y": b.matmul(b.input("x", DType.FLOAT32, x.shape), b.constant(weights))})
    program = lower(graph, Options(Precision.FP32, level=1), Database.load(backend), choose=choose)
    with TemporaryDirectory() as folder:
        write_library(Path(folder), "product", program, backend, {})
        model = mlcc.load(folder)
    return lambda: model.run(None, {"x": x})[0]


def offloaded(number: int, _: Problem, schedules: Sequence[Schedule]) -> Schedule:
    return [schedule for schedule in schedules if schedule.template == "blas"][: number + 1][-1]


def round_us(run: Callable[[], Array]) -> float:
    run()
    start, runs = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS:
        run()
        runs += 1
    return elapsed / runs * 1e6


def measure(rows: int, columns: int, depth: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal(shape, np.float32) for shape in ((rows, depth), (depth, columns)))
    engines = {
        "mlcc": [compiled(x, weights, None)],
        "template": [compiled(x, weights, partial(offloaded, number)) for number in range(_SCHEDULES)],
        "numpy": [partial(np.matmul, x, weights)],
    }
    expected = x.astype(np.float64) @ weights
    if any(
        np.linalg.norm(run() - expected) > 1e-5 * np.linalg.norm(expected) for own in engines.values() for run in own
    ):
        raise SystemExit(f"a product of {rows}x{columns}x{depth} is wrong")

    best = dict.fromkeys(engines, np.inf)
    for _ in range(_TURNS):
        time.sleep(_IDLE_SECONDS)
        for name, runs in engines.items():
            best[name] = round(min(best[name], *map(round_us, runs)), 1)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description="Time mlcc's products beside OpenBLAS's.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    products = {}
    for name, shape in PRODUCTS.items():
        products[name] = {"shape": shape, **measure(*shape)}
        print(name, products[name], flush=True)
    if options.json:
        versions = sorted({pool["version"] for pool in threadpool_info() if pool["internal_api"] == "openblas"})
        device = f"{find_cpu().name}, {len(os.sched_getaffinity(0))} threads"
        saved = {"format": 1, "device": device, "openblas": versions, "products": products}
        options.json.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
