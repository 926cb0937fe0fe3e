"""What a file holds, whether or not it compiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from mlcc.importer.cutting import cut_model
from mlcc.importer.dimensions import spell_type
from mlcc.importer.model import opened
from mlcc.importer.plugins.loading import Plugins
from mlcc.importer.program import ParsedModel


@dataclass(frozen=True)
class ModelSummary:
    """Plain data, ready for JSON. Types are as declared, such as `int64[batch, 128]`."""

    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    inputs: Mapping[str, str]  # Those that must be fed.
    optional_inputs: tuple[str, ...]  # Those with an initializer.
    outputs: Mapping[str, str]
    operators: Mapping[str, int]  # The commonest first. Nodes that no output needs are left out.
    unsupported: tuple[tuple[str, str], ...]  # The operator and the name of each such node.


def describe(
    source: Path | onnx.ModelProto,
    from_tensors: Sequence[str] = (),
    to_tensors: Sequence[str] = (),
    plugins: Sequence[Path] = (),
) -> ModelSummary:
    """Needs no sizes and no weights. It raises only if the file is not a well-formed graph, or cannot be cut so."""
    with opened(source) as (whole, _):
        model = cut_model(whole, from_tensors, to_tensors)
        program = ParsedModel(model, Plugins(plugins))
    steps = list(program.steps())
    initializers = program.main.initializers
    return ModelSummary(
        producer=f"{model.producer_name} {model.producer_version}".strip(),
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in program.opsets.items()},
        inputs={info.name: spell_type(info) for info in model.graph.input if info.name not in initializers},
        optional_inputs=tuple(info.name for info in model.graph.input if info.name in initializers),
        outputs={info.name: spell_type(info) for info in model.graph.output},
        operators=dict(Counter(step.title for step, _ in steps).most_common()),
        unsupported=tuple((step.title, step.name) for step, supported in steps if not supported),
    )
