from mlcc.compiler import lower
from mlcc.ir import Builder, DType
from mlcc.options import Options
from mlcc.schedules import spills
from mlcc.schedules.records import Records
from mlcc.targets.cuda.nvcc import CompiledKernel
from mlcc.targets.gpus import DEFAULT_TARGET


def mend(monkeypatch, spills_if):
    """The launch of a softmax before and after, where a kernel spills if `spills_if(source, the first choice's)`."""
    b = Builder()
    graph = b.finish({"y": b.softmax(b.input("x", DType.FLOAT32, (64, 768)))})
    (launch,) = lower(graph, Options(level=1), DEFAULT_TARGET).launches
    first = launch.usual.code.named(launch.kernel.name)[1]

    def compile_kernels(sources, target, progress=None):
        return [CompiledKernel(b"", 32, 8 * spills_if(source, first), ()) for source in sources]

    monkeypatch.setattr(spills, "compile_kernels", compile_kernels)
    return launch.usual, spills.avoid_spills([launch], DEFAULT_TARGET, Records.load())[0].usual


def test_a_schedule_that_spills_gives_way(monkeypatch):
    before, after = mend(monkeypatch, lambda source, first: source == first)
    assert after.schedule != before.schedule
    assert after.code.source != before.code.source


def test_it_stays_if_it_is_clean_or_if_all_spill(monkeypatch):
    for always in (False, True):
        before, after = mend(monkeypatch, lambda source, first, always=always: always)
        assert after is before
