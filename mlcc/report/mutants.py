"""`mlcc inspect --mutants`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mlcc.description.stored import build_folder
from mlcc.errors import InputError
from mlcc.options import Options
from mlcc.report.terminal import print_json, print_table, say
from mlcc.report.units import format_names

_MOST_REGIONS_SHOWN = 2


def show_mutants(path: Path, options: Options, target: str, records: Sequence[Path], *, as_json: bool) -> None:
    """Prints an ONNX file's mutants, in the order of its nodes."""
    from mlcc.building import analyse_mutants, choose_target

    if build_folder(path).is_dir():
        raise InputError(f"{path} is a build, which keeps no mutants", hint="mlcc inspect MODEL.onnx --mutants")
    if options.level == 0:
        raise InputError("--mutants cannot be used with -O0, which rewrites nothing", needed="-O1 or above")
    description = analyse_mutants(path, options, choose_target(target), records)
    if as_json:
        return print_json(description)
    if not description["mutants"]:
        return say("no mutants")
    rows = [
        (
            one["name"],
            f"{one['original_us']:.2f}",
            f"{one['cost_us']:.2f}",
            one["gain_source"],
            f"{one['corrected_fraction']:.1%}",
            _format_regions(one["regions"]),
            format_names(one["nodes"]),
        )
        for one in description["mutants"]
    ]
    return print_table(["mutant", ">us before", ">after", "time is", ">corrected", "regions", "ONNX nodes"], rows)


def _format_regions(regions: Sequence[Sequence[Sequence[int]]]) -> str:
    shown = [f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]" for box in regions[:_MOST_REGIONS_SHOWN]]
    hidden = len(regions) - len(shown)
    return " ".join(shown + [f"and {hidden} more"] * (hidden > 0)) or "-"
