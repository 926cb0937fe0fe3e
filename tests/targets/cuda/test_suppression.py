"""The suppression template against the interpreter."""

import pytest

from mlcc.ir import index as ix
from mlcc.targets.cuda.templates.sequences import suppress
from tests.support.nests import Bench, preferring
from tests.support.sequence_cases import suppression

BOXES = ix.size("n", 0, 100, 1500)


@pytest.mark.parametrize("choose", [None, preferring(capacity=256, threads=128)])
def test_results(choose, monkeypatch):
    monkeypatch.setattr(suppress, "_MOST_CACHED", 50)
    b = Bench()
    b.keep("sparse", suppression(b, 2, 3, 700, 40, limit=37, eligible=0.06))
    b.keep("with_epilogue", b.call("negate", suppression(b, 1, 1, BOXES, BOXES)))
    b.check(choose, [{"n": n} for n in (0, 1, 33, 1100)])
