"""Times each split on several ranks against one, beside the prediction.

    python -m benchmarks.sharding [MODEL ...] [--json FILE]

On a CPU each rank has one thread. The builds take turns at batch 8. Each one's best round counts,
and their outputs must agree.
"""

from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import mlcc
from mlcc.description.stored import read_manifest
from mlcc.files import read_arrays
from mlcc.runtime.cpu import find_cpu

MODELS = "bert", "resnet50"
SPLITS = "data", "tensor", "pipeline"
_BATCH, _TURNS = 8, 3


def measure(name: str, folder: Path, target: str = "cpu", devices: int = 2) -> dict[str, Any]:
    """The microseconds on one device, and for each split those and the predicted speed-up."""
    model = folder / f"{name}_b{_BATCH}" / "model.onnx"
    if not model.exists():
        from benchmarks import zoo

        module, inputs = getattr(zoo, name)(_BATCH)
        model.parent.mkdir(parents=True, exist_ok=True)
        zoo.save(module.eval().requires_grad_(False), inputs, model.parent)
    feeds = read_arrays(model.with_name("inputs.npz"))
    flags: dict[str, Any] = {"one": {}, **{split: {"devices": devices, "split": split} for split in SPLITS}}
    builds = {x: mlcc.compile(model, target, model.with_name(f"{target}-{x}"), **own) for x, own in flags.items()}

    with ExitStack() as stack:
        loaded = {x: stack.enter_context(mlcc.load(build, threads=1)) for x, build in builds.items()}
        outputs = {x: own.run(None, feeds)[0] for x, own in loaded.items()}
        for split in SPLITS:
            error = np.linalg.norm(outputs[split] - outputs["one"]) / np.linalg.norm(outputs["one"])
            if not error < (1e-4 if target == "cpu" else 1e-2):
                raise SystemExit(f"{name} split by {split} is off by {error:.1e}")
        turns = [
            {x: min(own.benchmark(feeds, rounds=2, replays=1 if target == "cpu" else 20)) for x, own in loaded.items()}
            for _ in range(_TURNS)
        ]

    def row(split: str) -> dict[str, float]:
        plan = read_manifest(builds[split])["sharding"]
        return {
            "us": round(min(x[split] for x in turns)),
            "predicted": round(plan["one_device_us"] / plan["time_us"], 2),
        }

    return {"devices": devices, "one_us": round(min(x["one"] for x in turns)), **{x: row(x) for x in SPLITS}}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time each split on two ranks against one.")
    parser.add_argument("names", nargs="*", metavar="MODEL", default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=Path("build", "zoo"))
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    rows = {name: measure(name, options.folder) for name in options.names}
    print(rows)
    if options.json:
        options.json.write_text(json.dumps({"format": 1, "device": find_cpu().name, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
