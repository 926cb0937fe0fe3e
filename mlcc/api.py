"""`mlcc.compile` and `mlcc.load`. Progress and notices go to the logger named `mlcc`.

The compiler is imported only inside the functions that need it, so loading a model needs nothing but NumPy.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Unpack

from mlcc import runtime

if TYPE_CHECKING:
    from mlcc.flags import Flags

Location: TypeAlias = str | os.PathLike[str]


def compile(
    path: Location,
    target: str = "sm_90",
    output: Location | None = None,
    precision: str | None = None,
    *,
    name: str | None = None,
    records: Location | Iterable[Location] | None = None,
    depfile: Location | None = None,
    **flags: Unpack[Flags],
) -> Path:
    """Compiles an ONNX file into the folder `output`, by default `build/<name>`, and returns that folder.

    The keywords are the flags of `mlcc compile`. The others are `level=2`, `dims={"seq": 128}` or
    `dims={"seq": (1, 128, 512)}`, `shapes={"image": (1, 3, 224, 224)}`, `freeze_initializers=True`,
    `bounds=4000` or `bounds={"audio": 4000}`, `from_tensors=["name"]`, `to_tensors=["name"]`,
    `keep_fp32=["pattern"]`, `megakernel=True` and `force_mutant="name"`.
    Failures are `mlcc.errors.MlccError`s, and leave an earlier build as it was.
    """
    from mlcc.building import analyse, write_build
    from mlcc.files import check_distinct, format_depfile, write_text
    from mlcc.flags import library_name, parse_options
    from mlcc.options import Vetting
    from mlcc.targets.backend import find_backend

    model = Path(path)
    name = library_name(model, name)
    backend = find_backend(target)
    options = parse_options(precision or backend.default_precision, flags)
    folder = Path("build", name) if output is None else Path(output)
    record_files = [records] if isinstance(records, str | os.PathLike) else records or ()
    record_paths = [Path(location) for location in record_files]

    analysis = analyse(model, name, options, backend, records=record_paths, vet=Vetting.ALL)

    # A dependency file that cannot be made must fail before the earlier build is replaced.
    rules_file = None if depfile is None else Path(depfile)
    check_distinct(rules_file, *analysis.sources)
    rules = format_depfile(folder / f"lib{name}.so", analysis.sources) if rules_file else ""

    write_build(analysis, folder)
    if rules_file:
        write_text(rules_file, rules)
    return folder


def load(location: Location, emulate: bool = False, *, threads: int | None = None) -> runtime.Model:
    """Loads a build's folder, or its library alone, onto the GPU or, if it was compiled for one, the CPU.

    With `emulate`, it builds the folder's `src/` for the CPU and loads that instead. Without it, no GPU is an error.
    A build for a CPU always runs natively, on at most `threads` threads: by default `$MLCC_THREADS`, or every core.
    """
    build = partial(_build_emulated, location=Path(location))
    return runtime.load(location, emulate=emulate, build=build, threads=threads)


def _build_emulated(folder: Path, location: Path) -> Path:
    from mlcc.description.integrity import check_weights
    from mlcc.description.stored import read_manifest
    from mlcc.targets.backend import find_backend

    manifest = read_manifest(location)
    check_weights(folder, manifest)
    return find_backend(manifest["target"]).build_emulated(folder)
