"""ONNX's own node test cases, sorted by the types that they use."""

from __future__ import annotations

import re
import warnings
from functools import cache

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from mlcc.ir import DType

CORE_TYPES = {helper.np_dtype_to_tensor_dtype(dtype.numpy) for dtype in DType if not dtype.is_float8}
_NOT_NUMBERS = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128}

# Cases whose expected values a correct compiler need not reproduce, by a pattern for their names.
EXCUSED = {
    r"bernoulli": "the expected values are NumPy's random draws",
    r"logsoftmax_small_log_probability.*_expanded": "the expanded formula rounds log(1 + tiny) to 0 in its own type",
    r"attention_4d_(causal|gqa_with_past_and_present)_fp16": "one float16 step: the reference rounds its intermediates",
    r"dft_inverse(_opset19)?$": "a float32 sum leaves about 2e-6 where 0 is expected within 1e-7",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the divisor leaves out what hangs over the padding, as onnxruntime's does"
    ),
}
# Operators of which some cases are refused.
REFUSED = {
    "ImageDecoder",
}


def operator_of(case):
    """The operator under test. An expanded case holds only its function body, so it counts for its plain twin."""
    return _by_name().get(re.sub(r"_expanded.*", "", case.name), case).model.graph.node[-1].op_type


@cache
def _by_name():
    return {case.name: case for case in load_cases()}


def excuse(case):
    """Why a mismatch in this case is expected, or None."""
    return next((reason for pattern, reason in EXCUSED.items() if re.search(pattern, case.name)), None)


def nodes(graph):
    """The nodes of a graph and of its subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def tier(case):
    """`core` for inference on dense tensors of the IR's types, `narrow` if it has smaller ones, or `out:<reason>`."""
    graph = case.model.graph
    operators, interface = {(node.domain, node.op_type) for node in nodes(graph)}, [*graph.input, *graph.output]
    if domains := sorted({domain for domain, _ in operators} - {"", "ai.onnx"}):
        return f"out:{domains[0]}"
    containers = any(("Sequence" in name and name != "ReverseSequence") or "Optional" in name for _, name in operators)
    if containers or any(value.type.WhichOneof("value") != "tensor_type" for value in interface):
        return "out:sequence/optional"
    types = {value.type.tensor_type.elem_type for value in interface}
    if types & _NOT_NUMBERS:
        return "out:string/complex"
    if "training" in case.name:
        return "out:training mode"
    return "core" if types <= CORE_TYPES else "narrow"


@cache
def load_cases():
    """Every case. ONNX builds them in memory, which takes about ten seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def core_cases():
    return [case for case in load_cases() if tier(case) == "core"]


def arrays(values):
    """One side of a case's data set, as NumPy arrays."""
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value) for value in values]


def assert_matches(case, actual, expected):
    """Compares one output within the case's own tolerance, which for bfloat16 is at least two of its steps."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        relative = max(case.rtol, 2**-6) if expected.dtype == DType.BFLOAT16.numpy else case.rtol
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), relative, case.atol)
