"""The row-nest template against the interpreter, with teams from one thread to a cluster."""

import pytest

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.options import Options
from tests.support.backends import lower_for
from tests.support.nests import Bench, above, memory_instructions, preferring, ptx_of, sampling
from tests.support.row_cases import VARIABLE_SIZES, long_cases, norm, static_cases, variable_cases

HALF, SINGLE = DType.FLOAT16, DType.FLOAT32


CHOICES = {
    "best": None,
    "wide_teams": preferring(width=above(2), items=1, split_k=1),
    "sampled": sampling(0),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_static_shapes(choice):
    static_cases().check(CHOICES[choice])


@pytest.mark.parametrize("split_k", [1, 8])
def test_long_rows(split_k):
    long_cases().check(preferring(split_k=split_k, members=lambda members: members <= 256))


@pytest.mark.parametrize("choice", ["best", "sampled"])
def test_variable_shapes(choice):
    variable_cases().check(CHOICES[choice], VARIABLE_SIZES)


def test_a_row_that_may_be_empty_is_not_read():
    """The last empty tail starts past the end of its tensor, where the strict emulator would report a load."""
    b, n = Bench(), ix.size("n", 0, 1, 1)
    b.keep("sum", b.reduce("add", b.tensor(SINGLE, 3, n), [1]))
    b.keep("tail", b.reduce("add", b.slice(b.tensor(SINGLE, 3, 64), 1, 64 - n, n), [1]))
    b.check(sizes=[{"n": 0}, {"n": 1}])


def test_a_layer_norm_reads_its_row_once_and_its_weights_before_the_wait():
    b = Bench()
    graph = b.finish({"y": norm(b, b.tensor(HALF, 4096, 768), [1])})
    (launch,) = lower_for(graph, Options(), choose=preferring(width=8)).launches
    knobs = launch.usual.schedule.knobs
    assert knobs["items"] * knobs["members"] * 8 >= 768  # Or it would loop over the row.

    found = memory_instructions(ptx_of(launch.usual.code))
    assert found.loads_before_wait == [16] * 2 * knobs["items"]
    assert found.loads_after_wait == [16] * knobs["items"]
