"""The seeded inputs on which `verify` tries a build: at the usual sizes, at the least, and at odd ones."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcc.description import Json
from mlcc.description.domains import Domain, find_domains
from mlcc.description.reading import file_inputs, file_sizes
from mlcc.errors import InputError
from mlcc.flags import stored_options
from mlcc.importer import import_model
from mlcc.ir import Array, Graph
from mlcc.ir import index as ix
from mlcc.ir.assumptions import nearest_allowed
from mlcc.verify.inputs import SEED, draw, plain_domain, seeded_feeds
from mlcc.verify.reference import Reference

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class Trial:
    """Inputs, with onnxruntime's outputs for them. `sizes` spells the variable sizes, if they were chosen here."""

    feeds: dict[str, Array]
    expected: dict[str, Array]
    sizes: str = ""


def seeded_trials(model: Path, manifest: Json, reference: Reference, plugins: Sequence[Path] = ()) -> Iterator[Trial]:
    """The trial at the usual sizes, then those at other sizes that onnxruntime accepts."""
    try:
        # The file has the last word: an older manifest has no domains, and no manifest has them at other sizes.
        graph = import_model(model, stored_options(manifest, plugins)).graph
    except InputError as error:
        log.warning("only the usual sizes are tried, since %s does not import as it did: %s", model, error.message)
        feeds = seeded_feeds(manifest)
        yield Trial(feeds, reference.run(feeds))
        return

    allowed = (nearest_allowed(graph, sizes) for sizes in sizes_to_try(file_sizes(manifest)))
    distinct = {tuple(sizes.items()): sizes for sizes in allowed}
    usual, *others = distinct.values()
    yield _trial(graph, manifest, usual, reference)

    for sizes in others:
        try:
            trial = _trial(graph, manifest, sizes, reference)
        except InputError as error:
            log.warning(
                "skipping %s, which onnxruntime refuses: %s", _spelled(graph, sizes), error.found or error.message
            )
        else:
            yield trial


def sizes_to_try(ranges: list[Json]) -> list[dict[str, int]]:
    """Each distinct one of: the usual sizes, the least, and odd ones, which fill no tile or vector."""
    usual = {size["name"]: size["usual"] for size in ranges}
    least = {size["name"]: size["low"] for size in ranges}

    odd: dict[str, int] = {}
    for size in ranges:
        odd[size["name"]] = _odd_size(size["low"], size["usual"], size["high"], taken=set(odd.values()))

    choices = [usual, least, odd]
    return [sizes for position, sizes in enumerate(choices) if sizes not in choices[:position]]


def _odd_size(low: int, usual: int, high: int, taken: set[int]) -> int:
    """Near the usual size. If it can be, it is new and unlike the other sizes, so that mixing two up shows."""
    reach = 2 * len(taken) + 4
    nearby = [size for size in range(max(low, usual - reach), min(high, usual + reach) + 1) if size % 2]
    return min(nearby, key=lambda size: (size in (1, low, usual), size in taken, abs(size - usual)), default=usual)


def _trial(graph: Graph, manifest: Json, sizes: Mapping[str, int], reference: Reference) -> Trial:
    """Raises `InputError` if onnxruntime refuses even plain values at these sizes."""
    domains = find_domains(graph, sizes)
    try:
        feeds = _feeds(graph, manifest, sizes, domains)
        return Trial(feeds, reference.run(feeds), _spelled(graph, sizes))
    except InputError as refusal:
        plain = {name: plain_domain(node.dtype) for name, node in graph.inputs.items()}
        feeds = _feeds(graph, manifest, sizes, plain)
        expected = reference.run(feeds)
        log.warning("integers are 1 and nothing is padded, since onnxruntime refuses varied ones: %s", refusal.found)
        return Trial(feeds, expected, _spelled(graph, sizes))


def _feeds(graph: Graph, manifest: Json, sizes: Mapping[str, int], domains: Mapping[str, Domain]) -> dict[str, Array]:
    random = np.random.default_rng(SEED)
    feeds = {}
    for port in file_inputs(manifest):
        if node := graph.inputs.get(port["name"]):
            shape = tuple(max(ix.concrete(dim, sizes), 0) for dim in node.shape)
            default_fits = port["optional"] and list(shape) == port["usual_shape"]
            if not default_fits:
                feeds[port["name"]] = draw(domains[port["name"]], node.dtype, shape, random)
    return feeds


def _spelled(graph: Graph, sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{size.name}={sizes.get(size.name, size.usual)}" for size in graph.sizes)
