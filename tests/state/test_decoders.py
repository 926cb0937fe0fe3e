"""A decoder with --state gives what onnxruntime gives when the cache is handed back to it, and writes little."""

from functools import cache

import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir.state import Writing
from mlcc.library import describe_library
from mlcc.problems import Access, AttentionProblem, Gemm
from mlcc.problems.base import count_points
from mlcc.targets.common.score import analyse_score
from tests.support.execution import relative_error
from tests.support.language_models import DIMS, Oracle, language_model, load, lowered, some_tokens

BOUNDS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 1e-1}
STATIC_DIMS = {name: DIMS[name] for name in ("batch", "sequence_length")}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@cache
def loaded(style, target="cpu", precision="fp32", level=2):
    return load(language_model(style), target, precision, level=level, dims=STATIC_DIMS if style == "static" else DIMS)


@pytest.mark.parametrize(
    ("style", "target", "precision", "level"),
    [
        ("concat", "sm_90", "fp16", 2),
        ("concat", "cpu", "fp32", 2),
        *(slow(style, "cpu", "fp32", 2) for style in ("attention", "genai", "static", "merged")),
        *(slow(style, "sm_90", "fp16", 1) for style in ("attention", "genai", "static", "merged")),
        *(
            slow("concat", target, precision, 2)
            for target in ("sm_80", "sm_90")
            for precision in ("fp32", "tf32", "bf16")
        ),
        *(slow(style, target, "fp16", 0) for style in ("concat", "genai") for target in ("cpu", "sm_90")),
        slow("concat", "cpu", "fp16", 2),
    ],
)
def test_prompts_and_tokens_follow_onnxruntime(style, target, precision, level):
    model = loaded(style, target, precision, level)
    assert [port.name for port in model.get_outputs()] == ["logits"]
    assert not any("past" in port.name for port in model.get_inputs())

    with model.context() as context:
        # onnxruntime's GroupQueryAttention takes a second prompt only for one row.
        for rows, counts in ((1, (5, 1, 1, 3, 1)), (2, (17, 1, 1))):
            context.reset()
            oracle, seen = Oracle(language_model(style)), 0
            for count in counts:
                feeds = oracle.feeds(some_tokens(rows, count, seed=seen), seen)
                assert relative_error(context.run(None, feeds), oracle.run(feeds)) < BOUNDS[precision]
                seen += count
            for name, array in context.state.read().items():
                assert relative_error(array, oracle.state[name]) < BOUNDS[precision]


def test_a_batch_with_padding_in_front_follows_onnxruntime():
    oracle = Oracle(language_model("concat"))
    with loaded("concat").context() as context:
        for seen, count in ((0, 6), (6, 1), (7, 1)):
            feeds = oracle.feeds(some_tokens(3, count), seen, padding=[4, 0, 2])
            assert relative_error(context.run(None, feeds)[0][:, -1], oracle.run(feeds)[0][:, -1]) < 1e-4


def test_the_bytes_that_a_step_writes_do_not_depend_on_the_length():
    model, oracle = loaded("concat", "sm_90", "fp16"), Oracle(language_model("concat"))
    written = {1: set(), 6: set()}
    with model.context() as context:
        for count in (1, 6) * 4:
            context.run(None, oracle.feeds(some_tokens(1, count), context.state.length))
            model.counters()  # On hardware, this skips the test.
            written[count].add(model.written_bytes())
    assert [len(amounts) for amounts in written.values()] == [1, 1]
    assert 0 < min(written[1]) < min(written[6])


@pytest.mark.parametrize(
    ("style", "writing"),
    [
        *((style, "appended") for style in ("concat", "attention", "merged")),
        ("genai", "indexed"),
        ("static", "indexed"),
    ],
)
def test_no_kernel_writes_more_than_the_new_entries(style, writing):
    dims = {**STATIC_DIMS, "batch": 1} | ({} if style == "static" else {"past_sequence_length": (0, 4000, 8000)})
    plan = lowered(language_model(style), "sm_90", "fp16", level=1, dims=dims)[0].plan
    assert {(tensor.writing, tensor.local.dtype) for tensor in plan.state.tensors} == {
        (Writing(writing), DType.FLOAT16)
    }

    state = set(plan.state_buffers.values())
    assert any(state.intersection(kernel.accessed(Access.WRITE)) for kernel in plan.kernels)
    for problem in (kernel.problem for kernel in plan.kernels):
        for store in problem.stores:
            assert count_points([x for x in problem.variables() if ix.depends_on(store.offset, x)]) <= 20 * 3 * 64
    assert plan.arena.bytes - sum(buffer.most_bytes for buffer in state) < 100_000


@pytest.mark.slow
@pytest.mark.parametrize("state", [["past_key_values.*=present.*"], []])
@pytest.mark.parametrize("target", ["sm_90", "cpu"])
def test_one_token_costs_what_a_dedicated_build_does(target, state):
    def describe(tokens):
        dims = {**DIMS, "batch": 1, "sequence_length": tokens}
        program, backend = lowered(language_model("concat"), target, "fp16", dims=dims, state=state)
        kernels = [x for x in program.plan.kernels if "sampler" not in x.origins]
        plans = [step.otherwise for step in program.plan.steps if getattr(step, "plans", ()) == ("prompt", "token")]
        return len(plans[0] if plans else kernels), describe_library("m", program, backend, {})["memory"][
            "weights_bytes"
        ]

    (launches, weights), (dedicated_launches, dedicated_weights) = describe((1, 1, 20)), describe(1)
    assert launches <= dedicated_launches
    assert weights <= 1.25 * dedicated_weights  # Matrices this small have noticeable padding.


@pytest.mark.parametrize("style", ["concat", "genai"])
def test_a_prompt_skips_hidden_blocks_and_multiplies_only_the_rows_that_are_used(style):
    program, _ = lowered(language_model(style), "sm_90", "fp16", level=1)
    problems = [kernel.problem for kernel in program.plan.kernels]
    prompts = [x for x in problems if isinstance(x, AttentionProblem) and x.layouts]
    assert prompts and all(analyse_score(problem).can_skip for problem in prompts)

    heads = [x for x in problems if isinstance(x, Gemm) and count_points([x.column]) == 72]
    assert len(heads) == 2
    assert all(count_points([head.row]) == 1 for head in heads)


def test_a_context_is_cut_back_and_copied():
    model, oracle = loaded("concat"), Oracle(language_model("concat"))
    prefix, first, second = (oracle.feeds(some_tokens(1, 4, seed=seed), seen) for seed, seen in enumerate((0, 4, 4)))
    oracle.run(prefix)
    expected = oracle.run(second)

    with model.context() as context, model.context() as copy:
        context.run(None, prefix)
        copy.state.copy_from(context.state)
        context.run(None, first)
        context.state.truncate(4)
        assert (context.state.length, copy.state.row_lengths) == (4, [4])
        assert relative_error(context.run(None, second), expected) < 1e-4
        assert relative_error(copy.run(None, second), expected) < 1e-4
        with pytest.raises(InputError, match="length 8 cannot be cut back to 9"):
            context.state.truncate(9)


def test_a_refused_run_loses_nothing():
    model, oracle = loaded("concat"), Oracle(language_model("concat"))
    with model.context() as context:
        for seen in (0, 20):
            context.run(None, feeds := oracle.feeds(some_tokens(1, 20), seen))
            oracle.run(feeds)
        with pytest.raises(InputError, match="'batch' is 2, but the state has 1"):
            context.run(None, oracle.feeds(some_tokens(2, 1), 40))
        with pytest.raises(InputError, match="a state of length 40"):
            context.run(None, oracle.feeds([[1]], 3))
        with pytest.raises(InputError, match="is state, so it is no input"):
            context.run(None, oracle.feeds([[1]], 40) | oracle.state)

        feeds = oracle.feeds([[1]], 40)
        assert relative_error(context.run(None, feeds), oracle.run(feeds)) < 1e-4
        with pytest.raises(InputError, match="the context is full: 'past_sequence_length' is 41"):
            context.run(None, oracle.feeds([[1]], 41))


def test_the_model_s_own_runs_share_one_state_and_timing_keeps_its_length():
    model, oracle = loaded("concat"), Oracle(language_model("concat"))
    model.run(None, oracle.feeds([[1, 2, 3]], 0))
    assert all(np.isfinite(model.benchmark(oracle.feeds([[4]], 3), rounds=2, replays=30)))
    assert model.state.length == 3
    model.reset()
    assert model.state.length == 0


def test_sizes_that_the_graph_decides_need_no_flag():
    model = language_model("genai", head="head")
    state = lowered(model, dims={}, level=1)[0].plan.state
    assert state.tensors[0].capacity == (1, 2, 2048 + 256, 32)
    assert state.most_length == 48  # The table of positions ends first.

    plan = lowered(language_model("concat", mask_length="length_of_mask"), dims={}, level=1)[0].plan
    assert [size.name for size in plan.sizes] == ["sequence_length"]
