"""Lists the kernels whose machine code differs between the working tree and another revision. It needs no GPU.

    python -m benchmarks.replay [CASE ...] [--against REVISION]

Each side compiles the same files with its own `mlcc compile`. Kernels are compared launch by launch, by their
instructions and their grid, so renaming a kernel or moving its source changes nothing. The status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from elftools.elf.elffile import ELFFile

RELEASED = "1569b02"
ROOT = Path(__file__).resolve().parent.parent

_SCOREBOARD = [
    "resnet50_b1", "mobilenetv2_b1", "csrnet_b1", "bert_b1", "vit_b1", "gpt2_s512", "resnet50_b32", "bert_b32",
    "llama1b_decode",
]  # fmt: skip
_FP16 = ("--precision", "fp16")
# For each case: the model's folder in the zoo, and the flags.
CASES: dict[str, tuple[str, tuple[str, ...]]] = {
    **{name: (name, _FP16) for name in _SCOREBOARD},
    "megakernel": ("bert_b1", (*_FP16, "--megakernel")),
    "variable": ("bert_variable", (*_FP16, "--dim", "batch=1:1:32", "--dim", "seq=1:128:512")),
    **{f"{name}_tf32": (name, ()) for name in _SCOREBOARD[:-1]},
}


@dataclass(frozen=True)
class Launch:
    """What the GPU sees of a launch. The name and the schedule are only for the report."""

    code: str  # A digest of the instructions and constants of each variant.
    grid: str
    name: str = field(compare=False)
    schedule: str = field(compare=False)


def machine_code(fatbin: Path) -> bytes:
    """The instructions and constants of a fatbin that holds one cubin. Bank 0 is only room for the parameters."""
    image = fatbin.read_bytes()
    cubin = ELFFile(io.BytesIO(image[image.index(b"\x7fELF") :]))
    return b"".join(part.data() for part in cubin.iter_sections() if re.match(r"\.text|\.nv\.constant[1-9]", part.name))


def read_launches(build: Path) -> list[Launch]:
    code_of = cache(lambda symbol: machine_code(build / "src" / "images" / f"{symbol}.fatbin"))
    launches = []
    for kernel in json.loads((build / "manifest.json").read_text())["kernels"]:
        variants = kernel.get("variants", [kernel])
        code = hashlib.sha256(b"".join(code_of(variant["symbol"]) for variant in variants)).hexdigest()
        shapes = [[variant.get(key) for key in ("threads", "cluster", "shared_bytes", "limit")] for variant in variants]
        knobs = " ".join(f"{knob}={value}" for knob, value in kernel["schedule"].items())
        launches.append(Launch(code, f"{kernel['blocks']} {shapes}", kernel["name"], f"{kernel['template']} {knobs}"))
    return launches


def compile_with(tree: Path, model: Path, flags: Sequence[str]) -> list[Launch]:
    """Compiles with the mlcc in `tree`, whichever one is installed."""
    with tempfile.TemporaryDirectory() as scratch:
        build = Path(scratch) / "build"
        command = [sys.executable, "-m", "mlcc", "compile", str(model.resolve()), "-t", "sm_90", "-o", str(build)]
        environment = {**os.environ, "PYTHONPATH": str(tree)}
        command += flags
        result = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(f"{model} does not compile in {tree}:\n{result.stderr}")
        return read_launches(build)


def differences(before: Sequence[Launch], after: Sequence[Launch]) -> list[str]:
    """A line for each launch that changed, went or came."""
    lines = []
    matcher = difflib.SequenceMatcher(a=before, b=after, autojunk=False)
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if change != "equal":
            lines += [f"- {at:3} {before[at].name}: {before[at].schedule}" for at in range(old_start, old_end)]
            lines += [f"+ {at:3} {after[at].name}: {after[at].schedule}" for at in range(new_start, new_end)]
    return lines


class Revision:
    """A commit, unpacked under `folder` beside what it compiled, which is kept for the next replay."""

    def __init__(self, name: str, folder: Path) -> None:
        commit = _git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()
        self.tree = folder.resolve() / commit
        if not self.tree.exists():
            staging = tempfile.mkdtemp(dir=folder)
            with tarfile.open(fileobj=io.BytesIO(_git("archive", commit))) as archive:
                archive.extractall(staging, filter="data")
            os.rename(staging, self.tree)

    def launches(self, model: Path, flags: Sequence[str]) -> list[Launch]:
        key = hashlib.sha256(repr((model.resolve(), model.stat().st_mtime_ns, flags)).encode()).hexdigest()
        saved = self.tree / f"launches-{key[:16]}.json"
        if not saved.exists():
            saved.write_text(json.dumps([asdict(launch) for launch in compile_with(self.tree, model, flags)]))
        return [Launch(**launch) for launch in json.loads(saved.read_text())]


def _git(*arguments: str) -> bytes:
    result = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if result.returncode:
        sys.exit(f"git {' '.join(arguments)} failed: replay needs a clone that has the revision")
    return result.stdout


def _exported(folder: Path) -> Path:
    """The model's file, exported if it is not there yet."""
    model = folder / "model.onnx"
    if not model.exists():
        from benchmarks import variable_shapes, zoo

        if folder.name in zoo.SCOREBOARD:
            zoo.export(folder.name, folder)
        else:
            variable_shapes.export(model)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of: {' '.join(CASES)}")
    parser.add_argument("--against", default=RELEASED, metavar="REVISION", help="by default the released one")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="where zoo/ and replay/ are kept")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}: choose from {', '.join(CASES)}")

    (options.folder / "replay").mkdir(parents=True, exist_ok=True)
    revision = Revision(options.against, options.folder / "replay")
    has_changed = False
    for case in options.cases or CASES:
        name, flags = CASES[case]
        model = _exported(options.folder / "zoo" / name)
        before, after = revision.launches(model, flags), compile_with(ROOT, model, flags)
        lines = differences(before, after)
        has_changed |= bool(lines)
        print(f"{case}: {len(after)} launches, {'changed' if lines else 'unchanged'}", *lines, sep="\n  ", flush=True)
    sys.exit(has_changed)


if __name__ == "__main__":
    main()
