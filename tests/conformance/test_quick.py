"""A spread of ONNX's node cases through generated kernels. `make conformance` runs them all."""

import pytest

from tests.conformance import suite
from tests.support import node_cases

pytestmark = pytest.mark.numerical

# One for each kind of kernel, and for each way in which an operand is bound.
SAMPLE = [
    "add_uint8", "argmax_keepdims_random", "attention_4d_causal", "averagepool_2d_pads", "cast_FLOAT_to_BFLOAT16",
    "conv_with_strides_padding", "convtranspose_pads", "cumsum_2d_axis_1", "dynamicquantizelinear",
    "gathernd_example_int32", "gemm_all_attributes", "if", "layer_normalization_3d_axis1_epsilon", "lstm_defaults",
    "mod_mixed_sign_int64", "reduce_sum_empty_set", "reflect_pad", "resize_upsample_scales_linear", "scatternd_add",
    "top_k", "nonmaxsuppression_two_batches", "unique_sorted_with_axis",
]  # fmt: skip


def case_named(name):
    return next(case for case in node_cases.load_cases() if case.name == f"test_{name}")


@pytest.mark.parametrize("name", SAMPLE)
def test_a_case_passes(name):
    assert suite.outcome_of(case_named(name)) == (suite.PASSED, "")


def test_the_page_counts_each_operator_s_cases():
    cases = [case_named(name) for name in ("relu", "relu_expanded_ver18", "nonzero_example", "bernoulli")]
    kinds = [(suite.PASSED, ""), (suite.PASSED, ""), (suite.REFUSED, ""), (suite.EXCUSED, "random")]
    page = suite.page(cases, {case.name: kind for case, kind in zip(cases, kinds, strict=True)}, "the emulator")
    for line in (
        "2 of 4 pass (50.0%)",
        "| Relu | 2 | 2 |  |  |",
        "| NonZero | 1 |  | 1 |  |",
        "| `bernoulli` | random |",
    ):
        assert line in page
