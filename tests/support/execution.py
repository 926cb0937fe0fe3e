"""Compiles graphs and runs them: on the strict emulator or, with pytest's --gpu, on hardware."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from mlcc.compiler import lower
from mlcc.description.kernel_forms import forms_of
from mlcc.library import write_library
from mlcc.options import Options, Precision
from mlcc.runtime import Model, find_library
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend

gpu_target = None  # The GPU's architecture, under --gpu.
cpu_target = None  # The level that stands in for every GPU, under --cpu.
foreign = None  # If set, it runs that level's libraries in another process: see tests/support/foreign.py.
forms_run = set()  # The kernel forms that have run, on the GPU if there is one. The plugin `outcomes` takes them.


class TrackedModel(Model):
    """Adds its kernels' forms to `forms_run` each time that it runs to the end."""

    def __init__(self, library, forms, **settings):
        super().__init__(library, **settings)
        self._forms = forms

    def run(self, *arguments, **settings):
        outputs = super().run(*arguments, **settings)
        forms_run.update(self._forms)
        return outputs


class HardwareModel(TrackedModel):
    def counters(self):
        pytest.skip("only the emulator counts what it executes")


def backend_for(name="sm_90", emulate=False):
    """The backend to compile with: on hardware, always that of the GPU's own target."""
    if cpu_target and not emulate:
        return find_backend(cpu_target)
    return find_backend(name if emulate or gpu_target is None else gpu_target)


def load_executable(executable, backend, *, strict=True, emulate=False):
    """The loaded model of a plan that is scheduled for `backend_for(...)`."""
    on_gpu = gpu_target is not None and not emulate
    is_native = on_gpu or backend.is_host
    forms = _certain_forms(executable, backend) if (on_gpu or gpu_target is None) and not backend.is_host else ()
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent) / "model"
        write_library(folder, "model", executable, backend, {}, link=is_native)
        if backend.is_host and foreign:
            return foreign.load(folder)
        if is_native:
            return HardwareModel(find_library(folder), forms)
        library = backend.build_emulated(folder, strict=strict)
        return TrackedModel(library, forms, folder=folder, strict=strict)


def _certain_forms(executable, backend):
    """Leaves out a launch whose form depends on the sizes of the run."""
    in_megakernel = executable.megakernel is not None
    choices = (forms_of(backend.target, launch, in_megakernel=in_megakernel) for launch in executable.launches)
    return {forms[0] for forms in choices if len(forms) == 1}


def load_graph(
    graph, *, precision=Precision.TF32, target="sm_90", level=2, choose=None, strict=True, emulate=False, **flags
):
    """`(model, program)`. With `emulate` the model is emulated even under --gpu, so that it has `counters()`."""
    backend = backend_for(target, emulate)
    options = Options(precision=Precision(precision), level=level, **flags)
    program = lower(graph, options, Database.load(backend), choose=choose)
    return load_executable(program, backend, strict=strict, emulate=emulate), program


def run_model(model, feeds):
    """The outputs by name."""
    return dict(zip((output.name for output in model.get_outputs()), model.run(None, feeds), strict=True))


def run_graph(graph, feeds, *, precision=Precision.TF32, target="sm_90", level=2, choose=None, strict=True):
    """The compiled graph's outputs by name."""
    model, _ = load_graph(graph, precision=precision, target=target, level=level, choose=choose, strict=strict)
    with model:
        return run_model(model, feeds)


def relative_error(actual, expected):
    """Relative L2 error. It is infinite unless the shapes are equal, with NaN and infinity in the same places."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    if not np.isfinite(actual[finite]).all():
        return np.inf
    return float(np.linalg.norm(actual[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1.0))
