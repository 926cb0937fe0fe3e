"""ONNX's own node cases through the importer and the interpreter: each is right, or is refused for a known reason."""

import re
from pathlib import Path

from mlcc.errors import ModelError
from mlcc.importer import import_for_feeds, supported_operators
from mlcc.importer.registry import operators
from mlcc.ir import interpret, verify
from tests.support import node_cases


def run(model, feeds):
    graph, bound = import_for_feeds(model, feeds)
    verify(graph)
    return interpret(graph, {name: feeds[name] for name in feeds if name not in bound})


def check(case):
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        actual = run(
            case.model, dict(zip((port.name for port in graph.input), node_cases.arrays(inputs), strict=False))
        )
        for declared, expected in zip(graph.output, node_cases.arrays(outputs), strict=True):
            node_cases.assert_matches(case, actual[declared.name], expected)


def test_core_cases():
    cases = [case for case in node_cases.core_cases() if not node_cases.excuse(case)]
    # An expanded case repeats the function body that its plain twin has already been through.
    chosen = [case for place, case in enumerate(cases) if "_expanded" not in case.name or place % 8 == 0]
    failures = {}
    for case in chosen:
        try:
            check(case)
        except (AssertionError, ModelError) as error:
            if isinstance(error, AssertionError) or node_cases.operator_of(case) not in node_cases.REFUSED:
                failures[case.name] = str(error)
    assert len(chosen) > 1000
    assert failures == {}


def test_the_manual_names_every_operator():
    words = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "operators.md").read_text()))
    assert [op_type for _, op_type in operators() if op_type not in words] == []
    assert {"Conv", "AffineGrid", "com.microsoft.Attention"} <= set(supported_operators())
