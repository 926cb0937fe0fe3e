"""Gives the sizes of a model with state their ranges, where `--dim` does not say enough."""

from __future__ import annotations

import shlex
from dataclasses import replace

import onnx

from mlcc.importer.dimensions import declared_shape, open_labels
from mlcc.importer.main_graph import MainGraph
from mlcc.ir.state import find_pairs, usual_patterns
from mlcc.options import DimensionRange

_CONTEXT = DimensionRange(0, 512, 2048)  # For a size that only the state has.
_CHUNK = DimensionRange(1, 1, 256)  # For what a run adds.
_WHOLE = DimensionRange(1, _CONTEXT.usual + 1, 1 << 20)  # For a mask's length, until the graph has said what that is.


def with_state(main: MainGraph) -> tuple[MainGraph, list[str]]:
    """A state starts empty, so its own sizes start at 0. Also returns what the user should be told."""
    graph, options = main.model.graph, main.options
    inputs, outputs = ([info.name for info in infos] for infos in (graph.input, graph.output))
    if not options.state:
        flags = (f"--state {shlex.quote(pattern)}" for pattern in usual_patterns(inputs, outputs))
        return main, [f"each run copies the whole cache; {flag} would keep it in place" for flag in flags]

    pairs = find_pairs(options.state, inputs, outputs)
    others = [info for info in graph.input if info.name not in pairs]
    own = _labels([info for info in graph.input if info.name in pairs]) - _labels(others)
    unmasked = _labels([info for info in others if "mask" not in info.name.lower()])

    guessed = {
        label: _CONTEXT if label in own else _CHUNK if label in unmasked else _WHOLE
        for label in open_labels(graph.input, options)
    }
    dims = {name: replace(x, low=0) if name in own and x.low < x.high else x for name, x in options.dims.items()}
    main = replace(main, options=replace(options, dims={**dims, **guessed}), state=frozenset(pairs))

    unchanged = _labels([info for info in graph.output if info.name in pairs.values()])
    doubtful = [label for label in guessed if guessed[label] is _WHOLE or label in own & unchanged]
    meanings = main.implied(doubtful) if doubtful else {}
    guessed = {label: size for label, size in guessed.items() if label not in meanings}
    notices = [
        f"{label!r} may be {x.low} to {x.high}; set that with --dim {shlex.quote(f'{label}={x.low}:{x.usual}:N')}"
        for label, x in guessed.items()
    ]
    return replace(main, options=replace(options, dims={**dims, **guessed}), meanings=meanings), notices


def _labels(infos: list[onnx.ValueInfoProto]) -> set[str]:
    return {dim for info in infos for dim in declared_shape(info) or () if isinstance(dim, str)}
