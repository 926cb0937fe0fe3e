"""Times mlcc and torch.compile side by side, on checked results.

    python -m benchmarks.scoreboard [NAME ...] [--precision fp16 tf32] [--peer compile max-autotune] [--json FILE]

Modes of the peer that are not run come from the runs in data/ that had this card, and are labelled as cached.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import cases, peers
from benchmarks.cases import MODELS, Case, Row
from benchmarks.runs import baselines, load_runs

SECONDS_TO_TIME_A_PEER = 60


def prepare(zoo_folder: Path, model: str, precisions: list[str]) -> None:
    cases.export(zoo_folder, model)
    for precision in precisions:
        cases.build(zoo_folder, Case(model, precision), "native")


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
    chosen = [Case(name, precision) for precision in options.precision for name in options.names]
    runs, card = load_runs(), peers.measure_card()
    started = {(case, mode): peers.Peer(case.model, case.precision, mode) for case in chosen for mode in options.peer}
    with ProcessPoolExecutor(len(options.names), multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(prepare, options.folder, name, options.precision) for name in options.names}
    ready = {key: peer for key, peer in started.items() if peer.wait_until_ready(deadline)}

    rows = []
    for case in chosen:
        row: Row = {"model": case.model, "precision": case.precision}
        if failure := jobs[case.model].exception():
            print(f"{case.model}: {failure}", file=sys.stderr)
        else:
            row |= cases.measure(options.folder, case, card, profile=options.profile)

        known = baselines(runs, card["card"], case)
        row["peers"] = {f"{cached.mode}, cached": cached.us for cached in known if (case, cached.mode) not in ready}
        for mode in options.peer:
            if (peer := ready.get((case, mode))) and (us := peer.measure(time.monotonic() + SECONDS_TO_TIME_A_PEER)):
                row["peers"][mode] = us
        rows.append(row)

    print("{card}, PyTorch {torch}; measured {tflops} TFLOP/s and {gb_per_s} GB/s\n".format(**card))
    print_table(rows)
    if options.json:
        options.json.write_text(json.dumps({**card, "rows": rows}, indent=1) + "\n")
    sys.exit(not all("us" in row for row in rows))


if __name__ == "__main__":
    main()
