"""The arrays that `run`, `verify` and `bench` feed a model."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from mlcc.description import Json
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
        name: one.view(DType.BFLOAT16.numpy) if one.dtype == "V2" else one for name, one in read_arrays(path).items()
    }


def seeded_feeds(manifest: Json) -> dict[str, Array]:
    """The required inputs, at their usual sizes: normal floats, indices within their axis, and otherwise ones."""
    random = np.random.default_rng(SEED)
    return {port["name"]: _seeded(port, random) for port in manifest["inputs"] if not port["optional"]}


def _seeded(port: Json, random: np.random.Generator) -> Array:
    dtype, shape = DType(port["dtype"]), tuple(port["usual_shape"])
    if dtype.is_float:
        return np.asarray(random.standard_normal(shape)).astype(dtype.numpy)
    if port["index_limit"]:
        limit = min(port["index_limit"], np.iinfo(dtype.numpy).max + 1)
        return np.asarray(random.integers(limit, size=shape)).astype(dtype.numpy)
    return np.ones(shape, dtype.numpy)
