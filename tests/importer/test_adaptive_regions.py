"""RoiAlign with `sampling_ratio=0`, against onnxruntime."""

import numpy as np
import pytest

from mlcc.options import Precision
from tests.importer.models import agrees, imported, node_agrees, normal, one_node, ranges
from tests.support.execution import run_graph
from tests.support.tricky_models import assert_same, run_onnxruntime

# The whole image, a point, one inside a pixel, one far outside, one far larger, and some on the edges.
AWKWARD = [[0, 0, 18, 26], [7, 7, 7, 7], [5, 5, 5.5, 5.2], [90, 90, 99, 99], [-300, -211, 407, 390], [-3, 20, 4, 29]]
CORNERS = np.random.default_rng(0).uniform(-4, 20, (30, 2))
BOXES = np.float32([*AWKWARD, *np.hstack([CORNERS, CORNERS + abs(normal(30, 2)) * 9])])
IMAGES = np.arange(len(BOXES)) % 2
BINS = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("rule", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("image", [normal(2, 3, 13, 9), normal(2, 3, 7, 12), -1 - abs(normal(2, 2, 9, 1))])
def test_boxes_of_any_size(image, rule, mode):
    node_agrees("RoiAlign", image, BOXES, IMAGES, fed=3, mode=mode, coordinate_transformation_mode=rule, **BINS)


def test_variable_numbers_of_boxes_and_pixels():
    model, feeds = one_node("RoiAlign", normal(1, 3, 13, 9), BOXES, 0 * IMAGES, fed=3, **BINS)
    for port, axis, name in ((0, 2, "height"), (1, 0, "boxes"), (2, 0, "boxes")):
        model.graph.input[port].type.tensor_type.shape.dim[axis].dim_param = name
    fewer = {"in0": normal(1, 3, 5, 9), "in1": BOXES[:2], "in2": 0 * IMAGES[:2]}
    agrees(model, feeds, fewer, options=ranges(height=(1, 16), boxes=(0, 40)))


def test_on_the_emulator():
    model, feeds = one_node("RoiAlign", normal(2, 3, 13, 9), BOXES, IMAGES, fed=3, **BINS)
    found = run_graph(imported(model), feeds, precision=Precision.FP32)["out0"]
    assert_same(found, run_onnxruntime(model, feeds)["out0"], "out0")
