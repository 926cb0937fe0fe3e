"""`mlcc inspect --mutants`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from mlcc.description import Json
from mlcc.description.stored import build_folder
from mlcc.errors import InputError
from mlcc.options import Options
from mlcc.report.terminal import print_json, print_table, say
from mlcc.report.units import format_names

_MOST_REGIONS_SHOWN = 2


def show_mutants(path: Path, options: Options, target: str, records: Sequence[Path], *, as_json: bool) -> None:
    """Prints an ONNX file's mutants, in the order of its nodes."""
    from mlcc.building import analyse_mutants
    from mlcc.targets.backend import find_backend

    if build_folder(path).is_dir():
        raise InputError(f"{path} is a build, which keeps no mutants", hint="mlcc inspect MODEL.onnx --mutants")
    if options.level == 0:
        raise InputError("--mutants cannot be used with -O0, which rewrites nothing", needed="-O1 or above")

    description = analyse_mutants(path, options, find_backend(target), records)
    if as_json:
        print_json(description)
    elif description["mutants"]:
        headings = ["mutant", ">us before", ">after", "time is", ">corrected", "regions", "ONNX nodes"]
        print_table(headings, map(_row, description["mutants"]))
    else:
        say("no mutants")


def _row(mutant: Json) -> tuple[str, ...]:
    return (
        mutant["name"],
        f"{mutant['original_us']:.2f}",
        f"{mutant['cost_us']:.2f}",
        mutant["gain_source"],
        f"{mutant['corrected_fraction']:.1%}",
        _format_regions(mutant["regions"]),
        format_names(mutant["nodes"]),
    )


def _format_regions(regions: Sequence[Sequence[Sequence[int]]]) -> str:
    words = [f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]" for box in regions[:_MOST_REGIONS_SHOWN]]
    if len(regions) > _MOST_REGIONS_SHOWN:
        words.append(f"and {len(regions) - _MOST_REGIONS_SHOWN} more")
    return " ".join(words) or "-"
