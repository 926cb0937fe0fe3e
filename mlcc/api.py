"""`mlcc.compile`, `mlcc.refit` and `mlcc.load`. Progress and notices go to the logger named `mlcc`.

The compiler is imported only inside the functions that need it, so loading a model needs nothing but NumPy.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Unpack

from mlcc import runtime
from mlcc.errors import InputError

if TYPE_CHECKING:
    from mlcc.flags import Flags

Location: TypeAlias = str | os.PathLike[str]


def compile(
    path: Location,
    target: str | Iterable[str] = "sm_90",
    output: Location | None = None,
    precision: str | None = None,
    *,
    name: str | None = None,
    records: Location | Iterable[Location] | None = None,
    depfile: Location | None = None,
    **flags: Unpack[Flags],
) -> Path:
    """Compiles an ONNX file into the folder `output`, by default `build/<name>`, and returns that folder.

    Several targets, as in `"sm_80,sm_90,cpu"`, share one library.

    The keywords are the flags of `mlcc compile`. The others are `level=2`, `dims={"seq": 128}` or
    `dims={"seq": (1, 128, 512)}`, `shapes={"image": (1, 3, 224, 224)}`, `freeze_initializers=True`,
    `bounds=4000` or `bounds={"audio": 4000}`, `from_tensors=["name"]`, `to_tensors=["name"]`,
    `state=["past.*=present.*"]`, `keep_fp32=["pattern"]`, `megakernel=True`, `fuse_layers=True`,
    `force_mutant="name"`, `plugins=["file.py"]`, `libraries=["blas"]`, `refittable=True`, `gradient_of="name"`,
    `wrt=["pattern"]`, `memory="8GiB"`, `devices=2` and `split="tensor"`.
    Failures are `mlcc.errors.MlccError`s, and leave an earlier build as it was.
    """
    from mlcc.building import analyse_devices, write_fleet
    from mlcc.description.cliffs import describe_cliffs
    from mlcc.files import check_distinct, format_depfile, write_text
    from mlcc.flags import library_name, parse_options, parse_paths
    from mlcc.options import Vetting
    from mlcc.targets.backend import find_backends

    model = Path(path)
    name = library_name(model, name)
    options = {x: parse_options(precision or x.default_precision, flags) for x in find_backends(target)}
    folder = Path("build", name) if output is None else Path(output)
    record_paths = parse_paths(records)

    if len(options) > 1 and flags.get("devices", 1) > 1:
        raise InputError("--devices takes one target", hint="compile for each apart")

    of_target = partial(analyse_devices, model, name, records=record_paths, vet=Vetting.ALL, is_alone=len(options) == 1)
    analyses = [analysis for backend, own in options.items() for analysis in of_target(own, backend)]
    for warning in dict.fromkeys(warning for analysis in analyses for warning in describe_cliffs(analysis.manifest)):
        logging.getLogger("mlcc").warning("%s", warning)

    # A dependency file that cannot be made must fail before the earlier build is replaced.
    rules_file = None if depfile is None else Path(depfile)
    check_distinct(rules_file, *analyses[0].sources)
    rules = format_depfile(folder / f"lib{name}.so", analyses[0].sources) if rules_file else ""

    write_fleet(analyses, folder)
    if rules_file:
        write_text(rules_file, rules)
    return folder


def refit(build: Location, path: Location, output: Location | None = None, *, plugins: Iterable[Location] = ()) -> Path:
    """Puts the weights of an ONNX file into a build of the same graph, or into a copy at `output`, and returns that.

    Values that would need other code are an `InputError` that names them, and leave the build as it was.
    """
    from mlcc.flags import parse_paths
    from mlcc.refitting import refit_build

    return refit_build(Path(build), Path(path), None if output is None else Path(output), parse_paths(plugins))


def load(
    location: Location,
    emulate: bool = False,
    *,
    threads: int | None = None,
    target: str | None = None,
    weights: Location | None = None,
) -> runtime.Model:
    """Loads a build's folder, or its library alone, onto the GPU or, if it was compiled for one, the CPU.

    With `emulate`, it builds the folder's `src/` for the CPU and loads that instead. Without it, no GPU is an error.
    A build for a CPU always runs natively, on at most `threads` threads: by default `$MLCC_THREADS`, or every core.
    Of several targets it takes the best that can run here, unless `target` names one or is `"cpu"` or `"gpu"`.
    `weights` is a folder that `refit` made of this build, or its weights file, to use in place of the build's own.

    For a build of several `devices` it starts the ranks on this machine. Under `mpiexec`, each process is one of them.
    """
    build = partial(_build_emulated, location=Path(location))
    return runtime.load(location, emulate=emulate, build=build, threads=threads, target=target, weights=weights)


def _build_emulated(folder: Path, location: Path) -> Path:
    from mlcc.description.integrity import check_weights
    from mlcc.description.stored import build_folder, read_manifest
    from mlcc.targets.backend import find_backend

    check_weights(build_folder(location), read_manifest(location))
    return find_backend(read_manifest(folder)["target"]).build_emulated(folder)
