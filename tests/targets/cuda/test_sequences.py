"""Long scans, sorts, searches and scatters against the interpreter."""

import numpy as np
import pytest

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.options import Options
from tests.support.backends import lower_for
from tests.support.nests import Bench, preferring, sampling

SINGLE = DType.FLOAT32
LENGTH = ix.size("n", 0, 100, 3000)
SIZES = [{"n": n} for n in (0, 1, 700)]


def scans(b):
    b.keep("sum", b.call("negate", b.add(ops.Scan("add", 1), b.tensor(SINGLE, 3, 1100))))
    b.keep("outer", b.add(ops.Scan("maximum", 1), b.tensor(DType.INT8, 2, 40, 5)))
    b.keep("variable", b.add(ops.Scan("add", 1), b.tensor(DType.INT64, 2, LENGTH)))


def sorts(b):
    specials = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 1e-40])
    x = b.tensor(SINGLE, 2, 3000)
    top = b.add(ops.Sort(1, 10, True), x)
    b.keep("top", top, b.take_along(x, top, 1))
    b.keep("rising", b.add(ops.Sort(0, 5, True), b.tensor(DType.INT64, 900, make=lambda _: np.arange(900) - 450)))
    for dtype, descending in ((SINGLE, True), (DType.FLOAT64, False)):
        x = b.tensor(dtype, 70, 2, make=lambda shape: b.random.choice(specials, shape))
        b.keep("specials", b.add(ops.Sort(0, 70, descending), x))
    b.keep("ties", b.add(ops.Sort(0, LENGTH, False), b.tensor(DType.INT8, LENGTH)))


def searches(b):
    def few_values(shape):
        return b.random.choice([np.nan, np.inf, 0.0, -0.0, 1, -1], shape)

    rows = b.tensor(SINGLE, 2, LENGTH, make=lambda shape: np.sort(few_values(shape)))
    b.keep("counts", b.add(ops.Search(), rows, b.tensor(SINGLE, 2, 150, make=few_values)))


def scatters(b):
    for combine, dtype in ((None, DType.FLOAT16), ("add", SINGLE), ("minimum", DType.INT8)):
        operands = b.tensor(dtype, 300, 10), b.tensor(dtype, LENGTH, 10), b.tensor(DType.INT64, LENGTH, 1)
        b.keep(f"rows_{combine}", b.add(ops.Scatter((None, 1), combine), *operands))
    operands = b.tensor(SINGLE, 40, 7), b.tensor(SINGLE, 30, 5), b.tensor(DType.INT32, 30, 5)
    b.keep("elements", b.call("abs", b.add(ops.Scatter((None, 1)), *operands)))
    operands = b.tensor(DType.INT64, 50, 30), b.tensor(DType.INT64, 90), *(b.tensor(DType.INT64, 90) for _ in "ij")
    b.keep("points", b.add(ops.Scatter((None, None), "add"), *operands))


@pytest.mark.parametrize("choose", [None, preferring(members=128, tile_m=8, threads=32, capacity=64), sampling(1)])
def test_results(choose):
    b = Bench()
    for family in (scans, sorts, searches, scatters):
        family(b)
    b.check(choose, SIZES)


def test_a_sort_of_more_than_the_buffer_holds():
    b = Bench()
    b.keep("sorted", b.add(ops.Sort(0, 4200, False), b.tensor(DType.INT64, 4200)))
    b.check(preferring(threads=32))


@pytest.mark.parametrize(
    ("family", "template"), [(scans, "scan"), (sorts, "sort"), (searches, "search"), (scatters, "scatter")]
)
def test_long_sequences_get_their_own_templates(family, template):
    b = Bench()
    family(b)
    launches = lower_for(b.finish(b.outputs), Options()).launches
    templates = [launch.usual.schedule.template for launch in launches]
    assert templates.count(template) == sum(node.op.name.lower() == template for node in b.nodes)
