"""Refuses a graph with strings or maps, and names the tensors at which to cut them off."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

import onnx
from onnx import AttributeProto, TensorProto

from mlcc.errors import ModelError
from mlcc.importer.registry import MICROSOFT, ML
from mlcc.importer.structure import Body, ParsedNode

_CLASSIFIERS = ("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
# Operators whose results are numbers, whatever they read.
_READERS = frozenset({
    "Cast", "CastMap", "CategoryMapper", "DictVectorizer", "Equal", "LabelEncoder", "OneHotEncoder", "RegexFullMatch",
    "Shape", "Size", "TfIdfVectorizer",
})  # fmt: skip


def check_numeric(graph: onnx.GraphProto, main: Body) -> None:
    """`main` is the parsed graph."""
    fed = {info.name for info in graph.input if _holds_no_numbers(info.type)}
    stored = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.STRING}
    others, makers = fed | stored.intersection(main.initializers), dict[str, ParsedNode]()
    for step in main.steps:
        made = _non_numeric_results(step, others)
        others.update(made)
        makers.update(dict.fromkeys(made, step))
    if not others:
        return

    ends = dict.fromkeys(name for output in main.outputs for name in _numbers_behind(output, others, makers, main))
    starts = [name for step in main.steps if others.intersection(step.inputs) for name in step.outputs if name]
    flags = _flags("--from", (name for name in starts if name not in others))
    if not others.isdisjoint(main.outputs) or not flags:
        flags += _flags("--to", ends)

    found = [f"input {name!r}" for name in main.inputs if name in fed]
    found += [f"{name!r} from {step.title} {step.name!r}" for name, step in makers.items()]
    raise ModelError(
        "the model has strings or maps",
        found=", ".join(found[:3] or map(repr, sorted(others)[:3])),
        needed="tensors of numbers",
        hint=f"compile the numeric part, with {' '.join(flags)}" if flags else "export the model without them",
    )


def _holds_no_numbers(declared: onnx.TypeProto) -> bool:
    return declared.HasField("map_type") or declared.tensor_type.elem_type == TensorProto.STRING


def _non_numeric_results(step: ParsedNode, others: set[str]) -> list[str]:
    """`others` are the tensors before it that hold no numbers."""
    if step.domain == ML and step.op_type in _CLASSIFIERS:
        has_string_labels = any(attribute.name == "classlabels_strings" for attribute in step.proto.attribute)
        return list(filter(None, step.outputs[:1])) if has_string_labels else []

    reads_others = not others.isdisjoint(step.inputs)
    inverts = step.op_type == "CategoryMapper" and not reads_others
    makes_others = step.op_type == "ZipMap" or inverts or any(map(_asks_for_strings, step.proto.attribute))
    passes_on = reads_others and step.op_type not in _READERS and step.domain in ("", ML, MICROSOFT)
    return list(filter(None, step.outputs)) if makes_others or passes_on else []


def _asks_for_strings(attribute: AttributeProto) -> bool:
    if attribute.name in ("value", "values_tensor"):
        return bool(attribute.t.data_type == TensorProto.STRING)
    is_cast = attribute.name == "to" and attribute.i == TensorProto.STRING
    return is_cast or attribute.name in ("value_string", "value_strings", "values_strings")


def _numbers_behind(output: str, others: set[str], makers: dict[str, ParsedNode], main: Body) -> list[str]:
    """The output itself if it is numeric, or else the last numbers that it is made from."""
    constants = {*main.initializers, *(name for step in main.steps if not step.inputs for name in step.outputs)}
    numbers, names = [], [output]
    for name in names:
        if name not in others:
            numbers.append(name)
        elif step := makers.get(name):
            sources = _unread_scores(step) if step.op_type in _CLASSIFIERS else step.inputs
            names += [source for source in sources if source and source not in constants and source not in names]
    return numbers


def _unread_scores(classifier: ParsedNode) -> Sequence[str]:
    """Scores that are read lead to another output."""
    return () if any(classifier.outputs[1:]) else classifier.proto.output[1:]


def _flags(flag: str, names: Iterable[str]) -> list[str]:
    return [f"{flag} {shlex.quote(name)}" for name in names]
