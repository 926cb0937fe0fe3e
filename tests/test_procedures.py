"""Branches, loops, sizes from data and assumed sizes: imported, and then compiled, against onnxruntime."""

import pytest

from mlcc.compiler import lower
from mlcc.ir import Procedure
from mlcc.schedules.database import Database
from tests.importer.models import agrees
from tests.support.execution import backend_for, load_executable, run_model
from tests.support.procedures import CASES
from tests.support.tricky_models import assert_same, run_onnxruntime


@pytest.mark.parametrize("name", CASES)
def test_every_path_matches_onnxruntime(name):
    case, backend = CASES[name], backend_for()
    graph = agrees(case.model, *case.all_feeds, options=case.options)
    assert isinstance(graph, Procedure)

    program = lower(graph, case.options, Database.load(backend))
    with load_executable(program, backend) as model:
        for feeds in case.all_feeds * 3:  # Launched directly, then captured, and then replayed.
            actual = run_model(model, feeds)
            for output, expected in run_onnxruntime(case.model, feeds).items():
                assert_same(actual[output], expected, output)
    assert len(program.plan.reads) == case.reads
