"""Turns the compile flags, as the command line and `mlcc.compile` take them, into checked `Options`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from mlcc.errors import InputError
from mlcc.options import DimensionRange, Options, Precision, Split

Value = TypeVar("Value")
LARGEST_EXTENT = 2**31 - 1  # Kernels take sizes as C ints.
LIBRARIES = ("blas", "cublas")
MOST_DEVICES = 64
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class Flags(TypedDict, total=False):
    """The keywords of `mlcc.compile` besides the precision. The mappings may also be `NAME=VALUE` strings."""

    level: int
    dims: Mapping[str, int | str | Sequence[int]] | Iterable[str]
    shapes: Mapping[str, str | Sequence[int]] | Iterable[str]
    freeze_initializers: bool
    keep_fp32: Iterable[str]
    megakernel: bool | None
    fuse_layers: bool | None
    force_mutant: str | None
    bounds: int | Mapping[str, int | str] | Iterable[str]
    from_tensors: Iterable[str]
    to_tensors: Iterable[str]
    state: Mapping[str, str] | Iterable[str]
    plugins: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
    libraries: Iterable[str]
    refittable: bool
    gradient_of: str | None
    wrt: Iterable[str]
    memory: int | str | None
    devices: int
    split: str


def parse_options(precision: str | None, flags: Flags) -> Options:
    """The options that the flags spell, or an `InputError` that shows the right spelling."""
    if unknown := sorted(set(flags) - set(Flags.__annotations__)):
        raise InputError(f"unknown option {unknown[0]!r}", needed=f"one of {', '.join(Flags.__annotations__)}")

    level = flags.get("level", Options.level)
    if level not in range(4):
        raise InputError(f"unknown optimisation level {level!r}", needed="0, 1, 2 or 3")
    if level == 0 and flags.get("force_mutant") is not None:
        raise InputError("--force-mutant cannot be used with -O0, which rewrites nothing", needed="-O1 or above")

    if flags.get("fuse_layers") and (level == 0 or flags.get("megakernel")):
        raise InputError("--fuse-layers cannot be used with -O0 or --megakernel", hint="leave one of them out")

    if flags.get("wrt") and flags.get("gradient_of") is None:
        raise InputError("--wrt needs an output to differentiate", hint="add --gradient-of OUTPUT")

    devices, split = flags.get("devices", 1), str(flags.get("split", Split.AUTO)).lower()
    if not isinstance(devices, Integral) or not 1 <= int(devices) <= MOST_DEVICES:
        raise InputError(f"--devices is {devices!r}", needed=f"1 to {MOST_DEVICES}")
    if split not in list(Split):
        raise InputError(f"unknown split {split!r}", needed=f"one of {', '.join(Split)}")
    if flags.get("megakernel") and (devices > 1 or flags.get("memory") is not None):
        raise InputError("--megakernel cannot be used with --memory or --devices", hint="leave one of them out")

    return Options(
        precision=_precision(precision),
        level=level,
        dims=_assignments("--dim", flags.get("dims", ()), ":", _dimension),
        shapes=_assignments("--shape", flags.get("shapes", ()), "[xX,]", _shape),
        freeze_initializers=flags.get("freeze_initializers", False),
        keep_fp32=tuple(dict.fromkeys(_strings(flags.get("keep_fp32", ())))),
        megakernel=flags.get("megakernel"),
        fuse_layers=flags.get("fuse_layers"),
        force_mutant=flags.get("force_mutant"),
        bounds=_bounds(flags.get("bounds", ())),
        from_tensors=tuple(dict.fromkeys(_strings(flags.get("from_tensors", ())))),
        to_tensors=tuple(dict.fromkeys(_strings(flags.get("to_tensors", ())))),
        state=_pairs(flags.get("state", ())),
        plugins=parse_paths(flags.get("plugins", ())),
        libraries=parse_libraries(flags.get("libraries", ())),
        refittable=flags.get("refittable", False),
        gradient_of=flags.get("gradient_of"),
        wrt=tuple(dict.fromkeys(_strings(flags.get("wrt", ())))),
        memory=_bytes(flags.get("memory")),
        devices=int(devices),
        split=Split(split),
    )


def flags_of(options: Options) -> Flags:
    """The inverse of `parse_options`, as plain JSON data. Plugins are left out: no file may have one run."""
    return {
        "level": options.level,
        "dims": {name: [size.low, size.usual, size.high] for name, size in options.dims.items()},
        "shapes": {name: list(shape) for name, shape in options.shapes.items()},
        "freeze_initializers": options.freeze_initializers,
        "keep_fp32": list(options.keep_fp32),
        "megakernel": options.megakernel,
        "fuse_layers": options.fuse_layers,
        "force_mutant": options.force_mutant,
        "bounds": dict(options.bounds),
        "from_tensors": list(options.from_tensors),
        "to_tensors": list(options.to_tensors),
        "state": list(options.state),
        "libraries": list(options.libraries),
        "refittable": options.refittable,
        "gradient_of": options.gradient_of,
        "wrt": list(options.wrt),
        "memory": options.memory,
        "devices": options.devices,
        "split": options.split.value,
    }


def stored_options(manifest: Mapping[str, Any], plugins: Iterable[str | os.PathLike[str]] = ()) -> Options:
    """Those that a build was compiled with, and the plugins that its user names now."""
    return replace(parse_options(manifest["precision"], manifest["flags"]), plugins=parse_paths(plugins))


def parse_paths(given: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(map(Path, [given] if isinstance(given, str | os.PathLike) else given or ())))


def parse_libraries(given: Iterable[str]) -> tuple[str, ...]:
    names = sorted({name.strip().lower() for text in _strings(given) for name in text.split(",")})
    if unknown := [name for name in names if name not in LIBRARIES]:
        raise InputError(f"unknown library {unknown[0]!r}", needed=" or ".join(LIBRARIES))
    return tuple(names)


def library_name(model: Path, chosen: str | None) -> str:
    """The prefix of the C symbols: `chosen`, or else the file's stem made into an identifier."""
    if chosen is None:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", model.stem).strip("_")
        return stem if stem[:1].isalpha() else f"model_{stem}".rstrip("_")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", chosen):
        raise InputError(
            f"the name {chosen!r} cannot prefix C symbols",
            needed="ASCII letters, digits and underscores, with no digit first",
            hint=f"--name {library_name(Path(chosen + '.onnx'), None)}",
        )
    return chosen


def _precision(text: str | None) -> Precision:
    try:
        return Options.precision if text is None else Precision(str(text).lower())
    except ValueError:
        raise InputError(f"unknown precision {text!r}", needed=f"one of {', '.join(Precision)}") from None


def _bytes(given: int | str | None) -> int | None:
    if given is None:
        return None
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?([a-z]*)", str(given).strip().lower())
    if not match or match[2] not in _UNITS:
        needed = "a number of bytes, which may end in KB, MB, GB, KiB, MiB or GiB"
        raise InputError(f"--memory {given} is not a size", needed=needed, hint="--memory 8GiB")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def _strings(given: Iterable[str]) -> Iterable[str]:
    return [given] if isinstance(given, str) else given


def _assignments(
    flag: str, given: Mapping[str, Any] | Iterable[str], separator: str, parse: Callable[[str, list[int] | None], Value]
) -> dict[str, Value]:
    """Sorted by name, so that the order of the flags does not change the output."""
    pairs = given.items() if isinstance(given, Mapping) else (text.rpartition("=")[::2] for text in _strings(given))
    values: dict[str, Value] = {}
    for name, spelled in pairs:
        what = f"{flag} {name}={spelled}" if name else f"{flag} {spelled}"
        value = parse(what, _extents(spelled, separator) if name else None)
        if values.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name!r} two different values")
    return dict(sorted(values.items()))


def _bounds(given: int | Mapping[str, int | str] | Iterable[str]) -> dict[str, int]:
    """Unlike other assignments, a bound needs no name."""
    listed = given if isinstance(given, Iterable) else {"": given}
    pairs = listed.items() if isinstance(listed, Mapping) else (text.rpartition("=")[::2] for text in _strings(listed))
    bounds: dict[str, int] = {}
    for name, spelled in pairs:
        extents = _extents(spelled, ":")
        if extents is None or len(extents) != 1 or extents[0] < 1:
            raise InputError(
                f"--bound {f'{name}=' if name else ''}{spelled} is not a bound",
                needed=f"N or TENSOR=N, with N from 1 to {LARGEST_EXTENT:,}",
                hint="--bound 4000",
            )
        if bounds.setdefault(name, extents[0]) != extents[0]:
            raise InputError(f"--bound gives {repr(name) if name else 'all sizes'} two different values")
    return dict(sorted(bounds.items()))


def _pairs(given: Mapping[str, str] | Iterable[str]) -> tuple[str, ...]:
    texts = [*map("=".join, given.items())] if isinstance(given, Mapping) else list(_strings(given))
    for text in texts:
        name, _, output = text.partition("=")
        if not name or not output or re.findall("[*?]", name) != re.findall("[*?]", output):
            raise InputError(
                f"--state {text!r} is not a pair",
                needed="INPUT=OUTPUT, with the same wildcards on both sides",
                hint="--state 'past_key_values.*=present.*'",
            )
    return tuple(dict.fromkeys(texts))


def _extents(spelled: object, separator: str) -> list[int] | None:
    """The sizes in `1x3x8`, `[1, 3, 8]`, a number or a sequence of numbers; None for anything else."""
    if isinstance(spelled, DimensionRange):
        return [spelled.low, spelled.usual, spelled.high]
    if isinstance(spelled, str):
        text = spelled.strip("[]() ")
        parts: list[Any] = re.split(separator, text) if text else []
        parts = [int(part) if re.fullmatch(r"\s*[0-9]{1,10}\s*", part) else part for part in parts]
    else:
        parts = list(spelled) if isinstance(spelled, Iterable) else [spelled]
    valid = all(isinstance(part, Integral) and 0 <= int(part) <= LARGEST_EXTENT for part in parts)
    return [int(part) for part in parts] if valid else None


def _dimension(what: str, extents: list[int] | None) -> DimensionRange:
    match extents:
        case [fixed]:
            return DimensionRange(fixed, fixed, fixed)
        case [low, usual, high] if low <= usual <= high:
            return DimensionRange(low, usual, high)
    raise InputError(
        f"{what} is not a size or a range of sizes",
        needed="NAME=N, or NAME=MIN:USUAL:MAX in rising order",
        hint="--dim seq=128 or --dim seq=1:128:512",
    )


def _shape(what: str, extents: list[int] | None) -> tuple[int, ...]:
    if extents is None:
        raise InputError(
            f"{what} is not a shape",
            needed="an input's name, then '=' and its sizes",
            hint="--shape image=1x3x224x224 or --shape image=1,3,224,224",
        )
    return tuple(extents)
