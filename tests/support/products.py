"""Graphs of many small GEMMs, one of each kind of operand, for testing the GEMM templates.

The data are -1, 0 and 1, so every format computes them exactly and results can be compared for equality.
"""

import random

import numpy as np

from mlcc.ir import Builder, DType, interpret, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops import Window
from mlcc.options import Options, Precision
from mlcc.problems import Gemm
from mlcc.targets.backend import find_backend
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from tests.support.backends import lower_for
from tests.support.execution import load_graph, run_model

LENGTH, SIDE = ix.size("length", 1, 70, 150), ix.size("side", 3, 9, 20)
MANY = ix.size("many", 1, 20000, 20000)  # Scheduled as a large problem, and run as a small one.
FEW = ix.size("few", 0, 40, 80)
SIZES = ({"length": 1, "side": 3, "many": 1, "few": 0}, {"length": 139, "side": 13, "many": 300, "few": 77})


class Products:
    def __init__(self, dtype):
        self.b, self.dtype, self.outputs = Builder(), dtype, {}
        self.random = np.random.default_rng(0)

    def input(self, *shape, dtype=None):
        return self.b.input(f"x{len(self.b.inputs)}", dtype or self.dtype, shape)

    def weights(self, *shape):
        return self.b.constant(self.random.integers(-1, 2, shape), self.dtype)

    def turned(self, *shape):
        """An input whose last two axes lie the other way round in memory."""
        return self.b.move_axis(self.input(*shape[:-2], shape[-1], shape[-2]), -1, -2)

    def planar(self, images, *shape):
        """A float32 image with its channels first, as it comes from outside."""
        x = self.input(images, shape[-1], *shape[:-1], dtype=DType.FLOAT32)
        return self.b.cast(self.b.move_axis(x, 1, -1), self.dtype)

    def matmul(self, name, left, right):
        self.outputs[name] = self.b.matmul(left, right)

    def conv(self, name, x, filters, windows, groups=1, weights=None):
        shape = (filters, *(window.taps for window in windows), x.shape[-1] // groups)
        op = ops.Conv(tuple(windows), groups)
        self.outputs[name] = self.b.add(op, x, (weights or self.weights)(*shape), self.weights(filters))

    def add_residual(self, name):
        y = self.outputs[name]
        bias, residual = self.weights(y.shape[-1]), self.input(*y.shape)
        self.outputs[name] = self.b.map(lambda a, b, c: sc.call("maximum", a + b + c, -3), y, bias, residual)

    def finish(self):
        return self.b.finish(self.outputs)


def same(taps, stride=1, dilation=1):
    return Window(taps, stride, dilation, taps // 2 * dilation, taps // 2 * dilation)


def every_kind(dtype):
    p = Products(dtype)
    p.matmul("weights", p.input(LENGTH, 328), p.weights(328, 200))
    p.add_residual("weights")
    p.matmul("whole tiles", p.input(256, 256), p.weights(256, 256))
    p.matmul("odd", p.input(37, 203), p.weights(203, 75))
    p.matmul("vector", p.input(1, 520), p.weights(520, 44))
    p.matmul("no depth", p.input(5, FEW), p.input(FEW, 24))
    p.matmul("short", p.input(130, 24), p.weights(24, 16))
    p.matmul("batched weights", p.input(3, 20, 72), p.weights(3, 72, 40))
    p.matmul("weights on the left", p.weights(2, 40, 136), p.input(2, 136, 72))
    p.matmul("variable columns", p.input(2, 40, 136), p.turned(2, 136, LENGTH))
    p.matmul("variable depth", p.turned(2, 72, LENGTH), p.input(2, LENGTH, 136))
    p.matmul("gathered on both sides", p.turned(2, 37, LENGTH), p.input(2, LENGTH, 21))
    sliced = p.b.slice(p.input(2, 40, 80), -1, 0, 75), p.b.slice(p.input(2, 75, 48), -1, 0, 43)
    p.matmul("ragged chunks", *sliced)
    p.conv("image", p.input(2, SIDE, 11, 24), 72, [same(3), same(3, 2)])
    p.add_residual("image")
    p.conv("line", p.input(2, LENGTH, 16), 40, [same(5, 1, 2)], weights=p.input)
    p.conv("volume", p.input(1, 4, 5, SIDE, 8), 24, [Window(2), same(3), Window(3, 2, 1, 0, 1)])
    p.conv("groups", p.input(1, 7, SIDE, 48), 60, [same(3), same(3)], groups=3)
    p.conv("odd groups", p.input(1, 7, SIDE, 20), 36, [same(3), same(3)], groups=2)
    p.conv("channels first", p.planar(2, 5, SIDE, 40), 24, [Window(1), Window(1)])
    p.outputs["channels first"] = p.b.move_axis(p.outputs["channels first"], -1, 1)
    p.conv("patch embedding", p.planar(2, 24, 32, 3), 96, [Window(8, 8), Window(8, 8)])
    p.conv("stem", p.planar(2, SIDE, 21, 3), 32, [same(3, 2), same(3, 2)])
    return p.finish()


def large(dtype):
    p = Products(dtype)
    p.matmul("weights", p.input(MANY, 264), p.weights(264, 504))
    p.add_residual("weights")
    p.matmul("three quarters", p.input(MANY, 200), p.weights(200, 192))
    p.matmul("transposed", p.input(2, MANY, 136), p.input(2, 136, 256))
    p.conv("image", p.input(1, MANY, 64), 128, [same(3)])
    return p.finish()


def stems(dtype):
    p = Products(dtype)
    p.conv("wide", p.planar(2, 32, 64, 3), 64, [same(7, 2), same(7, 2)])
    p.conv("ragged", p.planar(2, SIDE, LENGTH, 3), 32, [same(3, 2), same(3, 2)])
    p.add_residual("ragged")
    p.conv("channels last", p.input(1, 19, SIDE, 5), 75, [same(3, 1, 2), Window(2, 1, 1, 1, 0)])
    p.conv("one channel", p.planar(1, 12, 12, 1), 24, [Window(5), Window(5)])
    p.conv("line", p.planar(3, LENGTH, 2), 136, [same(9, 4)])
    p.conv("volume", p.planar(1, 3, SIDE, 10, 3), 16, [same(3), same(3, 2), same(3)])
    shifted = p.b.map(lambda x: x + 1, p.planar(1, 9, 17, 3))  # The padding must stay zero.
    p.conv("normalised", shifted, 48, [same(3), same(3)])
    p.conv("more tiles than blocks", p.planar(600, 2, 2, 3), 16, [same(3), same(3)])
    return p.finish()


def sampler(template, seed):
    """Chooses a random schedule of the template for every GEMM."""
    generator = random.Random(seed)

    def choose(problem, schedules):
        if not isinstance(problem, Gemm):
            return schedules[0]
        return generator.choice([schedule for schedule in schedules if schedule.template == template])

    return choose


def sampler_or_best(seed, **wanted):
    """Chooses a random schedule among those with this `template` and these knobs, wherever there is one."""
    generator = random.Random(seed)

    def choose(problem, schedules):
        own = [x for x in schedules if wanted.items() <= {"template": x.template, **x.knobs}.items()]
        return generator.choice(own or schedules[:1])

    return choose


def best_of(template):
    """Chooses the template's best schedule wherever it has one."""
    return lambda problem, schedules: min(schedules, key=lambda schedule: schedule.template != template)


def feeds_for(graph, sizes):
    """Bytes take their whole range."""
    generator = np.random.default_rng(1)

    def draw(node):
        limits = (0, 256) if node.dtype.bytes == 1 else (-1, 2)
        return generator.integers(*limits, [ix.concrete(dim, sizes) for dim in node.shape]).astype(node.dtype.numpy)

    return {name: draw(node) for name, node in graph.inputs.items()}


def check_exactly(graph, choose, **settings):
    """Runs the chosen schedules at the smallest sizes and at ragged larger ones, and returns the program."""
    model, program = load_graph(graph, choose=choose, **settings)
    with model:
        for sizes in SIZES:
            feeds = feeds_for(graph, sizes)
            outputs = run_model(model, feeds)
            for name, expected in interpret(graph, feeds).items():
                np.testing.assert_array_equal(outputs[name].astype(np.float64), expected.astype(np.float64), name)
    return program


def spill_bytes(launches, backend):
    """What nvcc reports of each launch's usual kernel."""
    sources = [launch.usual.code.source("kernel") for launch in launches]
    return [kernel.spill_bytes for kernel in compile_kernels(sources, backend.architecture)]


def spills_of(graph, template, target, precision=Precision.TF32):
    """Compiles the best schedule of the template for each GEMM."""
    backend = find_backend(target)
    launches = lower_for(graph, Options(precision=precision), backend, choose=best_of(template)).launches
    return spill_bytes([launch for launch in launches if launch.usual.schedule.template == template], backend)
