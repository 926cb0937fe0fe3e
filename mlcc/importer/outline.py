"""A model's graph and the coincidences among its weights, in brief. It says why other weights do not fit a build."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx

from mlcc.importer.model import opened
from mlcc.importer.structure import Body, ParsedNode, parse_graph
from mlcc.importer.tensors import TensorReader
from mlcc.ir import Array, DType
from mlcc.ir.residency import release_pages

Outline: TypeAlias = dict[str, Any]

_SAMPLED = 1 << 12  # Elements. Weights that agree on as many are taken to be equal.


def outline(path: Path) -> Outline:
    """For each stored tensor its type, a digest, and how its values repeat. For each node, a digest."""
    with opened(path) as (model, _):
        reader = TensorReader(path)
        tensors: Outline = {}
        nodes: Outline = {}
        for body in _bodies(parse_graph(model.graph)):
            constants = {x.outputs[0]: x.proto.attribute[0].t for x in body.steps if _is_tensor(x)}
            tensors |= {name: _tensor(reader.read(x)) for name, x in {**body.initializers, **constants}.items()}
            nodes |= {x.name: [x.title, _digest(_spelled(x))] for x in body.steps if not _is_tensor(x)}
    return {"tensors": tensors, "nodes": nodes}


def differences(old: Outline, new: Outline) -> Iterator[str]:
    """How the graphs differ."""
    for name in {**old["tensors"], **new["tensors"]}:
        before, after = (side["tensors"].get(name, {"type": "missing"})["type"] for side in (old, new))
        if before != after:
            yield f"the tensor {name!r} was {before}, and is now {after}"
    for name in {**old["nodes"], **new["nodes"]}:
        before, after = old["nodes"].get(name), new["nodes"].get(name)
        if before != after:
            yield f"{(after or before)[0]} {name!r} {'is new' if not before else 'has changed' if after else 'is gone'}"


def broken_coincidences(old: Outline, new: Outline) -> Iterator[str]:
    """What was true of one side's values and is not of the other's. Both have the same graph."""
    twins = [{x["digest"]: name for name, x in reversed(side["tensors"].items())} for side in (old, new)]
    for name in changed_tensors(old, new):
        before, after = old["tensors"][name], new["tensors"][name]
        if before["value"] or after["value"]:
            yield f"{name!r} was {before['value'] or 'varied'}, and is now {after['value'] or 'varied'}"
    for name, before in old["tensors"].items():
        was, now = twins[0][before["digest"]], twins[1][new["tensors"][name]["digest"]]
        if was != now and not before["value"]:
            yield f"{name!r} is no longer equal to {was!r}" if was != name else f"{name!r} is now equal to {now!r}"


def changed_tensors(old: Outline, new: Outline) -> list[str]:
    return [name for name, before in old["tensors"].items() if before != new["tensors"][name]]


def _bodies(body: Body) -> Iterator[Body]:
    yield body
    for step in body.steps:
        for inner in step.bodies.values():
            yield from _bodies(inner)


def _is_tensor(step: ParsedNode) -> bool:
    return step.title == "Constant" and [x.type for x in step.proto.attribute] == [onnx.AttributeProto.TENSOR]


def _spelled(step: ParsedNode) -> bytes:
    settings = sorted(x.SerializeToString() for x in step.proto.attribute if x.name not in step.bodies)
    return repr((step.inputs, step.outputs, settings)).encode()


def _tensor(array: Array) -> Outline:
    sample = np.ascontiguousarray(array.reshape(-1)[:: array.size // _SAMPLED + 1])
    is_uniform = array.size > 0 and (sample == sample[0]).all() and (array == sample[0]).all()
    slices = {axis: array.swapaxes(0, axis) for axis, extent in enumerate(array.shape) if extent > 1}
    repeats = [str(axis) for axis, x in slices.items() if (x[0] == x[1]).all() and (x[0] == x).all()]
    pattern = f"the same along axis {' and '.join(repeats)}" if repeats else None
    release_pages()
    return {
        "type": f"{DType.of(array.dtype)}{list(array.shape)}",
        "digest": _digest(repr(array.shape).encode() + sample.tobytes()),
        "value": f"{'all ' * (array.size > 1)}{sample[0]}" if is_uniform else pattern,
    }


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=8).hexdigest()
