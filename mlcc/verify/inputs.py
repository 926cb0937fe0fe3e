"""The arrays that `run`, `verify` and `bench` feed a model."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from mlcc.description import Json
from mlcc.description.domains import LEAST_KEPT_SHARE, Domain
from mlcc.description.reading import file_inputs, state_of
from mlcc.description.stored import read_manifest
from mlcc.files import read_arrays
from mlcc.ir import Array, DType

SEED = 0


def feeds_for(build: Path, path: Path | None) -> dict[str, Array]:
    """The arrays in `path`, or else seeded ones for the build."""
    if path is None:
        return seeded_feeds(read_manifest(build))
    # An .npz file stores bfloat16 as two bytes of no type.
    return {
        name: array.view(DType.BFLOAT16.numpy) if array.dtype == "V2" else array
        for name, array in read_arrays(path).items()
    }


def seeded_feeds(manifest: Json) -> dict[str, Array]:
    """The required inputs and any state, at their usual sizes, drawn from the domains that the manifest gives."""
    random = np.random.default_rng(SEED)
    return {
        port["name"]: draw(_stated_domain(port), DType(port["dtype"]), tuple(port["usual_shape"]), random)
        for port in file_inputs(manifest)
        if not port["optional"]
    }


def with_first_state(feeds: dict[str, Array], manifest: Json) -> dict[str, Array]:
    """The feeds, and what a new context has for any state that they lack: nothing, or zeros."""
    sizes = {size["name"]: 0 for size in (manifest.get("state") or {}).get("sizes", ())}
    for port in (port for port in file_inputs(manifest) if port["name"] in feeds):
        sizes |= {
            dim: n for dim, n in zip(port["shape"], feeds[port["name"]].shape, strict=False) if isinstance(dim, str)
        }
    first = {
        x["name"]: np.zeros([sizes.get(*pair) for pair in zip(x["shape"], x["usual_shape"], strict=True)], x["dtype"])
        for x in state_of(manifest)
    }
    return first | feeds


def _stated_domain(port: Json) -> Domain:
    """An older manifest has no domains, only the limits of indices."""
    if "domain" in port:
        return Domain(**port["domain"])

    dtype = DType(port["dtype"])
    if port["index_limit"]:
        return Domain(0, min(port["index_limit"] - 1, int(np.iinfo(dtype.numpy).max)))
    return plain_domain(dtype)


def plain_domain(dtype: DType) -> Domain:
    """What nearly any model accepts."""
    return Domain() if dtype.is_float else Domain(1, 1)


def draw(domain: Domain, dtype: DType, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Values from all over the domain. Floats with no range are normal."""
    if domain.low is None or domain.high is None:
        values = random.standard_normal(math.prod(shape))
    elif domain.distinct:
        choices = domain.high - domain.low + 1
        chosen = random.choice(choices, min(choices, math.prod(shape)), replace=False)
        values = np.resize(domain.low + chosen, math.prod(shape))
    else:
        values = _integers(domain.low, domain.high, math.prod(shape), random)

    array = values.reshape(shape)
    if domain.padding is not None:
        array = np.where(_padded_places(shape, random), domain.padding, array)
    return np.asarray(array).astype(dtype.numpy)


def _integers(low: int, high: int, count: int, random: np.random.Generator) -> Array:
    """Faults show at the ends of a range and at large values, so those are never left to chance."""
    if count == 1:
        return random.integers((low + high + 1) // 2, high, size=1, endpoint=True)

    values = random.integers(low, high, size=count, endpoint=True)
    values[:2] = (high, low)[:count]
    return values


def _padded_places(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """True in a tail of each row, which is never the whole row."""
    if len(shape) == 3 and shape[2] == 1:  # [batch, sequence, 1], ready to broadcast over features.
        return _padded_places(shape[:2], random)[..., None]
    if not shape or shape[-1] < 2:
        return np.zeros(shape, bool)

    length = shape[-1]
    kept = random.integers(math.ceil(length * LEAST_KEPT_SHARE), length, size=(*shape[:-1], 1))
    return np.asarray(np.arange(length) >= kept)
