"""`mlcc refit`: puts other weights into a build, with no compiler and no search.

The new file goes through the whole of mlcc, with the build's own decisions. If the code that comes out is the build's,
then its weights are just what a fresh compile would store, and they replace the old ones in the library. If not, it is
refused. So no pass has to say what it has assumed.
"""

from __future__ import annotations

import logging
import mmap
import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from mlcc.building import read_model
from mlcc.compiler import for_each_device, lower, shard
from mlcc.description import MANIFEST_FILE, Json
from mlcc.description.integrity import check_library
from mlcc.description.recipe import read_recipe
from mlcc.description.stored import build_folder, read_manifest
from mlcc.errors import InputError
from mlcc.flags import stored_options
from mlcc.importer import outline as outlines
from mlcc.ir import Graph
from mlcc.ir.replaceable import replaceable_weights
from mlcc.library import Member, Sources, checksum, emit_members, format_manifest
from mlcc.output_folder import replacing
from mlcc.runtime.members import find_members, find_ranks
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend
from mlcc.targets.disk import write_files
from mlcc.targets.host.library import WEIGHTS_FILE
from mlcc.targets.weights import DIGEST_BYTES

log = logging.getLogger("mlcc")

_MOST_REASONS = 5


def refit_build(location: Path, model: Path, output: Path | None, plugins: Sequence[Path]) -> Path:
    """The folder of the result, which by default takes the build's place."""
    folder, manifest = build_folder(location), read_manifest(location)
    places = list(find_members(folder).values())
    recipe = read_recipe((find_ranks(folder) or places)[0], find_backend(manifest["target"]))
    check_library(folder, manifest)

    def refusal() -> InputError:
        return _refusal(folder, model, manifest, recipe.outline)

    with replaceable_weights(stored_options(manifest).refittable):
        try:
            members = [member for place in places for member in _lowered_again(place, model, plugins)]
        except LookupError as error:
            raise refusal() from error

        with replacing(output or folder) as staging:
            log.info("packing the weights")
            with (staging / "weights").open("wb") as weights:
                sources = emit_members(manifest["name"], members, weights)
            if not sources.weights["digest"].startswith(manifest["weights"]["digest"][: DIGEST_BYTES // 2]):
                raise refusal()
            _assemble(staging, folder, manifest, sources)
    return output or folder


def _lowered_again(place: Path, model: Path, plugins: Sequence[Path]) -> list[Member]:
    """One target's, for each of its ranks."""
    manifest = read_manifest(place)
    options = stored_options(manifest, plugins)
    backend = find_backend(manifest["target"]).with_libraries(options.libraries)
    folders = iter(find_ranks(place) or [place])

    def member(share: Graph) -> Member:
        recipe = read_recipe(next(folders), backend)
        database = Database(backend, {place: recipe.records})
        return Member(lower(share, options, database, earlier=recipe.decisions), backend, {})

    graph = read_model(model, options).graph
    log.info("folding for %s", backend.target)
    return for_each_device(member, graph, shard(graph, options, backend))


def _assemble(staging: Path, folder: Path, manifest: Json, sources: Sources) -> None:
    """Completes the new build around its weights, from the old one's files."""
    write_files(staging, sources.files)
    weights = (staging / "weights").rename(staging / sources.weights["file"])
    for name in manifest["files"]:
        old, new = folder / name, staging / name
        if old.is_file() and not new.exists() and new.resolve().is_relative_to(staging.resolve()):
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(old, new)

    content = manifest | {"weights": sources.weights}
    if manifest["library"]:
        library = staging / f"lib{manifest['name']}.so"
        if not library.exists():
            raise InputError(f"{folder / library.name} is missing", hint="compile the model again")
        _patch(library, weights, manifest["weights"], sources.weights["digest"])
        content["library_sha256"] = checksum(library)
    write_files(staging, {MANIFEST_FILE: format_manifest(content)})


def _patch(library: Path, weights: Path, old: Json, digest: str) -> None:
    """A library holds the digest of its weights, and just before that the weights themselves, unless they are apart."""
    with library.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            position = content.rfind(old["digest"].encode())
        if old["file"] == WEIGHTS_FILE:
            file.seek(position - old["bytes"])
            with weights.open("rb") as source:
                shutil.copyfileobj(source, file)
        else:
            file.seek(position)
            file.write(digest.encode())


def _refusal(folder: Path, model: Path, manifest: Json, old: outlines.Outline) -> InputError:
    def listed(reasons: Sequence[str]) -> str:
        more = [f"and {len(reasons) - _MOST_REASONS} more"] if len(reasons) > _MOST_REASONS else []
        return ("\n" + " " * 10).join([*islice(reasons, _MOST_REASONS), *more])

    new = outlines.outline(model)
    if reasons := list(outlines.differences(old, new)):
        message = f"{model} is not the graph that {folder} was compiled from"
        return InputError(message, found=listed(reasons), hint="compile it")
    if not (changed := outlines.changed_tensors(old, new)):
        message = f"{model} has the tensors that {folder} was compiled from, and yet gives other code"
        return InputError(message, found="other inputs or plugins, or another release of mlcc", hint="compile it")

    reasons = list(outlines.broken_coincidences(old, new))
    unexplained = (
        f"the range of some values in {', '.join(map(repr, changed[:_MOST_REASONS]))}, or another release of mlcc"
    )
    return InputError(
        f"the values in {model} need other code than {folder} has",
        found=listed(reasons) or unexplained,
        hint="compile it" if manifest["flags"]["refittable"] else "compile it with --refittable, for any later values",
    )
