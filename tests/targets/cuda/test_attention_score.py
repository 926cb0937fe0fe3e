"""What the analysis makes of a score, and which schedules are offered for it."""

import math

import pytest

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.options import Options
from mlcc.problems import ACCUMULATOR, AttentionProblem
from mlcc.targets.backend import find_backend
from mlcc.targets.common.score import analyse_score
from mlcc.targets.gpus import TARGETS
from tests.support.attention_cases import AttentionGraph
from tests.support.backends import lower_for, schedules_for


def problem_of(kind, dtype=DType.FLOAT16, **shape):
    cases = AttentionGraph(dtype)
    cases.add("result", kind, **shape)
    plan = lower_for(cases.finish(), Options()).plan
    (problem,) = (kernel.problem for kernel in plan.kernels if isinstance(kernel.problem, AttentionProblem))
    return problem


@pytest.mark.parametrize("kind", ["plain", "causal", "window"])
def test_a_plain_scale_costs_nothing(kind):
    score = analyse_score(problem_of(kind))
    assert score.inside is ACCUMULATOR
    assert score.scale == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("kind", "lowest", "highest", "can_skip", "must_check_rows"),
    [
        ("padding", None, None, False, False),
        ("causal", None, 80, True, False),
        ("causal_soft", None, 80, False, False),
        ("causal_padded", None, 80, True, True),
        ("causal_padded_zeros", None, 80, True, False),
        ("causal_masked_twice", None, 80, True, True),
        ("causal_bias", None, 80, True, True),
        ("strictly_past", None, -70, True, True),
        ("window", -20, 5, True, False),
    ],
)
def test_the_band(kind, lowest, highest, can_skip, must_check_rows):
    score = analyse_score(problem_of(kind, queries=80, keys=160))
    assert (score.lowest, score.highest) == (lowest, highest)
    assert (score.can_skip, score.must_check_rows) == (can_skip, must_check_rows)


def test_a_causal_mask_of_variable_size_leaves_no_row_empty():
    length = ix.size("length", 1, 128, 512)
    score = analyse_score(problem_of("causal", queries=length, keys=length))
    assert (score.highest, score.ceiling) == (0, -math.inf)


@pytest.mark.parametrize(
    ("kind", "counts"),
    [("padding", (0, 1, 0)), ("causal_padded", (0, 1, 0)), ("causal_bias", (0, 0, 1)), ("slopes", (1, 0, 0))],
)
def test_terms_are_computed_once(kind, counts):
    score = analyse_score(problem_of(kind))
    assert (len(score.query_terms), len(score.key_terms), len(score.pair_terms)) == counts


@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.FLOAT32])
@pytest.mark.parametrize("head", [8, 128, 256])
def test_every_target_has_schedules_that_fit(dtype, head):
    problem = problem_of("causal_padded", dtype, queries=1000, keys=1000, head=head)
    for name, target in TARGETS.items():
        backend = find_backend(name)
        if not backend.multiplies(problem.format):
            continue
        schedules = schedules_for(problem, backend)
        assert schedules
        for schedule in schedules:
            assert backend.generate(problem, schedule).shared_bytes <= target.shared_bytes_per_block
