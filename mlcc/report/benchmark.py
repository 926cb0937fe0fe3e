"""`mlcc bench`: times a build on its device."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mlcc.api import load
from mlcc.description import Json
from mlcc.description.stored import build_folder, read_manifest, with_times, write_profile
from mlcc.errors import DeviceError, InputError
from mlcc.ir import Array
from mlcc.report.tables import print_kernels
from mlcc.report.terminal import print_json, print_table, say
from mlcc.runtime import Gpu, Model, find_gpu
from mlcc.runtime.cpu import CPU_TARGETS, find_cpu
from mlcc.runtime.members import find_member, find_members
from mlcc.verify.inputs import feeds_for
from mlcc.verify.running import set_state

log = logging.getLogger("mlcc")

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
MODES = {"on_device": "on the GPU", "with_host_copies": "with host copies"}


def measure(location: Path, inputs: Path | None, iterations: int, *, profile: bool, target: str | None = None) -> Json:
    """The measurements, as `--json` prints them. With `profile`, each kernel's time is also stored in the build."""
    if len(find_members(location, target)) > 1:
        with load(location, target=target) as model:
            target = model.target
    member = find_member(location, target)
    manifest = read_manifest(member)
    feeds = feeds_for(location, inputs)
    if profile and manifest.get("megakernel"):
        raise InputError(
            "a megakernel is one launch, so its kernels have no times of their own",
            hint="leave out --profile, or compile with --no-megakernel",
        )

    device = find_cpu().name if manifest["target"] in CPU_TARGETS else _required_gpu().name
    shapes = {name: array.shape for name, array in feeds.items()}
    result = {key: manifest[key] for key in ("name", "target", "precision", "launches")}
    result |= {"device": device, "iterations": iterations, "shapes": shapes}

    with load(location, target=target) as model:
        feeds = set_state(model, feeds) if manifest.get("state") else feeds
        for mode, words in _modes(manifest).items():
            log.info("timing runs %s", words)
            result[mode] = _timings(model, feeds, iterations, copies=mode == "with_host_copies")
        if profile:
            log.info("timing each kernel")
            times = model.profile(feeds)
            result["kernels"] = with_times(manifest, device, times)["kernels"]
            _store(build_folder(member), manifest, device, times, feeds)
    return result


def print_benchmark(result: Json, *, as_json: bool) -> None:
    """Prints what `measure` returned."""
    if as_json:
        print_json(result)
        return

    say(f"{result['name']}: {result['precision']}, {result['iterations']} runs measured on {result['device']}", "bold")
    rows = []
    for mode, words in _modes(result).items():
        timings = result[mode]
        figures = (*timings["latency_us"].values(), timings["back_to_back_us"], timings["runs_per_second"])
        rows.append([words, *(f"{figure:.1f}" for figure in figures)])

    print_table(["tensors", *(f">{name} us" for name in PERCENTILES), ">back to back us", ">runs/s"], rows)
    if "kernels" in result:
        print_kernels(result)


def _modes(build: Json) -> Mapping[str, str]:
    """A CPU copies nothing."""
    return {"on_device": "in memory"} if build["target"] in CPU_TARGETS else MODES


def _required_gpu() -> Gpu:
    try:
        return find_gpu()
    except DeviceError as error:
        raise DeviceError(
            "bench needs a GPU, and the emulator is not a source of timings",
            found=error.message,
            hint="mlcc inspect DIR shows predicted times",
        ) from error


def _timings(model: Model, feeds: Mapping[str, Array], iterations: int, *, copies: bool) -> Json:
    """Latency is that of one run on an idle GPU. Throughput is that of runs back to back, which also warm it up."""
    back_to_back = float(np.median(model.benchmark(feeds, copies=copies)))
    single = model.benchmark(feeds, rounds=iterations, replays=1, copies=copies)
    return {
        "latency_us": {name: round(float(np.percentile(single, rank)), 3) for name, rank in PERCENTILES.items()},
        "back_to_back_us": round(back_to_back, 3),
        "runs_per_second": round(1e6 / max(back_to_back, 1e-3), 1),
    }


def _store(folder: Path, manifest: Json, device: str, times: list[float], feeds: Mapping[str, Array]) -> None:
    """`inspect` sets these times against the work at the usual sizes, so times at any other sizes are not kept."""
    usual = {port["name"]: tuple(port["usual_shape"]) for port in manifest["inputs"]}
    if any(array.shape != usual[name] for name, array in feeds.items()):
        log.warning("the profile is not stored, since the inputs do not have the build's usual sizes")
        return
    try:
        write_profile(folder, manifest, device, times)
    except InputError as error:  # A read-only folder should not cost the measurements.
        log.warning("the profile is not stored: %s", error.message)
