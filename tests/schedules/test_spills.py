"""A schedule that the compiler finds to spill gives way to another."""

import pytest

from mlcc.ir import Builder, DType
from mlcc.options import Options, Vetting
from mlcc.targets.cuda import backend
from mlcc.targets.cuda.toolchain.nvcc import CompiledKernel
from tests.support.backends import lower_for


def vetted(monkeypatch, spills_if):
    """A softmax's variant before and after, where a kernel spills if `spills_if(source, the first choice's)`."""
    b = Builder()
    graph = b.finish({"y": b.softmax(b.input("x", DType.FLOAT32, (64, 768)))})
    (before,) = lower_for(graph, Options(level=1)).launches
    code = before.usual.code
    first = code.source(code.symbol(before.kernel.name))

    def compile_kernels(sources, target, progress=None):
        return [CompiledKernel(b"", 32, 8 if spills_if(source, first) else 0, ()) for source in sources]

    monkeypatch.setattr(backend, "compile_kernels", compile_kernels)
    (after,) = lower_for(graph, Options(level=1), vet=Vetting.ALL).launches
    return before.usual, after.usual


def test_a_schedule_that_spills_gives_way(monkeypatch):
    before, after = vetted(monkeypatch, lambda source, first: source == first)
    assert after.schedule != before.schedule
    assert after.code.digest != before.code.digest


@pytest.mark.parametrize("all_spill", [False, True])
def test_it_stays_if_it_is_clean_or_if_all_spill(monkeypatch, all_spill):
    before, after = vetted(monkeypatch, lambda source, first: all_spill)
    assert (after.schedule, after.code.digest) == (before.schedule, before.code.digest)
