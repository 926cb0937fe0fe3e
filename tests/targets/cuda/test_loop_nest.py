"""The loop-nest template against the interpreter, under each kind of schedule."""

import pytest

from mlcc.ir import DType
from mlcc.options import Options
from tests.support.backends import lower_for, schedules_for
from tests.support.loop_cases import VARIABLE_SIZES, depthwise, static_cases, variable_cases
from tests.support.nests import Bench, above, memory_instructions, preferring, ptx_of, sampling

HALF, BRAIN, SINGLE = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32


CHOICES = {
    "wide": preferring(width=above(2), items=1, flat=1),
    "tiled": preferring(width=above(2), items=above(2)),
    "sampled": sampling(0),
}


@pytest.mark.parametrize("choice", CHOICES)
def test_static_shapes(choice):
    static_cases().check(CHOICES[choice])


@pytest.mark.parametrize("choice", ["wide", "tiled"])
def test_variable_shapes(choice):
    variable_cases().check(CHOICES[choice], VARIABLE_SIZES)


def compiled(b, node, choose=None):
    (launch,) = lower_for(b.finish({"y": node}), Options(), choose=choose).launches
    return ptx_of(launch.usual.code)


def test_a_tile_shares_its_windows_and_loads_weights_before_the_wait():
    b = Bench()
    found = memory_instructions(compiled(b, depthwise(b, HALF, (1, 16, 16, 32), 3), preferring(width=8, items=4)))
    assert found.loads_before_wait == [16] * (9 + 1)
    assert found.loads_after_wait == [16] * 3 * (4 + 2)


def test_no_candidate_holds_more_of_a_window_than_there_are_registers():
    b = Bench()
    graph = b.finish({"y": depthwise(b, HALF, (8, 56, 56, 144), 5, stride=2)})
    (kernel,) = lower_for(graph, Options()).plan.kernels
    tiles = {(x.knobs["width"], x.knobs["items"]) for x in schedules_for(kernel.problem) if x.template == "loop_nest"}
    assert (4, 4) in tiles
    assert (8, 4) not in tiles


def test_a_large_transposition_moves_vectors_on_both_sides():
    b = Bench()
    found = memory_instructions(compiled(b, b.transpose(b.tensor(HALF, 2048, 1024), (1, 0))))
    assert min(found.loads_after_wait) > HALF.bytes
    assert min(found.stores) > HALF.bytes


def test_dense_axes_merge_so_that_a_ragged_last_one_vectorises():
    b = Bench()
    ragged = compiled(b, b.call("tanh", b.tensor(HALF, 4096, 64, 7)))
    assert set(memory_instructions(ragged).loads_after_wait) == {16}

    b = Bench()
    assert ragged == compiled(b, b.call("tanh", b.tensor(HALF, 4096 * 64 * 7)))  # So it divides no index.
