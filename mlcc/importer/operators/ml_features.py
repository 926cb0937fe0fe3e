"""The operators of `ai.onnx.ml` that prepare features."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from mlcc.errors import ModelError
from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.bits import exceeds, ordinals, ordinals_of
from mlcc.importer.operators.lookup import look_up
from mlcc.importer.registry import ML, operator
from mlcc.ir import Array, DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar

ml = partial(operator, domain=ML)

_FIRST_OPSET_WITH_NAN_KEYS = 4


def as_rows(b: Lowering, x: Node) -> Node:
    """A matrix with a row for each sample. A vector is one sample."""
    require(x.rank in (1, 2), "the features must be a vector or a matrix")
    return b.with_rank(x, 2)


def refuse_strings(**attributes: Sequence[str]) -> None:
    for name, strings in attributes.items():
        if strings:
            raise ModelError("strings are not supported", found=name, hint="leave this out with --from or --to")


def _per_feature(b: Lowering, values: Sequence[float], x: Node, dtype: DType, name: str) -> Node:
    """One value, or one for each feature. As in onnxruntime, axis 1 counts the features, and they then repeat."""
    if len(values) == 1:
        return b.constant(values[0], dtype)
    require(x.rank and len(values) == x.shape[min(x.rank - 1, 1)], f"{name} needs one value, or one for each feature")
    return b.view(b.constant(values, dtype), x.shape, lambda *index: [ix.flatten(index, x.shape) % len(values)])


@ml("Scaler")
def scaler(b: Lowering, x: Node, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Node:
    dtype = x.dtype.arithmetic if x.dtype.is_float else DType.FLOAT32
    offsets, scales = _per_feature(b, offset, x, dtype, "offset"), _per_feature(b, scale, x, dtype, "scale")
    scaled = b.map(lambda value, origin, factor: (value - origin) * factor, b.cast(x, dtype), offsets, scales)
    return b.cast(scaled, DType.FLOAT32)


@ml("Normalizer")
def normaliser(b: Lowering, x: Node, *, norm: str = "MAX") -> Node:
    """A row whose norm is 0 stays as it is."""
    one_of(norm, "norm", "MAX", "L1", "L2")
    require(x.rank in (1, 2), "the features must be a vector or a matrix")
    x = b.cast(x, DType.FLOAT32)
    if norm == "MAX":
        divisors = b.reduce("maximum", x, [-1])
    elif norm == "L1":
        divisors = b.reduce("add", b.call("abs", x), [-1])
    else:
        divisors = b.call("sqrt", b.reduce("add", b.call("multiply", x, x), [-1]))
    return b.map(lambda value, divisor: value / sc.where(sc.call("equal", divisor, 0), 1, divisor), x, divisors)


@ml("Binarizer")
def binariser(b: Lowering, x: Node, *, threshold: float = 0.0) -> Node:
    return b.cast(exceeds(b, x if x.dtype.is_float else b.cast(x, DType.FLOAT64), threshold), x.dtype)


@ml("Imputer")
def imputer(
    b: Lowering,
    x: Node,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Node:
    name = "imputed_value_floats" if x.dtype.is_float else "imputed_value_int64s"
    imputed = _per_feature(b, imputed_value_floats if x.dtype.is_float else imputed_value_int64s, x, x.dtype, name)
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64

    def impute(value: Scalar, substitute: Scalar) -> Scalar:
        is_missing = sc.call("is_nan", value) if np.isnan(replaced) else sc.call("equal", value, replaced)
        return sc.where(is_missing, substitute, value)

    return b.map(impute, x, imputed, dtype=x.dtype)


@ml("ArrayFeatureExtractor")
def extract_features(b: Lowering, x: Node, columns: Node) -> Node:
    require(x.rank, "the features must have an axis")
    if b.is_constant(columns):
        outside = [column for column in b.ints(columns) if not 0 <= column < ix.upper(x.shape[-1])]
        require(not outside, f"there is no feature {outside[0] if outside else ''}")
    return b.take(b.with_rank(x, 2), b.reshape(columns, [columns.type.elements]), -1)


@ml("FeatureVectorizer")
def join_features(b: Lowering, *parts: Node, inputdimensions: Sequence[int]) -> Node:
    """Each part is cut to its stated width, or filled up to it with zeros."""
    require(len(parts) == len(inputdimensions), "inputdimensions needs a width for each input")
    fitted = []
    for part, width in zip(parts, inputdimensions, strict=True):
        require(width >= 0, f"the width {width} is negative")
        samples, *features = b.with_rank(part, 2).shape
        rows = b.reshape(b.cast(part, DType.FLOAT32), (samples, ix.product(features)))
        fitted.append(b.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return b.concat(fitted, 1)


@ml("OneHotEncoder")
def one_hot_encoder(
    b: Lowering, x: Node, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Node:
    """An unknown category gives zeros whatever `zeros` says, since a kernel cannot fail."""
    refuse_strings(cats_strings=cats_strings)
    require(cats_int64s, "there are no categories")
    last_places = {category: place for place, category in enumerate(cats_int64s)}
    is_last = b.constant([last_places[category] == place for place, category in enumerate(cats_int64s)])

    def is_hot(value: Scalar, category: Scalar, counts: Scalar) -> Scalar:
        matches = sc.call("equal", sc.cast(value, DType.INT64), category) & counts
        return matches & ~sc.call("is_nan", value) if x.dtype.is_float else matches

    return b.cast(b.map(is_hot, b.unsqueeze(x, [-1]), b.constant(cats_int64s, DType.INT64), is_last), DType.FLOAT32)


def _listed(b: Lowering, what: str, floats: Sequence[float], int64s: Sequence[int], tensor: Node | None) -> Array:
    require(sum(map(bool, (floats, int64s, tensor))) == 1, f"exactly one attribute must hold the {what}")
    if tensor:
        return b.array(tensor).reshape(-1)
    return np.array(floats, np.float32) if floats else np.array(int64s, np.int64)


@ml("LabelEncoder")
def label_encoder(
    b: Lowering,
    x: Node,
    *,
    classes_strings: Sequence[str] = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "",
    default_tensor: Node | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Node | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Node | None = None,
) -> Node:
    refuse_strings(classes_strings=classes_strings, keys_strings=keys_strings, values_strings=values_strings)
    keys = _listed(b, "keys", keys_floats, keys_int64s, keys_tensor)
    values = _listed(b, "values", values_floats, values_int64s, values_tensor)
    require(len(keys) == len(values), f"there are {len(keys)} keys and {len(values)} values")
    require(keys.dtype == x.dtype.numpy, f"the keys are {keys.dtype}, and the input is not")
    default = default_float if values.dtype.kind == "f" else default_int64
    fallback = b.array(default_tensor).reshape(()) if default_tensor else np.array(default)

    if x.dtype.is_float:
        matchable = ~np.isnan(keys) | (b.opset >= _FIRST_OPSET_WITH_NAN_KEYS)
        x, keys, values = ordinals(b, x), ordinals_of(keys[matchable]), values[matchable]
    return look_up(b, x, keys, values, fallback)
