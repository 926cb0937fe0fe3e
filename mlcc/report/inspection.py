"""`mlcc inspect`: gathers what is known about a build or an ONNX file, and shows the part that was asked for."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mlcc.description import FORMAT, Json
from mlcc.description.stored import build_folder, read_manifest, read_trace, with_profile
from mlcc.errors import InputError, ModelError, ToolchainError
from mlcc.files import write_text
from mlcc.flags import library_name
from mlcc.options import Options, Vetting
from mlcc.report.page import render_page
from mlcc.report.tables import print_description
from mlcc.report.terminal import print_json, print_verbatim
from mlcc.runtime.members import find_member, rank_folder

if TYPE_CHECKING:
    from mlcc.targets.backend import Backend

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Inspection:
    """`description` is a manifest; a file's has more keys. `trace` raises if there is none to be had."""

    description: Json
    trace: Callable[[], Json]


def inspect(path: Path, options: Options, target: str | None, records: Sequence[Path] = ()) -> Inspection:
    """Reads a build's folder, or takes an ONNX file through the stages of `compile`, short of linking."""
    if not build_folder(path).is_dir():
        return _inspect_file(path, options, target or "sm_90", records)
    if options != Options() or records:
        log.warning("compile flags apply to an ONNX file; a build is shown as it was compiled")

    whole = read_manifest(path)
    member = find_member(path, target) if "targets" in whole else path
    folder = build_folder(member)
    traced = folder / rank_folder(whole["sharding"]["rank"]) if "ranks" in whole else folder
    return Inspection(whole | with_profile(folder, read_manifest(member)), lambda: read_trace(traced))


def show(inspection: Inspection, *, as_json: bool, html: Path | None, stage: str | None) -> None:
    """Prints tables, unless JSON, the IR or a page is asked for."""
    if as_json and stage:
        raise InputError("--json and --ir both print to stdout", needed="one of them")
    if stage:
        print_verbatim(_stage_text(inspection, stage))
    if html:
        write_text(html, render_page(inspection.description, inspection.trace()))
        log.info("wrote %s", html)
    if as_json:
        print_json(inspection.description)
    elif not stage and not html:
        print_description(inspection.description)


def _inspect_file(path: Path, options: Options, target_name: str, records: Sequence[Path]) -> Inspection:
    from mlcc.building import analyse, describe_build
    from mlcc.importer import describe
    from mlcc.targets.backend import find_backend

    backend, name = find_backend(target_name), library_name(path, None)
    summary = describe(path, options.from_tensors, options.to_tensors, options.plugins)
    contents = {
        "file": {"producer": summary.producer, "ir_version": summary.ir_version, "opsets": dict(summary.opsets)},
        "operators": dict(summary.operators),
        "unsupported": [{"operator": operator, "node": node} for operator, node in summary.unsupported],
    }
    try:
        analysis = analyse(path, name, options, backend, records=records, vet=_vetting(backend))
    except ModelError as error:
        obstacle = error

        def no_trace() -> Json:
            raise obstacle

        ports = {
            key: [{"name": name, "declared": declared} for name, declared in declarations.items()]
            for key, declarations in (("inputs", summary.inputs), ("outputs", summary.outputs))
        }
        heading = {"format": FORMAT, "name": name, "target": backend.target, "precision": options.precision.value}
        return Inspection({**heading, **ports, **contents, "problems": [str(error)]}, no_trace)
    return Inspection({**describe_build(analysis), **contents, "problems": []}, lambda: analysis.trace)


def _vetting(backend: Backend) -> Vetting:
    try:
        backend.check_toolchain()
    except ToolchainError as error:
        log.warning("%s, so a schedule that a build would replace for spilling is shown as it is", error.message)
        return Vetting.NONE
    return Vetting.DOUBTFUL


def _stage_text(inspection: Inspection, wanted: str) -> str:
    """The IR after the last change that a pass made, or with `all`, after every change."""
    stages = inspection.trace()["stages"]
    if wanted == "all":
        return "\n".join(f"# after {stage['name']}\n{stage['text']}" for stage in stages)
    latest: dict[str, str] = {stage["name"]: stage["text"] for stage in stages}
    names = ["import", *(record["name"] for record in inspection.description["passes"])]
    if wanted not in latest and wanted not in names:
        raise InputError(f"no pass named {wanted!r} ran", needed=f"one of {', '.join(names)}, or all")
    if wanted not in latest:
        earlier = next(name for name in reversed(names[: names.index(wanted)]) if name in latest)
        log.warning("%s changed nothing; this is the graph after %s", wanted, earlier)
        wanted = earlier
    return latest[wanted]
