"""Times mlcc and torch.compile side by side, on checked results.

    python -m benchmarks.scoreboard [NAME ...] [--precision fp16 tf32] [--peer compile max-autotune] [--json FILE]

Modes of the peer that are not run come from data/peers.json if it has this card, and are labelled as cached.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import mlcc
from benchmarks import peers

MODELS = ["resnet50_b1", "mobilenetv2_b1", "csrnet_b1", "bert_b1", "vit_b1", "gpt2_s512", "resnet50_b32", "bert_b32"]
CACHED_PEERS = Path(__file__).parent / "data" / "peers.json"
Row = dict[str, Any]


def prepare(folder: Path, precisions: list[str]) -> None:
    """Exports the model unless it is there, runs onnxruntime on it, and compiles it."""
    model = folder / "model.onnx"
    if not (folder / "inputs.npz").exists():
        from benchmarks import zoo

        zoo.export(folder.name, folder)
    if not (folder / "expected.npy").exists():
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 4
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        np.save(folder / "expected.npy", session.run(None, dict(np.load(folder / "inputs.npz")))[0])
    for precision in precisions:
        mlcc.compile(model, target="native", output=folder / precision, precision=precision)


def measure(folder: Path, precision: str, card: Row, profile: bool) -> Row:
    feeds, expected = dict(np.load(folder / "inputs.npz")), np.load(folder / "expected.npy")
    manifest = json.loads((folder / precision / "manifest.json").read_text())
    with mlcc.load(folder / precision) as model:
        error = float(np.linalg.norm(model.run(None, feeds)[0] - expected) / np.linalg.norm(expected))
        row: Row = {"model": folder.name, "precision": precision, "error": float(f"{error:.2g}")}
        if not error <= peers.MOST_ERROR:
            return row
        row["us"] = round(statistics.median(model.benchmark(feeds, rounds=15, replays=20)), 1)
        times = model.profile(feeds, seconds=1.5) if profile else []
    kernels = manifest["kernels"]
    tflops = card["tflops"] / (2 if precision == "tf32" else 1)
    flops = sum(kernel["flops"] for kernel in kernels)
    # Of an embedding table, a run may read next to nothing.
    weights_bytes = min(manifest["memory"]["weights_bytes"], sum(kernel["bytes"] for kernel in kernels))
    floor = max(flops / tflops / 1e6, weights_bytes / card["gb_per_s"] / 1e3)
    shown = [
        {key: kernel[key] for key in ("name", "template", "schedule", "flops", "bytes")} | {"us": round(us, 2)}
        for kernel, us in zip(kernels, times, strict=False)
    ]
    return row | {"launches": manifest["launches"], "floor_us": round(floor, 1), "kernels": shown}


def print_table(rows: list[Row]) -> None:
    print("| Model | Precision | mlcc, µs | PyTorch, µs | Speed-up | Floor, µs | Over the floor | Launches | Error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for row in rows:
        cells = [row["model"], row["precision"], row.get("us", "WRONG RESULT")]
        if "us" in row:
            label, peer = min(row["peers"].items(), key=lambda item: item[1], default=("", None))
            cells += [f"{peer} ({label})", f"{peer / row['us']:.2f}"] if peer else ["not measured", ""]
            over = " / ".join(f"{us / row['floor_us']:.1f}" for us in (row["us"], peer) if us)
            cells += [row["floor_us"], over, row["launches"], f"{row['error']:.1e}"]
        print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--precision", nargs="+", default=["fp16", "tf32"], choices=["fp16", "tf32"])
    parser.add_argument("--peer", nargs="*", default=["compile"], choices=list(peers.MODES))
    parser.add_argument("--deadline", type=float, default=420, help="seconds that the peers may take to compile")
    parser.add_argument("--folder", type=Path, default=Path("build/zoo"))
    parser.add_argument("--profile", action="store_true", help="add each kernel's time to the JSON")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()

    deadline = time.monotonic() + options.deadline
    cases = [(name, precision) for precision in options.precision for name in options.names]
    card = peers.measure_card()
    started = {(*case, mode): peers.Peer(*case, mode) for case in cases for mode in options.peer}
    with ProcessPoolExecutor(len(options.names), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(prepare, options.folder / name, options.precision) for name in options.names]
    ready = {key: peer for key, peer in started.items() if peer.wait_until_ready(deadline)}

    cached = json.loads(CACHED_PEERS.read_text()).get(card["card"], {})
    rows = []
    for name, precision in cases:
        if failure := jobs[options.names.index(name)].exception():
            print(f"{name}: {failure}", file=sys.stderr)
            row: Row = {"model": name, "precision": precision}
        else:
            row = measure(options.folder / name, precision, card, options.profile)
        known = cached.get(precision, {}).get(name, {})
        row["peers"] = {f"{mode}, cached": us for mode, us in known.items() if (name, precision, mode) not in ready}
        for mode in options.peer:
            if (peer := ready.get((name, precision, mode))) and (result := peer.measure())["error"] <= peers.MOST_ERROR:
                row["peers"][mode] = result["us"]
        rows.append(row)
    print("{card}, PyTorch {torch}; measured {tflops} TFLOP/s and {gb_per_s} GB/s\n".format(**card))
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps({**card, "rows": rows}, indent=1) + "\n")
    sys.exit(not all("us" in row for row in rows))


if __name__ == "__main__":
    main()
