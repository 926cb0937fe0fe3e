"""The docs' tables for CPUs, as Markdown, from what `python -m benchmarks.cpu --start-up --json` saved in data/cpu/."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.cpu import ENGINES, SCOREBOARD
from benchmarks.tables import paragraph, table

DATA = Path(__file__).parent / "data" / "cpu"


def speed(name: str) -> list[str]:
    run = _load(name)
    rows = [
        [row["model"], *(_figure(row["ms"][engine]) for engine in ENGINES), f"{row['speed_up']:.2f}"]
        for row in run["rows"]
    ]
    threads = "one thread" if run["threads"] == 1 else f"{run['threads']} threads"
    source = f"Milliseconds per run on {run['processor']}, {run['target']}, with {threads}."
    peers = f"The peers are onnxruntime {run['versions']['onnxruntime']} and OpenVINO {run['versions']['openvino']}."
    blocks = [paragraph(f"{source} {peers}"), table(["Model", "mlcc", "onnxruntime", "OpenVINO", "Speed-up"], rows)]
    if ratios := [row["speed_up"] for row in run["rows"] if row["model"] in SCOREBOARD]:
        blocks.append(f"The geometric mean of the first {len(ratios)} is {statistics.geometric_mean(ratios):.2f}.")
    return blocks


def start_up(name: str) -> list[str]:
    def cell(figures: dict[str, float]) -> str:
        return f"{figures['ms']:.0f} ms, {figures['peak_mb']} MB"

    rows = [[row["model"], *(cell(row["start_up"][engine]) for engine in ENGINES)] for row in _load(name)["rows"]]
    return [table(["Model", "mlcc", "onnxruntime", "OpenVINO"], rows)]


def headline(name: str) -> list[str]:
    run = _load(name)
    ratios = [row["speed_up"] for row in run["rows"]]
    return [
        paragraph(
            f"On a CPU ({run['processor']}, {run['threads']} threads, float32, untuned), [{len(ratios)} models]"
            f"(docs/cpu.md#speed) ran at {min(ratios):.2f} to {max(ratios):.2f} times the speed of the better of "
            f"onnxruntime and OpenVINO. The geometric mean is {statistics.geometric_mean(ratios):.2f}."
        )
    ]


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def _load(name: str) -> Any:
    return json.loads((DATA / f"{name}.json").read_bytes())
