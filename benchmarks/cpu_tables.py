"""The docs' tables for CPUs, as Markdown, from what the benchmarks saved in data/cpu/."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.cpu import ENGINES, SCOREBOARD
from benchmarks.tables import paragraph, table

DATA = Path(__file__).parent / "data" / "cpu"
GENERATION_FORMATS = {"fp32": "float32", "int8": "8 bits", "int4": "4 bits"}
_GENERATORS = ("mlcc", "onnxruntime-genai", "llama.cpp")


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


def blas() -> list[str]:
    run = _load("blas")
    rows = [
        [f"{name}, {'x'.join(map(str, row['shape']))}", f"{row['mlcc']:.0f}"]
        + [f"{row[peer]:.0f} ({row[peer] / row['mlcc']:.2f})" for peer in ("numpy", "template")]
        for name, row in run["products"].items()
    ]
    source = f"Microseconds on {run['device']}, with OpenBLAS {' and '.join(run['openblas'])}."
    headings = ["Rows, columns and depth", "mlcc", "OpenBLAS in NumPy", "OpenBLAS as a template"]
    return [paragraph(f"{source} mlcc's speed-up is in brackets."), table(headings, rows)]


def training() -> list[str]:
    run = _load("training")
    peers = [engine for engine in next(iter(run["ms"].values())) if engine != "mlcc"]
    rows = [
        [name, f"{row['mlcc']:.0f}", *(f"{row[peer]:.0f} ({row[peer] / row['mlcc']:.2f})" for peer in peers)]
        for name, row in run["ms"].items()
    ]
    source = f"Milliseconds for a step on {run['device']}, beside PyTorch {run['torch']}."
    return [paragraph(f"{source} mlcc's speed-up is in brackets."), table(["Model", "mlcc", *peers], rows)]


def sharding() -> list[str]:
    run, splits = _load("sharding"), ("data", "tensor", "pipeline")
    rows = [
        [
            name,
            f"{x['one_us'] / 1e3:.0f}",
            *(f"{x['one_us'] / x[s]['us']:.2f} ({x[s]['predicted']:.2f})" for s in splits),
        ]
        for name, x in run["rows"].items()
    ]
    source = f"The measured speed-up of two ranks over one, each of one thread on {run['device']}, in float32."
    return [paragraph(f"{source} The prediction is in brackets."), table(["Model", "One rank, ms", *splits], rows)]


def generation() -> list[str]:
    run, new, prompts = _load("generation"), [], []
    for row in run["rows"]:
        own, *peers = (row[engine]["tokens_per_s"] for engine in _GENERATORS)
        share = f"{own * row['bytes_per_token'] / row['gb_per_s'] / 1e9:.0%} of {row['gb_per_s']:.0f} GB/s"
        title = GENERATION_FORMATS[row["format"]]
        new.append([title, f"{own:.0f}", *(f"{peer:.0f} ({own / peer:.2f})" for peer in peers), share])
        prompts.append([title, *(str(row[engine]["prompt_tokens_per_s"]) for engine in _GENERATORS)])

    peers_used = " and ".join(f"{engine} {run['versions'][engine]}" for engine in _GENERATORS[1:])
    source = (
        f"New tokens a second on {run['processor']}, {run['target']}, with {run['threads']} threads. mlcc's speed-up "
        f"is in brackets. The peers are {peers_used}."
    )
    return [
        paragraph(source),
        table(["Weights", *_GENERATORS, "mlcc's share of the bandwidth"], new),
        "The prompt, in tokens a second:",
        table(["Weights", *_GENERATORS], prompts),
    ]


def survey() -> list[str]:
    gpu, cpu = _load("survey-sm_90"), _load("survey")

    def cells(run: dict[str, Any], name: str) -> list[str]:
        row = run["models"][name]
        return [_figure(row["time_us"] / 1e3), f"{row['time_us'] / row['least_us']:.1f}"]

    headings = [
        "Architecture",
        "GPU launches",
        "GPU, predicted ms",
        "Over the least",
        "CPU, measured ms",
        "Over the least",
    ]
    rows = [[name, str(row["launches"]), *cells(gpu, name), *cells(cpu, name)] for name, row in gpu["models"].items()]
    return [
        paragraph(f"The GPU is an {gpu['device']} at fp16. The CPU is {cpu['device']}, at float32."),
        table(headings, rows),
    ]


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:#.3g}"


def _load(name: str) -> Any:
    return json.loads((DATA / f"{name}.json").read_bytes())
