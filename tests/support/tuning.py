"""Small models to tune, and stand-ins for nvcc and the GPU that make the search's tests quick and exact."""

import time
import zlib

import numpy as np

from mlcc.compiler import lower
from mlcc.ir import Builder, DType
from mlcc.options import Options, Precision
from mlcc.schedules.records import Records, Status
from mlcc.targets.gpus import DEFAULT_TARGET as TARGET
from mlcc.tuning.measuring import builder
from mlcc.tuning.measuring.descent import descend
from mlcc.tuning.measuring.trials import Outcome
from mlcc.tuning.search import Limits
from mlcc.tuning.tuner import tune
from mlcc.tuning.workload import Workload


def layers(rows=96, widths=(256, 192, 128), bias=True, dtype=DType.FLOAT16):
    """Products, one after another."""
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", dtype, (rows, widths[0]))
    for width in widths[1:]:
        x = b.matmul(x, b.constant(random.integers(-1, 2, (x.shape[-1], width)), dtype))
        x = b.call("add", x, b.constant(random.integers(-9, 9, width), dtype)) if bias else x
    return b.finish({"y": x})


def program_of(graph, *paths, level=1, precision="tf32"):
    return lower(graph, Options(Precision(precision), level), TARGET, records=Records.load(paths))


def workload_of(graph, name="model"):
    return Workload.of(name, program_of(graph))


def schedules_of(program):
    return [launch.usual.schedule for launch in program.launches]


class NoCompiler(builder.Builder):
    def build(self, codes, worthwhile=None):
        return builder.Build({builder.symbol_of(code): b"" for code in codes})


class ImaginaryGpu:
    """A kernel's time is a hash of its source. Inside a model it is `in_model(code)`, if that is given."""

    slots = 1

    def __init__(self, in_model=None):
        self.measured, self.in_model = [], in_model or self.time_of

    @staticmethod
    def time_of(code):
        return 2 + zlib.crc32(code.digest.encode()) % 10000 / 20000

    def card(self):
        return "imaginary"

    def measure(self, trials):
        for code in trials.codes:
            self.measured.append(code.digest)
            yield Outcome(Status.MEASURED, self.time_of(code))

    def refine(self, job):
        def total(picks):
            return sum(self.in_model(one.codes[pick]) for one, pick in zip(job.finalists, picks, strict=True))

        counts = [len(one.codes) for one in job.finalists]
        return descend(counts, job.untuned, job.starts, lambda some: np.array([list(map(total, some))]), np.inf)


def tuned(workloads, path, rig, compiler=None, *, seconds=600, trials=None, exhaustive=False, **more):
    limits = Limits(time.monotonic() + seconds, trials, exhaustive)
    return tune(workloads, TARGET, path, limits, rig, compiler or NoCompiler(TARGET), **more)
