"""What `write_library` puts in a model's folder."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import InputError, ModelError
from mlcc.library import write_library
from mlcc.options import Options
from mlcc.runtime import Model
from mlcc.targets.cuda.host.library import SlowKernelWarning
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.emulator.sources import find_kernels
from mlcc.targets.executable import Executable
from mlcc.targets.host import model_source
from tests.support.backends import BACKEND, lower_for
from tests.support.host_cases import (
    affine_feeds,
    affine_graph,
    affine_program,
    affine_weights,
    check_affine,
    contents,
    write_affine,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    manifest = {"precision": "fp32", "kernels": [{"name": "first"}, {"name": "second"}]}
    return write_affine(tmp_path_factory.mktemp("with space, comma é") / "build", "my model", manifest=manifest)


def output_of(*command, **keywords):
    return subprocess.run(command, capture_output=True, text=True, check=True, **keywords).stdout


def load_emulated(folder, plan, launches, name="model"):
    write_library(folder, name, Executable(plan, tuple(launches)), BACKEND, {}, link=False)
    return Model(BACKEND.build_emulated(folder, strict=True), strict=True)


def with_code(variant, **changes):
    return replace(variant, code=replace(variant.code, **changes))


def with_body(launch, statements, **changes):
    """The launch, with a kernel that runs the statements. To them, `result` points to its output."""
    slot = launch.kernel.problem.stores[0].buffer
    run = "template <class Hooks> static DEVICE void run(const Parameters& p, int, unsigned char*, Hooks&)"
    kernel = f"struct Kernel {{ {run} {{ auto* result = p.b{slot}; {statements} }} }};"
    return replace(launch, variants=(with_code(launch.usual, definitions=[kernel], **changes),))


def test_the_manifest_keeps_what_it_is_given_and_adds_the_rest(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["precision"], manifest["target"]) == (1, "fp32", "sm_90")
    assert (manifest["library"], manifest["prefix"]) == ("libmy model.so", "my_model")
    assert manifest["inputs"][2] == {"name": "shift", "dtype": "float32", "shape": [8], "optional": True}
    assert manifest["sizes"] == [{"name": "rows", "low": 0, "usual": 4, "high": 100}]
    assert manifest["memory"]["weights_bytes"] == 512
    assert sorted(manifest["files"]) == sorted(contents(folder))
    assert [kernel["name"] for kernel in manifest["kernels"]] == ["first", "second"]
    for kernel in manifest["kernels"]:
        assert kernel["symbol"] in [entry.symbol for entry in find_kernels((folder / kernel["source"]).read_text())]
        assert kernel["registers"] > 0 and kernel["spill_bytes"] == 0 and kernel["blocks"] > 0


def test_the_library_needs_only_libc_and_exports_what_the_header_declares(folder):
    library = folder / "libmy model.so"
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", output_of("readelf", "-d", library))
    assert all(re.match(r"lib(c|dl|m|pthread|rt)\.so|ld-linux", name) for name in needed), needed
    exported = {line.split()[-1] for line in output_of("nm", "-D", "--defined-only", library).splitlines()}
    assert exported == set(re.findall(r"\b(my_model_\w+)\(", (folder / "my model.h").read_text()))
    assert not re.search(r"GNU_STACK.*RWE", output_of("readelf", "-lW", library))


def test_cuobjdump_finds_the_kernels(folder):
    path = os.pathsep.join([str(Path(find_toolchain().nvcc).parent), os.environ["PATH"]])
    if not (tool := shutil.which("cuobjdump", path=path)):
        pytest.skip("cuobjdump is not installed")
    usage, machine_code = (
        output_of(tool, flag, "libmy model.so", cwd=folder, env=os.environ | {"PATH": path})
        for flag in ("-res-usage", "-sass")
    )
    for kernel in json.loads((folder / "manifest.json").read_text())["kernels"]:
        assert re.search(rf"{kernel['symbol']}:\s+REG:{kernel['registers']} ", usage)
        assert f"Function : {kernel['symbol']}" in machine_code


@pytest.mark.slow
def test_a_build_from_nothing_in_other_folders_has_the_same_bytes(tmp_path, monkeypatch):
    first = contents(write_affine(tmp_path / "first"))
    scratch = tmp_path / "other scratch é"
    scratch.mkdir()
    monkeypatch.setenv("MLCC_CACHE_DIR", str(tmp_path / "empty cache"))
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    assert contents(write_affine(tmp_path / "second/deeper")) == first


def test_new_weights_need_only_the_linker(tmp_path, monkeypatch):
    before = contents(write_affine(tmp_path))
    commands, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda command, **rest: commands.append(command) or run(command, **rest))
    after = contents(write_affine(tmp_path, scale=3))
    assert [x[1:3] for x in commands if "-shared" not in x] == [["-c", "images.S"]] and len(commands) == 2
    changed = {path for path in after if after[path] != before[path]}
    assert changed == {"libmodel.so", "src/weights.bin", "src/weights.S", "manifest.json"}

    old, new = (json.loads(files["manifest.json"]) for files in (before, after))
    assert {key for key in new if new[key] != old[key]} == {"library_sha256", "weights"}


def test_names_stay_text(tmp_path):
    names = ('x"); evil(); //', "*/ \\", "y??/\n#error é\x1b[31m", "%s%n $prefix ${x}", "rows\\\n")
    program = lower_for(affine_graph(names=names), Options())
    launches = [replace(launch, kernel=replace(launch.kernel, origins=names * 9)) for launch in program.launches]
    name = '9 "lives" $x \\'
    model = load_emulated(tmp_path, program.plan, launches, name)
    assert (model.name, model.get_dimensions()[0].name) == (name, names[4])
    assert [tensor.name for tensor in model.get_outputs()] == list(names[2:4])
    feeds = affine_feeds(2)
    check_affine(model.run(None, {names[0]: feeds["x"], "z": feeds["z"]}), feeds)
    output_of("gcc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", tmp_path / f"{name}.h")


@pytest.mark.parametrize("name", ["", "../up", "two\nlines", "x" * 300])
def test_a_name_that_is_no_file_name_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be a model's name"):
        write_affine(tmp_path / "build", name, link=False)
    assert not list(tmp_path.iterdir())


def test_a_null_character_in_a_name_is_refused(tmp_path):
    program = lower_for(affine_graph(names=("x\0", "shift", "y", "total", "rows")), Options())
    with pytest.raises(ModelError, match="null character"):
        load_emulated(tmp_path, program.plan, program.launches)


def test_the_work_picks_the_variant_and_each_has_its_own_packing(tmp_path, monkeypatch):
    """The packings here change the values, which shows the variant that ran."""
    monkeypatch.setattr(model_source, "_LAUNCHES_PER_FUNCTION", 1)
    program = affine_program()

    def with_variants(launch):
        slots = [slot for slot, buffer in enumerate(launch.kernel.buffers) if buffer.array is not None]
        variants = [
            replace(with_code(launch.usual, packing=dict.fromkeys(slots, np.float32(scale).__mul__)), limit=limit)
            for limit, scale in ((2, 1), (5, 2), (7, 1), (100, 3))
        ]
        return replace(launch, variants=tuple(variants))

    model = load_emulated(tmp_path, program.plan, [with_variants(launch) for launch in program.launches])
    for rows, scale in ((1, 1), (2, 1), (3, 2), (5, 2), (6, 1), (8, 3), (100, 3)):
        check_affine(model.run(None, affine_feeds(rows)), affine_feeds(rows), scale)
    weights = (tmp_path / "src/weights.bin").read_bytes()
    assert [weights.count(affine_weights(scale).tobytes()) for scale in (1, 2, 3)] == [1, 1, 1]
    assert all(weights.index(affine_weights(scale).tobytes()) % 256 == 0 for scale in (1, 2, 3))
    assert len(list((tmp_path / "src/kernels").iterdir())) == 2


@pytest.mark.parametrize(("blocks", "overlaps"), [((1, 1, 1), 1), ((1, 0, 1), 0), ((0, 0, 1), 0)])
def test_a_launch_overlaps_only_a_launch_that_ran(tmp_path, blocks, overlaps):
    program = affine_program()
    (launch,) = (launch for launch in program.launches if program.plan.outputs[1].buffer in launch.kernel.buffers)
    statements = "ptx::pdl_wait(); *result = p.overlaps_previous;"
    copies = (replace(launch, kernel=replace(launch.kernel, overlaps_previous=True)) for _ in blocks)
    launches = [with_body(copy, statements, threads=1, blocks=n) for copy, n in zip(copies, blocks, strict=True)]

    model = load_emulated(tmp_path, replace(program.plan, steps=tuple(copy.kernel for copy in launches)), launches)
    assert model.run(["total"], affine_feeds(1)) == [overlaps]
    assert model.counters()["launches"] == sum(blocks)


def test_spills_are_recorded_and_warned_of(tmp_path):
    program = affine_program()
    statements = """
        auto* memory = reinterpret_cast<volatile float*>(result);
        float held[48];
        EACH_LANE(48) held[lane] = memory[lane];
        EACH_LANE(48) memory[lane] = held[47 - lane];"""
    launch = with_body(program.launches[0], statements, threads=1024, resident=2)
    with pytest.warns(SlowKernelWarning, match=r"spills \d+ bytes"):
        write_library(tmp_path, "m", Executable(program.plan, (launch,)), BACKEND, {})
    assert json.loads((tmp_path / "manifest.json").read_text())["kernels"][0]["spill_bytes"] > 0
