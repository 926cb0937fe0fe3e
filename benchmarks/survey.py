"""Hunts for cliffs: compiles many architectures, and ranks their kernels by the time that they take beyond the least.

    python -m benchmarks.survey [ARCHITECTURE ...] [--target sm_90] [--json FILE]

For a GPU the times are predictions, at fp16. For a CPU they are measured, once the result has matched onnxruntime's.
"""

from __future__ import annotations

import argparse
import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnxruntime

import mlcc
from mlcc.building import analyse
from mlcc.description import Json
from mlcc.flags import parse_options
from mlcc.runtime.cpu import find_cpu
from mlcc.targets.backend import Backend, find_backend
from mlcc.targets.cpu.templates.costs import CORES
from mlcc.verify.comparison import compare

_MOST_ERROR = 1e-4
_SHOWN = 30


@dataclass(frozen=True)
class Timing:
    """All of a model's kernels that have one name, template and amount of work."""

    model: str
    kernel: str
    template: str
    node: str
    count: int
    time_us: float
    least_us: float  # Their rooflines, and what any launch costs.
    share: float  # Of the model's time.

    @property
    def lost_share(self) -> float:
        return self.share * (1 - self.least_us / self.time_us)


def export(name: str, folder: Path) -> None:
    import torch

    from benchmarks import zoo
    from benchmarks.architectures import ARCHITECTURES

    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    folder.mkdir(parents=True, exist_ok=True)
    zoo.save(zoo.as_if_trained(model).eval(), inputs, folder)


def predicted_kernels(folder: Path, backend: Backend) -> list[Json]:
    return list(analyse(folder / "model.onnx", "model", parse_options("fp16", {}), backend).manifest["kernels"])


def measured_kernels(folder: Path, backend: Backend) -> list[Json]:
    """Their rooflines are scaled from the typical processor's cores to this one's."""
    build, feeds = (
        mlcc.compile(folder / "model.onnx", backend.target, folder / "cpu"),
        dict(np.load(folder / "inputs.npz")),
    )
    expected = onnxruntime.InferenceSession(folder / "model.onnx").run(None, feeds)[0]
    with mlcc.load(build) as model, model.context() as context:
        if fault := compare(context.run(None, feeds)[0], expected, _MOST_ERROR).fault:
            raise SystemExit(f"{folder.name} is wrong: {fault}")
        times = context.profile(feeds, seconds=1)

    kernels, fewer = json.loads((build / "manifest.json").read_bytes())["kernels"], CORES / len(os.sched_getaffinity(0))
    return [x | {"time_us": us, "roofline_us": x["roofline_us"] * fewer} for x, us in zip(kernels, times, strict=True)]


def timings_of(name: str, kernels: list[Json], backend: Backend) -> list[Timing]:
    alike: dict[tuple[str, str, int, int], list[Json]] = {}
    for kernel in kernels:
        alike.setdefault((kernel["name"], kernel["template"], kernel["flops"], kernel["bytes"]), []).append(kernel)

    total_us, timings = sum(kernel["time_us"] for kernel in kernels), []
    for (title, template, *_), own in alike.items():
        time_us, least_us = sum(x["time_us"] for x in own), len(own) * (own[0]["roofline_us"] + backend.least_launch_us)
        node = next(iter(own[0]["nodes"]), "")
        timings.append(
            Timing(name, title, template, node, len(own), round(time_us, 2), round(least_us, 2), time_us / total_us)
        )
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank the kernels of many architectures by time over roofline.")
    parser.add_argument(
        "names", nargs="*", metavar="ARCHITECTURE", help="by default, all of benchmarks/architectures.py"
    )
    parser.add_argument("--target", default="sm_90")
    parser.add_argument("--folder", type=Path, default=Path("build", "survey"))
    parser.add_argument("--json", type=Path, help="save each model's time, and the worst kernels")
    options = parser.parse_args()
    if not options.names:
        from benchmarks.architectures import ARCHITECTURES

        options.names = list(ARCHITECTURES)

    backend = find_backend(options.target)
    timings: list[Timing] = []
    models = {}
    for name in options.names:
        if not (options.folder / name / "inputs.npz").exists():
            export(name, options.folder / name)
        kernels = (measured_kernels if backend.is_host else predicted_kernels)(options.folder / name, backend)
        timings += (own := timings_of(name, kernels, backend))
        time_us, least_us = sum(x.time_us for x in own), sum(x.least_us for x in own)
        models[name] = {"launches": len(kernels), "time_us": round(time_us, 1), "least_us": round(least_us, 1)}
        print(f"{name:20} {len(kernels):4} launches {time_us:10.0f} us {time_us / least_us:5.1f}x", flush=True)

    worst = sorted((x for x in timings if x.time_us), key=lambda x: -x.lost_share * x.time_us / x.least_us)[:_SHOWN]
    print("\nThe worst kernels, by their share of a model and their time over the least:")
    for x in worst:
        kernels_named = f"{x.count:3} of {x.kernel} ({x.template}), at {x.node}"
        print(f"{x.model:20} {x.share:4.0%} {x.time_us / x.least_us:6.1f}x {kernels_named}")

    lost: defaultdict[str, float] = defaultdict(float)
    for timing in (x for x in timings if x.time_us):
        lost[timing.template] += timing.lost_share / len(models)
    print(
        "\nThe share of a model's time that is beyond the least:",
        *(f"{x} {lost[x]:.1%}" for x in sorted(lost, key=lambda x: -lost[x])),
        sep="\n  ",
    )

    if options.json:
        device = f"{find_cpu().name}, {len(os.sched_getaffinity(0))} threads" if backend.is_host else backend.card
        saved = {"format": 1, "device": device, "models": models, "worst": [asdict(x) for x in worst[:10]]}
        options.json.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
