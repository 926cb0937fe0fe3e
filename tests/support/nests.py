"""Checks many small kernels, each under a schedule of its own, in one emulated library."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from mlcc.ir import Builder, DType, interpret
from mlcc.ir import index as ix
from mlcc.options import Precision
from mlcc.targets.cuda.toolchain.nvcc import INCLUDE_FOLDER
from mlcc.targets.cuda.toolchain.tools import find_toolchain
from mlcc.targets.toolchain.tools import run_tool, scratch_folder
from tests.support.execution import load_graph, run_model

# Of the largest expected value. The interpreter rounds after every node, and a kernel only once.
TOLERANCES = {DType.FLOAT16: 3e-3, DType.BFLOAT16: 2e-2, DType.FLOAT32: 2e-5, DType.FLOAT64: 1e-12}


class Bench(Builder):
    """A builder that names its inputs and outputs, and can make values for the inputs."""

    def __init__(self):
        super().__init__()
        self.outputs, self.makers, self.random = {}, {}, np.random.default_rng(0)

    def values(self, dtype, shape):
        if dtype.is_float:
            return self.random.standard_normal(shape).astype(dtype.numpy)
        low, high = (0, 2) if dtype is DType.BOOL else (-50, 50)
        return self.random.integers(low, high, shape).astype(dtype.numpy)

    def tensor(self, dtype, *shape, make=None):
        """`make` takes the concrete shape."""
        name = f"x{len(self.inputs)}"
        self.makers[name] = make or (lambda concrete: self.values(dtype, concrete))
        return self.input(name, dtype, shape)

    def weights(self, dtype, *shape):
        return self.constant(self.values(dtype, shape))

    def keep(self, name, *nodes):
        for node in nodes:
            self.outputs[f"{name}_{len(self.outputs)}"] = node

    def check(self, choose=None, sizes=({},), precision=Precision.FP32, compare=None, **settings):
        """Runs at each of the sizes, and compares every output with the interpreter's. Returns the program."""
        graph = self.finish(self.outputs)
        model, program = load_graph(graph, precision=precision, choose=choose, **settings)
        with model:
            for given in sizes:
                self._compare(graph, model, given, compare or assert_close)
        return program

    def feeds(self, sizes):
        shapes = {name: [ix.concrete(dim, sizes) for dim in node.shape] for name, node in self.inputs.items()}
        return {name: np.asarray(self.makers[name](shapes[name]), self.inputs[name].dtype.numpy) for name in shapes}

    def _compare(self, graph, model, given, compare):
        feeds = self.feeds(given)
        results = run_model(model, feeds)
        for name, expected in interpret(graph, feeds).items():
            compare(results[name], expected, f"{name} at {given}")


class MemoryInstructions(NamedTuple):
    """The bytes that each global load and store moves, in a kernel as nvcc compiles it."""

    loads_before_wait: list[int]
    loads_after_wait: list[int]
    stores: list[int]


def ptx_of(code):
    """What nvcc makes of a generated kernel, for sm_90."""
    toolchain = find_toolchain()
    with scratch_folder({"kernel.cu": code.source("kernel")}) as folder:
        flags = ["-ptx", "-std=c++17", "-O3", "-arch=sm_90a", f"-I{INCLUDE_FOLDER}"]
        run_tool([toolchain.nvcc, "-ccbin", toolchain.gxx, *flags, "kernel.cu"], folder)
        return (folder / "kernel.ptx").read_text()


def memory_instructions(ptx):
    def widths(operation, text):
        found = re.findall(rf"\b{operation}(?:\.global)?(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)\s", text)
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in found]

    # Threads without a task wait too, on a path of their own, which touches no memory.
    first_load = re.search(r"\bld(?!\.param)\.", ptx).start()
    first_store = re.search(r"\bst(?!\.shared)\.", ptx).start()
    wait = max(ptx.rfind("griddepcontrol.launch_dependents", 0, first_store), first_load)
    return MemoryInstructions(widths("ld", ptx[:wait]), widths("ld", ptx[wait:]), widths("st", ptx))


def assert_close(actual, expected, name):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if (tolerance := TOLERANCES.get(DType.of(expected.dtype))) is None:
        np.testing.assert_array_equal(actual, expected, name)
    else:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, 0, tolerance * largest, err_msg=name)


def preferring(**wanted):
    """Chooses the best schedule among those that fit the most wishes. A wish is a knob's value, or a test of it."""

    def misses(schedule):
        wishes = ((schedule.knobs.get(name), wish) for name, wish in wanted.items())
        return sum(value is None or not (wish(value) if callable(wish) else value == wish) for value, wish in wishes)

    return lambda problem, schedules: min(schedules, key=misses)


def sampling(seed):
    """Chooses at random, and the same again for the same problem."""
    random, chosen = np.random.default_rng(seed), {}

    def index(problem, count):  # Targets offer different numbers of schedules for one problem.
        return chosen.setdefault((problem, count), random.integers(count))

    return lambda problem, schedules: schedules[index(problem, len(schedules))]


def above(limit):
    return lambda value: value > limit


def pairs_of(values):
    """Two arrays that hold every pair of the values."""
    return (np.array(side, values.dtype) for side in zip(*itertools.product(values, repeat=2), strict=True))
