"""Runs a CPU library in a process of its own: under a sanitizer, or under qemu for another processor."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

from mlcc.ir import DType
from mlcc.targets.cpu.levels import find_level
from mlcc.targets.cpu.toolchain import find_compiler

DRIVER = Path(__file__).with_name("run_library.c")


@dataclass(frozen=True)
class Foreign:
    level: str
    flags: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()

    def compiler(self, level, libraries=()):
        gxx = find_compiler(level, libraries)
        return replace(gxx, compile_flags=self.flags, link_flags=(*self.flags, *gxx.link_flags))

    def load(self, folder):
        return ForeignModel(self, folder)


class ForeignModel:
    """As much of a `Model` as `run_model` uses."""

    def __init__(self, way, folder):
        self._way, self._scratch = way, TemporaryDirectory()
        self._folder = shutil.copytree(folder, Path(self._scratch.name, "model"))
        self._manifest = json.loads((folder / "manifest.json").read_bytes())
        program = find_compiler(find_level(way.level)).program
        linking = "-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"
        subprocess.run([program, *way.flags, "-x", "c", DRIVER, *linking, "-o", "run"], cwd=self._folder, check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._scratch.cleanup()

    def get_outputs(self):
        return [SimpleNamespace(name=port["name"]) for port in self._manifest["outputs"]]

    def run(self, _, feeds):
        finished = self.try_to_run(feeds)
        assert finished.returncode == 0, finished.stderr
        return [self._output(number, port) for number, port in enumerate(self._manifest["outputs"])]

    def try_to_run(self, feeds):
        variable, sizes = {size["name"] for size in self._manifest["sizes"]}, {}
        for number, port in enumerate(self._manifest["inputs"]):
            (self._folder / f"input{number}").unlink(missing_ok=True)
            if (array := feeds.get(port["name"])) is not None:
                (self._folder / f"input{number}").write_bytes(array.tobytes())
                sizes |= {name: n for name, n in zip(port["shape"], array.shape, strict=True) if name in variable}

        command = [
            *self._way.launcher,
            self._folder / "run",
            self._folder,
            *(str(x) for pair in sizes.items() for x in pair),
        ]
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    def _output(self, number, port):
        content, rank = (self._folder / f"output{number}").read_bytes(), len(port["shape"])
        shape = np.frombuffer(content[: 8 * rank], np.int64)
        return np.frombuffer(content[8 * rank :], DType(port["dtype"]).numpy).reshape(shape)
