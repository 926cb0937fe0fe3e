"""The tuner races fusions across layers against the plain kernels, and `compile` takes each one that won."""

from mlcc.options import Options
from mlcc.problems import Chain, extent_of
from mlcc.schedules.database import Database
from mlcc.tuning.workload import workload_of
from tests.support.backends import BACKEND, lower_for
from tests.support.layers import Layers
from tests.support.tuning import ImaginaryGpu, tuned


class FavoursNarrowChains(ImaginaryGpu):
    @staticmethod
    def time_of(code):
        is_wide = isinstance(code.problem, Chain) and extent_of(code.problem.first.column) > 32
        return 9.0 if is_wide else 2.0


def test_each_site_goes_to_the_faster_form(tmp_path):
    b, path = Layers(), tmp_path / "records.jsonl"
    for hidden in (32, 64):
        b.keep("mlp", b.linear(b.relu(b.linear(b.x(64, 16), hidden)), 16))
    graph, options = b.finish(b.outputs), Options(level=1)

    def kinds(**flags):
        kernels = lower_for(graph, Options(level=1, **flags), records=[path]).plan.kernels
        return sorted(kernel.problem.title for kernel in kernels)

    tuned([workload_of("model", graph, options, Database.load(BACKEND))], path, None)
    assert kinds() == ["GEMM"] * 4  # Predictions decide nothing.

    tuned([workload_of("model", graph, options, Database.load(BACKEND))], path, FavoursNarrowChains(), trials=3)
    assert kinds() == ["Chain", "GEMM", "GEMM"]
    assert (kinds(fuse_layers=True), kinds(fuse_layers=False)) == (["Chain"] * 2, ["GEMM"] * 4)
