"""Whole graphs on the CPU: random ones, and those with branches, loops and sizes from data."""

import pytest

from tests import test_procedures, test_random_graphs
from tests.support.cpus import NARROW, WIDE, on_cpus
from tests.support.procedures import CASES
from tests.support.suites import first_quick


@on_cpus(NARROW)
@pytest.mark.parametrize("seed", first_quick(range(100, 124), 4))
def test_three_ways_agree(seed):
    test_random_graphs.test_three_ways_agree(seed)


@on_cpus(WIDE)
@pytest.mark.parametrize("seed", first_quick(range(12), 2))
def test_variable_sizes_nan_and_extreme_values(seed):
    test_random_graphs.test_variable_sizes_nan_and_extreme_values(seed)


@pytest.mark.parametrize("cpu", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", first_quick(sorted(CASES, key=lambda name: -CASES[name].reads), 3))
def test_every_path_matches_onnxruntime(name, cpu):
    test_procedures.test_every_path_matches_onnxruntime(name)
