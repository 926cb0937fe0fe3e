"""The docs' tables for CPUs, as Markdown, from what benchmarks.cpu and benchmarks.quantised saved in data/cpu/."""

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


def agreement() -> list[str]:
    rows = _load("quantised")["images"]["rows"]
    source = (
        "ResNet-50 on 1,000 crops of eight photographs from scikit-image and scikit-learn, after calibrating on 64 "
        "crops of seven others. The figures are the shares of crops whose top class is the float model's: among all, "
        f"and among the {rows[0]['sure']} to which that model gives over half its probability."
    )
    cells = [
        [row["format"], row["method"], f"{row['mb']:.0f}", f"{row['agreement']:.1%}", f"{row['agreement_if_sure']:.1%}"]
        for row in rows[1:]
    ]
    return [paragraph(source), table(["Format", "Method", "File, MB", "All", "Where it is sure"], cells)]


def perplexity() -> list[str]:
    def title(row: dict[str, Any]) -> str:
        if row["format"] in ("float32", "w8"):
            return str(row["format"])
        return f"{row['format']}, {'calibrated' if row['calibrated'] else 'plain rounding'}"

    run = _load("quantised")["text"]
    source = (
        "SmolLM2-135M-Instruct on 24 passages of 256 tokens from the second half of Python's language reference, after "
        "calibrating on 16 from its first half. The time is for one token with no cache, on "
        f"{run['processor']} with {run['threads']} threads."
    )
    cells = [[title(x), f"{x['mb']:.0f}", f"{x['perplexity']:.2f}", f"{x['token_ms']:.1f}"] for x in run["rows"]]
    return [paragraph(source), table(["Format", "File, MB", "Perplexity", "ms"], cells)]


def quantised_speed() -> list[str]:
    run, cells = _load("quantised")["speed"], []
    for row in run["rows"]:
        own, peer, wide = (row["ms"][engine] for engine in ("mlcc", "onnxruntime", "float32"))
        cells.append(
            [row["model"], _figure(own), _figure(peer), f"{peer / own:.2f}", _figure(wide), f"{wide / own:.2f}"]
        )
    headings = ["Model", "mlcc", "onnxruntime", "Speed-up", "mlcc on the float file", "Speed-up"]
    return [f"Milliseconds per run on {run['processor']}, with {run['threads']} threads.", table(headings, cells)]


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def _load(name: str) -> Any:
    return json.loads((DATA / f"{name}.json").read_bytes())
