"""The imported graph means what the file means, in the cases that are easy to get wrong."""

import pytest

from mlcc.importer import import_model
from mlcc.ir import interpret, verify
from mlcc.options import Options
from tests.support import tricky_models


@pytest.mark.parametrize("name", tricky_models.CASES)
def test_interpreter_gives_the_expected_values(name):
    model, feeds, expected = tricky_models.build(name)
    graph = import_model(model, Options()).graph
    verify(graph)
    actual = interpret(graph, feeds)
    assert list(actual) == list(expected)
    for output, value in expected.items():
        tricky_models.assert_same(actual[output], value, output)
