"""What `mlcc inspect` shows of memory over time, and of what `--memory` and `--devices` cost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from mlcc.description import Json
from mlcc.description.reading import kernels_of_a_run, transfers_of_a_run
from mlcc.report.terminal import print_table, say
from mlcc.report.units import format_bytes, format_flops, format_names

_ROWS, _BAR = 16, 40


def print_memory(manifest: Json) -> None:
    flags = manifest["flags"]
    if flags.get("memory") is not None or flags.get("gradient_of") is not None:
        _print_live_bytes(manifest["kernels"])
    _print_recomputed(kernels_of_a_run(manifest))
    _print_transfers(transfers_of_a_run(manifest))


def _print_live_bytes(kernels: list[Json]) -> None:
    live = [kernel["live_bytes"] for kernel in kernels]
    step, rows = -(-len(live) // _ROWS) or 1, []
    for first in range(0, len(live), step):
        most, last = max(live[first : first + step]), min(first + step, len(live)) - 1
        rows.append((f"{first}-{last}", format_bytes(most), "#" * round(_BAR * most / (max(live) or 1))))
    print_table([">launches", ">most live", ""], rows, "Memory over time")


def _print_recomputed(kernels: list[Json]) -> None:
    if not (repeated := [kernel for kernel in kernels if kernel.get("recomputes")]):
        return
    rows = [
        (name, len(own), f"{_total(own, 'time_us'):.1f}", format_flops(_total(own, "flops")), _nodes(own))
        for name, own in _grouped(repeated, "name").items()
    ]
    print_table(["kernel", ">launches", ">us", ">work", "ONNX nodes"], rows, "Recomputed", wordy=1)
    once = [kernel for kernel in kernels if not kernel["recomputes"]]
    work, time = (_total(repeated, key) / (_total(once, key) or 1) for key in ("flops", "time_us"))
    say(f"That adds {work:.1%} to the work, and {time:.1%} to the kernels' time.")


def _print_transfers(transfers: list[Json]) -> None:
    rows = [
        (kind, len(own), format_bytes(_total(own, "bytes")), f"{_total(own, 'time_us'):.1f}")
        for kind, own in _grouped(transfers, "kind").items()
    ]
    if rows:
        print_table(["kind", ">count", ">bytes", ">predicted us"], rows, "Transfers beside the kernels")


def _grouped(entries: Iterable[Json], key: str) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry[key]].append(entry)
    return groups


def _total(entries: Iterable[Json], key: str) -> float:
    return float(sum(entry[key] for entry in entries))


def _nodes(kernels: Iterable[Json]) -> str:
    return format_names(list(dict.fromkeys(name for kernel in kernels for name in kernel["nodes"])))
