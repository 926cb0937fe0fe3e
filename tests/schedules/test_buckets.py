"""Schedules for each power-of-two bucket of a kernel's work."""

import numpy as np
import pytest

from mlcc.ir import index as ix
from mlcc.ir import interpret
from mlcc.schedules.buckets import MOST_VARIANTS
from mlcc.schedules.ranking import estimate, estimates
from mlcc.schedules.tasks import Task
from tests.support.backends import BACKEND
from tests.support.execution import load_graph, run_model
from tests.support.tuning import layers, program_of

BATCH, LENGTH = ix.size("batch", 1, 2, 32), ix.size("length", 0, 64, 512)


@pytest.fixture(scope="module")
def launch():
    return program_of(layers(BATCH * LENGTH, (1024, 768)), level=2).launches[0]


def test_there_are_a_few_variants_with_one_packing(launch):
    limits = [variant.limit for variant in launch.variants]
    assert launch.work == BATCH * LENGTH and 1 < len(limits) <= MOST_VARIANTS
    assert limits == sorted(set(limits)) and limits[-1] >= 32 * 512
    assert all(limit.bit_count() == 1 for limit in limits)
    assert all(variant.code.packing == launch.usual.code.packing for variant in launch.variants)


def test_the_usual_sizes_get_their_best_schedule_and_the_largest_a_better_one_than_that(launch):
    problem = launch.kernel.problem
    assert launch.usual.schedule == next(iter(estimates(Task.of(problem), BACKEND)))
    largest = Task.of(problem, {"batch": 32, "length": 512})
    own, usual = (estimate(largest, variant.schedule, BACKEND) for variant in (launch.variants[-1], launch.usual))
    assert own < 0.8 * usual


def test_low_levels_keep_one_schedule():
    assert len(program_of(layers(BATCH * LENGTH, (1024, 768)), level=1).launches[0].variants) == 1


def test_each_variant_is_right_on_both_sides_of_its_limit():
    graph = layers(ix.size("rows", 0, 16, 4096), (512, 128))
    model, program = load_graph(graph, strict=False)
    limits = [variant.limit for variant in program.launches[0].variants[:-1]]
    assert limits
    with model:
        for rows in (0, 1, *limits, *(limit + 1 for limit in limits)):
            feeds = {"x": np.random.default_rng(rows).integers(-1, 2, (rows, 512)).astype(np.float16)}
            np.testing.assert_array_equal(run_model(model, feeds)["y"], interpret(graph, feeds)["y"])
