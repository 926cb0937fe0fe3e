"""Imports a whole model: its inputs, its graph and its outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from mlcc.errors import MlccError, ModelError, ShapeError
from mlcc.importer.cut_inputs import apply_cut
from mlcc.importer.dimensions import formula_labels
from mlcc.importer.files import read_model
from mlcc.importer.learning import input_checks, learn, solve
from mlcc.importer.main_graph import Attempt, MainGraph
from mlcc.importer.tensors import TensorReader
from mlcc.importer.values import DataDependentError
from mlcc.importer.walker import in_context
from mlcc.ir import Array, Graph
from mlcc.ir import index as ix
from mlcc.ir.assumptions import nearest_allowed
from mlcc.options import DimensionRange, Options

_OPEN_RANGE = DimensionRange(0, 1, 1 << 20)  # For a size whose formula is to be found.


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph  # A `Procedure`, unless the model is straight-line code with nothing to check.
    notices: tuple[str, ...]  # What was assumed, for the user to read.
    files: tuple[Path, ...]  # The model and its external data.


def import_model(
    source: Path | onnx.ModelProto, options: Options, *, constants: Mapping[str, Array] | None = None
) -> ImportedModel:
    """Lowers a model to the IR. The inputs named in `constants` become those values, and are inputs no more.

    If shapes depend on the values of shape-like inputs, the `DataDependentError` names those that the first node needs.
    """
    with opened(source) as (model, path):
        model, options, cut_notices = apply_cut(model, options, lambda other: import_model(source, other).graph)
        reader = TensorReader(path)
        main = MainGraph(model, reader, options, constants or {})
        attempt = _using_assumptions(*_with_true_labels(main))
    return ImportedModel(attempt.graph, (*cut_notices, *attempt.notices), (path, *reader.files) if path else ())


def _with_true_labels(main: MainGraph) -> tuple[MainGraph, Attempt]:
    """An axis named `past + 1` is taken at its word, unless the model then needs an assumption or fails."""
    try:
        attempt = main.lower()
    except ShapeError:
        if mended := _relabelled(main):
            return mended
        raise
    return (input_checks(attempt.graph) and _relabelled(main)) or (main, attempt)


def _relabelled(main: MainGraph) -> tuple[MainGraph, Attempt] | None:
    """Leaves such axes open, to see what the graph itself needs them to be."""
    if not (labels := formula_labels(main.model.graph.input, main.options)):
        return None

    with suppress(ModelError):
        dims = {**main.options.dims, **dict.fromkeys(labels, _OPEN_RANGE)}
        graph = replace(main, options=replace(main.options, dims=dims)).lower().graph
        unknowns = [size for size in graph.sizes if size.name in labels]
        solutions = filter(None, (solve(check.difference, unknowns) for check in input_checks(graph)))
        meanings = {size.name: dim for size, dim in solutions if {*unknowns}.isdisjoint(ix.leaves(dim))}
        if meanings:
            mended = replace(main, meanings=meanings)
            return mended, mended.lower()
    return None


def _using_assumptions(main: MainGraph, attempt: Attempt) -> Attempt:
    """Imports the model again, at usual sizes that it allows and with what its checks guarantee."""
    if not input_checks(attempt.graph):
        return attempt

    usual = {size.name: size.usual for size in attempt.graph.sizes}
    moved = {
        name: value for name, value in nearest_allowed(attempt.graph, usual).items() if usual.get(name, value) != value
    }
    if moved:
        main = main.with_usual(moved)
        attempt = main.lower()

    facts = learn(input_checks(attempt.graph), attempt.graph.sizes)
    with suppress(ModelError):  # The first import stands, with its plainer addresses.
        attempt = main.lower(facts) if facts.bindings else attempt
    notices = (
        f"the usual {name!r} is taken as {value}, since the model cannot run at {usual[name]}"
        for name, value in moved.items()
    )
    return replace(attempt, notices=(*attempt.notices, *notices))


def import_for_feeds(source: Path | onnx.ModelProto, feeds: Mapping[str, Array]) -> tuple[Graph, tuple[str, ...]]:
    """The graph for these very shapes, and the shape-like inputs whose values had to become constants in it."""
    bound: dict[str, Array] = {}
    while True:
        options = Options(shapes={name: array.shape for name, array in feeds.items() if name not in bound})
        try:
            imported = import_model(source, options, constants=bound)
        except DataDependentError as error:
            if not error.inputs:
                raise
            needed = list(error.inputs)
        else:
            if not (needed := [name for name in feeds if name not in bound and name not in imported.graph.inputs]):
                return imported.graph, tuple(bound)
        bound.update((name, feeds[name]) for name in needed)


@contextmanager
def opened(source: Path | onnx.ModelProto) -> Iterator[tuple[onnx.ModelProto, Path | None]]:
    """The model and its path. Errors raised meanwhile name the file."""
    if isinstance(source, onnx.ModelProto):
        yield source, None
        return
    try:
        yield read_model(Path(source)), Path(source)
    except MlccError as error:
        raise in_context(error, str(source)) from error
