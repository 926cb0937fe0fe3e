"""The wgmma GEMM template, over its schedules and operand layouts, at shapes that leave every edge ragged."""

import random
from dataclasses import replace

import numpy as np
import pytest

from mlcc.ir import DType, interpret
from mlcc.ir.ops import Window
from mlcc.targets import gpus
from tests.support.execution import run_graph
from tests.support.products import LENGTH, SIDE, SIZES, Products, feeds_for, same
from tests.support.suites import first_quick

pytestmark = pytest.mark.numerical


def check(products, wanted=lambda knobs: True, *, sizes=SIZES[1], template="wgmma", seed=0):
    generator = random.Random(seed)

    def choose(problem, ranked):
        own = [schedule for schedule in ranked if schedule.template == template]
        return generator.choice([schedule for schedule in own if wanted(schedule.knobs)])

    graph = products.finish()
    feeds = feeds_for(graph, sizes)
    outputs = run_graph(graph, feeds, choose=choose)
    for name, expected in interpret(graph, feeds).items():
        np.testing.assert_array_equal(outputs[name].astype(np.float32), expected.astype(np.float32), err_msg=name)


def linear(p, rows, columns, depth):
    name = f"{rows}x{columns}x{depth}"
    p.matmul(name, p.input(rows, depth), p.weights(depth, columns))
    p.add_residual(name)


@pytest.mark.parametrize(
    "dtype, sizes",
    [(DType.FLOAT16, SIZES[0]), (DType.FLOAT16, SIZES[1]), (DType.BFLOAT16, SIZES[1]), (DType.FLOAT32, SIZES[1])],
)
def test_operand_layouts(dtype, sizes):
    p = Products(dtype)
    linear(p, LENGTH, 200, 328)
    linear(p, 33, 77, 24)  # Its rows start at odd addresses.
    linear(p, 1, 36, 64)
    p.matmul("batched weights", p.input(3, 40, 72), p.weights(3, 72, 48))
    p.matmul("broadcast activations", p.input(2, 3, 40, 72), p.turned(2, 1, 72, LENGTH))
    p.outputs["transposed result"] = p.b.transpose(p.b.matmul(p.input(72, 40), p.weights(40, 64)), (1, 0))
    if dtype.is_half:
        p.matmul("transposed right", p.input(2, 40, 88), p.input(2, 88, 136))
    p.conv("uneven", p.input(2, SIDE, 11, 24), 40, [Window(3, 2, 1, 1, 2), Window(2, 1, 3, 2, 0)])
    p.conv("shortcut", p.input(1, 8, 8, 72), 64, [Window(1, 2), Window(1, 2)])
    p.conv("line", p.input(3, LENGTH, 16), 24, [Window(5, 1, 2, 5, 3)])
    p.conv("volume", p.input(2, 4, 5, 6, 8), 16, [Window(2, 1, 1, 1, 0), same(3, 2), Window(2, 1, 2, 0, 1)])
    p.conv("groups", p.input(1, 7, 7, 144), 80, [same(3), same(3)], groups=2)
    p.conv("narrow groups", p.input(1, 7, 7, 128), 128, [same(3), same(3)], groups=32)
    check(p, sizes=sizes)


@pytest.mark.parametrize("split_k, depth_groups", [(1, 2), (3, 1), (4, 2), (8, 1)])
def test_split_depth(split_k, depth_groups):
    p = Products(DType.FLOAT32 if split_k == 3 else DType.FLOAT16)
    linear(p, 70, 88, 1160)
    linear(p, 130, 64, 2056)
    check(p, lambda knobs: (knobs["split_k"], knobs["depth_groups"]) == (split_k, depth_groups), seed=split_k)


@pytest.mark.parametrize(
    "dtype, sizes", [(DType.FLOAT16, SIZES[0]), (DType.FLOAT16, SIZES[1]), (DType.FLOAT32, SIZES[1])]
)
def test_patches_with_halos(dtype, sizes):
    p = Products(dtype)
    p.conv("squares", p.input(2, 16, 24, 136), 72, [same(3), same(3)])
    p.conv("lines", p.input(3, 7, 14, 520), 40, [same(3, 1, 2), same(3)])
    p.conv("uneven", p.input(1, 15, 33, 24), 33, [Window(2, 1, 3, 0, 2), Window(5, 1, 1, 3, 0)])
    p.conv("variable", p.input(2, SIDE, LENGTH, 72), 64, [same(3), same(3)])
    p.add_residual("variable")
    p.conv("sound", p.input(2, LENGTH, 16), 24, [same(7, 1, 3)])
    p.conv("groups", p.input(1, 7, 7, 144), 80, [same(3), same(3)], groups=2)
    check(p, lambda knobs: knobs["patch_width"] > 0, sizes=sizes, seed=sizes["side"])


@pytest.mark.parametrize("order", first_quick(["ping_pong", "persistent"], 1))
def test_blocks_that_take_many_tiles(order, monkeypatch):
    monkeypatch.setitem(gpus.TARGETS, "sm_90", replace(gpus.TARGETS["sm_90"], multiprocessors=3))
    p = Products(DType.FLOAT16)
    linear(p, 600, 376, 200)
    linear(p, 2200, 128, 40)
    linear(p, 700, 255, 64)
    p.conv("image", p.input(3, 20, 20, 16), 128, [same(3), same(3)])
    check(p, lambda knobs: knobs["order"] == order)
    p = Products(DType.FLOAT16)
    p.conv("patches", p.input(3, 24, 22, 72), 128, [same(3), same(3)])
    p.conv("two taps", p.input(3, 24, 32, 200), 128, [Window(1), Window(2, 1, 1, 1, 0)])
    check(p, lambda knobs: knobs["order"] == order and knobs["patch_width"] > 0)
