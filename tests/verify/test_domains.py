"""Seeded values follow what the graph does with them. No input here has a name that gives its use away."""

import numpy as np
import onnx
import pytest

from mlcc.description.domains import Domain, find_domains
from mlcc.flags import parse_options
from mlcc.importer import import_model
from mlcc.ir import DType
from mlcc.verify.inputs import draw
from mlcc.verify.trials import sizes_to_try
from tests.support.commands import normal, parse_model

CONSTANTS = {
    "table": normal(50, 4), "unit": np.float32(1), "low": np.float32(-10000), "rate": np.float32(0.3),
    "zero": np.int64(0), "two": np.int64(2), "steps": np.arange(12), "last": np.array([-1]),
}  # fmt: skip
SCORES = "turned = Transpose<perm = [0, 2, 1]>(h)  scores = MatMul(h, turned)"
MASK = Domain(1, 1, padding=0)


def domain_of(tmp_path, declaration, body, sizes=None, **flags):
    model = parse_model(f"g ({declaration} x, float[2, 12, 12] h) => (y) {{ {body} }}", **CONSTANTS)
    onnx.save(model, tmp_path / "m.onnx")
    return find_domains(import_model(tmp_path / "m.onnx", parse_options(None, flags)).graph, sizes)["x"]


@pytest.mark.parametrize(
    ("declaration", "body", "expected"),
    [
        ("int64[2, 12]", "y = Gather(table, x)", Domain(0, 49)),
        ("int64[2, 12]", "moved = Add(x, two)  y = Gather(table, moved)", Domain(0, 47)),
        ("int64[2, 1]", "moved = Add(x, steps)  y = Gather(table, moved)", Domain(0, 38)),
        ("int64[2, 12]", "doubled = Mul(x, two)  y = Gather(table, doubled)", Domain(0, 24)),
        ("int64[2, 12]", "real = Cast<to = 1>(x)  angle = Mul(real, rate)  y = Sin(angle)", Domain(0, 4095)),
        ("int64[2, 12]", "y = Div(steps, x)", Domain(1, 4096)),
        ("int64[2, 12]", "real = Cast<to = 1>(x)  y = Exp(real)", Domain(0, 10)),
        ("uint8[2, 12]", "real = Cast<to = 1>(x)  y = Mul(real, rate)", Domain(0, 255)),
        ("int64[2, 1]", "inside = Less(steps, x)  y = Where(inside, unit, rate)", Domain(1, 12)),
        ("int64[2, 12, 3]", "new = GatherElements<axis = 2>(h, x)  y = ScatterElements<axis = 2>(h, x, new)",
         Domain(0, 11, distinct=True)),
        ("int64[12, 1]", "rows = Gather(table, x)  blank = Equal(x, two)  y = Where(blank, unit, rows)",
         Domain(0, 49, padding=2)),
        ("int64[2, 1, 12]", "seen = Cast<to = 9>(x)  y = Where(seen, h, unit)", MASK),
        ("bool[2, 1, 12]", "y = Where(x, h, low)", MASK),
        ("bool[2, 1, 12]", "y = Where(x, low, h)", Domain(0, 0, padding=1)),
        ("int64[2, 1, 12]", "on = Cast<to = 1>(x)  off = Sub(unit, on)  bias = Mul(off, low)  y = Add(h, bias)", MASK),
        ("float[2, 1, 12]", "off = Sub(unit, x)  bias = Mul(off, low)  y = Add(h, bias)", MASK),
        ("float[2, 1, 12]", f"{SCORES}  biased = Add(scores, x)  y = Softmax(biased)", Domain(padding=-10000)),
        ("int64[2, 12]", "end = ReduceSum(x, last)  inside = Less(steps, end)  y = Where(inside, unit, rate)", MASK),
        ("float[2, 1, 12]", "y = Add(h, x)", Domain()),
        ("float[2, 1, 12]", "y = LeakyRelu(x)", Domain()),
    ],
)  # fmt: skip
def test_the_domain_follows_the_use(declaration, body, expected, tmp_path):
    assert domain_of(tmp_path, declaration, body) == expected


def test_an_index_into_a_variable_axis_follows_its_size(tmp_path):
    domains = [
        domain_of(tmp_path, "int64[n]", "y = Gather(x, x)", sizes, dims=["n=1:9:30"]) for sizes in ({}, {"n": 5})
    ]
    assert domains == [Domain(0, 8), Domain(0, 4)]


def test_a_cache_whose_tail_is_unspecified_is_full(tmp_path):
    text = """g (float[1, 1, 16] q, float[1, 1, 12, 16] past, int32[1] x) => (y, k, v) <int32 total = {13}> {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(q, q, q, past, past, x, total)
    }"""
    model = parse_model(text)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "m.onnx")
    assert find_domains(import_model(tmp_path / "m.onnx", parse_options(None, {})).graph)["x"] == Domain(12, 12)


def test_values_reach_both_ends_and_rows_keep_something():
    random = np.random.default_rng(0)
    positions = draw(Domain(0, 4095), DType.INT32, (3,), random)
    assert (positions.min(), positions.max()) == (0, 4095)
    assert draw(Domain(0, 4095), DType.INT64, (), random) >= 2048
    assert len(set(draw(Domain(0, 9, distinct=True), DType.INT64, (10,), random))) == 10

    mask = draw(MASK, DType.BOOL, (20, 9), random)
    assert mask[:, 0].all() and not mask[:, -1].any() and len(set(mask.sum(1))) > 1
    assert draw(MASK, DType.FLOAT32, (20, 1), random).all()


def test_the_sizes_are_the_usual_the_least_and_odd_ones():
    def tried(*ranges):
        sizes = [
            {"name": str(at), "low": low, "usual": usual, "high": high} for at, (low, usual, high) in enumerate(ranges)
        ]
        return [tuple(choice.values()) for choice in sizes_to_try(sizes)]

    assert tried() == [()]
    assert tried((1, 1, 32), (1, 128, 512)) == [(1, 128), (1, 1), (3, 127)]
    assert tried((0, 8, 8), (2, 8, 8)) == [(8, 8), (0, 2), (7, 5)]
    assert tried((1, 1, 2)) == [(1,)]
