"""Small models to tune, and stand-ins for nvcc and the GPU that make the search's tests quick and exact."""

import time
import zlib
from dataclasses import dataclass, fields

import numpy as np

from mlcc.ir import Builder, DType
from mlcc.options import Options, Precision
from mlcc.schedules.records import read_records
from mlcc.targets import measuring
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.measuring import Build, Status
from mlcc.tuning.measuring.descent import descend
from mlcc.tuning.measuring.trials import Measurement
from mlcc.tuning.search import Limits
from mlcc.tuning.tuner import tune
from mlcc.tuning.workload import Workload
from tests.support.backends import BACKEND, lower_for

BATCH = 5  # Candidates that `NoCompiler` takes at once.


def layers(rows=96, widths=(256, 192, 128), bias=True, dtype=DType.FLOAT16):
    """GEMMs, one after another."""
    b, random = Builder(), np.random.default_rng(0)
    x = b.input("x", dtype, (rows, widths[0]))
    for width in widths[1:]:
        x = b.matmul(x, b.constant(random.integers(-1, 2, (x.shape[-1], width)), dtype))
        x = b.call("add", x, b.constant(random.integers(-9, 9, width), dtype)) if bias else x
    return b.finish({"y": x})


def program_of(graph, *paths, level=1, precision="tf32"):
    return lower_for(graph, Options(Precision(precision), level), records=paths)


def workload_of(graph, name="model", precision="tf32"):
    return Workload.of(name, program_of(graph, precision=precision), BACKEND)


def schedules_of(program):
    return [launch.usual.schedule for launch in program.launches]


def records_in(path):
    return read_records(path, BACKEND)


@dataclass(frozen=True, kw_only=True)
class Sabotaged(CudaKernel):
    """A kernel that runs `statement` first. It is here so that the measuring process can import it."""

    statement: str

    @staticmethod
    def of(code, statement):
        return Sabotaged(statement=statement, **{field.name: getattr(code, field.name) for field in fields(code)})

    def source(self, symbol):
        before, launch, after = super().source(symbol).rpartition("mlcc::launch_tile<")
        assert launch
        return f"{before}{self.statement}\n  {launch}{after}"


class NoCompiler(measuring.Builder):
    jobs, batch = 2, BATCH

    def build(self, codes, worthwhile=None):
        return Build({code.digest: b"" for code in codes})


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
            yield Measurement(Status.MEASURED, self.time_of(code))

    def refine(self, job):
        def total(picks):
            pairs = zip(job.finalists, picks, strict=True)
            return sum(self.in_model(finalists.codes[pick]) for finalists, pick in pairs)

        counts = [len(finalists.codes) for finalists in job.finalists]
        return descend(counts, job.untuned, job.starts, lambda tried: np.array([list(map(total, tried))]), np.inf)


def tuned(workloads, path, runner, compiler=None, *, seconds=600, trials=None, exhaustive=False, **more):
    limits = Limits(time.monotonic() + seconds, trials, exhaustive)
    return tune(workloads, BACKEND, path, limits, runner, compiler or NoCompiler(), **more)
