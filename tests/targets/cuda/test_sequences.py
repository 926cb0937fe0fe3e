"""Long scans, sorts, searches and scatters against the interpreter."""

import pytest

from mlcc.ir import DType, ops
from mlcc.options import Options
from tests.support.backends import lower_for
from tests.support.nests import Bench, preferring, sampling
from tests.support.sequence_cases import SIZES, scans, scatters, searches, sorts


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
