"""Times mlcc beside onnxruntime and OpenVINO on this machine's CPU, in strict float32 and untuned.

    python -m benchmarks.cpu [NAME ...] [--threads N] [--json FILE] [--profile] [--start-up]

A name is a folder of --folder with model.onnx and inputs.npz. Those of the scoreboard are exported if they are missing.
The engines take turns, so that noise hits all alike, and only their ratios carry over to another machine.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import mlcc
from mlcc.runtime.cpu import find_cpu
from mlcc.targets.cpu.levels import find_level

Feeds = Mapping[str, Any]
Engine = Callable[[], Any]  # Runs once, and returns the first output.

SCOREBOARD = ["resnet50_b1", "mobilenetv2_b1", "csrnet_b1", "bert_b1", "vit_b1", "gpt2_s512"]
PRETRAINED = ["minilm", "dinov2_dy", "whisper_dy", "piper"]
SAMPLE = "cnn"
MOST_ERROR = 1e-4
ROOT = Path(__file__).parents[1]


def open_mlcc(folder: Path, feeds: Feeds, threads: int) -> Engine:
    model = mlcc.load(folder / "cpu", threads=threads)
    return lambda: model.run(None, feeds)[0]


def open_onnxruntime(folder: Path, feeds: Feeds, threads: int) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def open_openvino(folder: Path, feeds: Feeds, threads: int) -> Engine:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # It then reports nothing home.
    import openvino

    core = openvino.Core()
    network = core.read_model(folder / "model.onnx")
    network.reshape({name: list(value.shape) for name, value in feeds.items()})
    # Left alone, it computes in bfloat16 where the processor has that.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


ENGINES = {"mlcc": open_mlcc, "onnxruntime": open_onnxruntime, "openvino": open_openvino}


def export(name: str, parent: Path) -> None:
    folder = parent / name
    if name == SAMPLE:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, ROOT / "samples" / "make_cnn.py", folder / "model.onnx"], check=True)
        np.savez(folder / "inputs.npz", image=np.random.default_rng(0).standard_normal((1, 3, 32, 32), np.float32))
    elif name in SCOREBOARD:
        subprocess.run([sys.executable, "-m", "benchmarks.zoo", parent, name], check=True)
    else:
        subprocess.run([sys.executable, ROOT / "tests" / "models" / "export.py", parent, name], check=True)
    if name == "piper":  # A sentence of two seconds, with its noise scaled to zero.
        ids = np.stack([np.random.default_rng(0).integers(14, 60, 32), np.zeros(32, np.int64)], 1).reshape(1, -1)
        np.savez(folder / "inputs.npz", input=ids, input_lengths=np.array([64]), scales=np.float32([0, 1, 0]))


def build(folder: Path, feeds: Feeds, target: str) -> float:
    """Compiles for the shapes of the inputs, and returns the seconds that it took."""
    began = time.perf_counter()
    shapes = {name: array.shape for name, array in feeds.items()}
    mlcc.compile(folder / "model.onnx", target, folder / "cpu", "fp32", shapes=shapes, bounds=1024)
    return time.perf_counter() - began


def check(engines: Mapping[str, Engine]) -> dict[str, float]:
    """Each one's relative error against onnxruntime. A wrong result ends the benchmark."""
    expected = engines["onnxruntime"]().astype(np.float64)
    errors = {name: float(np.linalg.norm(run() - expected) / np.linalg.norm(expected)) for name, run in engines.items()}
    if not errors["mlcc"] <= MOST_ERROR:
        sys.exit(f"mlcc's result is wrong: its error is {errors['mlcc']:.1e}")
    return errors


def race(engines: Mapping[str, Engine], rounds: int, seconds: float) -> dict[str, float]:
    """Each one's best median of a round, in milliseconds."""
    best = dict.fromkeys(engines, float("inf"))
    for _ in range(rounds):
        for name, run in engines.items():
            time.sleep(0.2)  # The last engine's threads are still spinning.
            run()
            times, end = [], time.perf_counter() + seconds
            while (began := time.perf_counter()) < end:
                run()
                times.append(time.perf_counter() - began)
            best[name] = min(best[name], 1e3 * statistics.median(times))
    return best


def start_up(engine: str, folder: Path, threads: int) -> dict[str, float]:
    """In a new process: the milliseconds to import the engine, load the model and run once; and the peak megabytes."""
    command = [sys.executable, "-m", "benchmarks.cpu", folder.name, "--folder", folder.parent, "--threads", threads]
    printed = subprocess.run([*map(str, command), "--first-run", engine], check=True, capture_output=True).stdout
    return dict(json.loads(printed))


def first_run(engine: str, folder: Path, threads: int) -> None:
    feeds, began = dict(np.load(folder / "inputs.npz")), time.perf_counter()
    ENGINES[engine](folder, feeds, threads)()
    elapsed = time.perf_counter() - began
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps({"ms": round(1e3 * elapsed, 1), "peak_mb": int(status["VmHWM"].split()[0]) // 1024}))


def print_profile(folder: Path, feeds: Feeds, threads: int) -> None:
    """Equal kernels together, the costliest first."""
    kernels = json.loads((folder / "cpu" / "manifest.json").read_bytes())["kernels"]
    times = mlcc.load(folder / "cpu", threads=threads).profile(feeds, seconds=1)
    alike: dict[str, list[tuple[float, Any]]] = {}
    for time_us, kernel in zip(times, kernels, strict=True):
        alike.setdefault(kernel["symbol"], []).append((time_us, kernel))

    for group in sorted(alike.values(), key=lambda group: -sum(time_us for time_us, _ in group))[:24]:
        each, kernel = statistics.mean(time_us for time_us, _ in group), group[0][1]
        share = each * len(group) / sum(times)
        rates = f"{kernel['flops'] / each / 1e3:4.0f} GFLOP/s {kernel['bytes'] / each / 1e3:4.0f} GB/s"
        schedule = " ".join(map(str, [kernel["template"], *kernel["schedule"].values()]))
        print(f"  {share:5.1%} {len(group):3} x {each:7.1f} us {rates}  {kernel['name']}: {schedule}")


def measure(folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    if not (folder / "inputs.npz").exists():
        export(folder.name, folder.parent)
    feeds = dict(np.load(folder / "inputs.npz"))
    row: dict[str, Any] = {"model": folder.name, "compile_s": round(build(folder, feeds, options.target), 1)}

    engines = {name: open_engine(folder, feeds, options.threads) for name, open_engine in ENGINES.items()}
    row |= {"error": check(engines), "ms": race(engines, options.rounds, options.seconds)}
    row["speed_up"] = min(ms for name, ms in row["ms"].items() if name != "mlcc") / row["ms"]["mlcc"]
    print(folder.name, *(f"{name} {ms:.3f}" for name, ms in row["ms"].items()), f"{row['speed_up']:.2f}x", sep="  ")

    if options.start_up:
        row["start_up"] = {name: start_up(name, folder, options.threads) for name in ENGINES}
        print("  first result:", *(f"{name} {x['ms']} ms, {x['peak_mb']} MB;" for name, x in row["start_up"].items()))
    if options.profile:
        print_profile(folder, feeds, options.threads)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description="Time mlcc beside onnxruntime and OpenVINO on this CPU.")
    parser.add_argument("names", nargs="*", default=[*SCOREBOARD, *PRETRAINED, SAMPLE], metavar="NAME")
    parser.add_argument("--folder", type=Path, default=Path("build", "zoo"))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each engine in a round")
    parser.add_argument("--profile", action="store_true", help="also print mlcc's costliest kernels")
    parser.add_argument("--start-up", action="store_true", help="also measure the first result, and peak memory")
    parser.add_argument("--json", type=Path, help="save the results")
    parser.add_argument("--first-run", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_run:
        return first_run(options.first_run, options.folder / options.names[0], options.threads)

    rows = [measure(options.folder / name, options) for name in options.names]
    if ratios := [row["speed_up"] for row in rows if row["model"] in SCOREBOARD]:
        print(f"geometric mean of {len(ratios)} scoreboard models: {statistics.geometric_mean(ratios):.2f}x")
    if options.json:
        machine = {"processor": find_cpu().name, "target": find_level(options.target).name, "threads": options.threads}
        versions = {peer: version(peer) for peer in ENGINES if peer != "mlcc"}
        results = {"format": 1, **machine, "versions": versions, "rows": rows}
        options.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
