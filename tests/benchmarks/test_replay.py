"""The replay sees a change of machine code, and nothing else."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

pytest.importorskip("elftools")  # A machine that only runs the GPU tests may lack it.

from benchmarks.replay import ROOT, Launch, compile_with, differences


def launch(code, name="matmul", grid="1"):
    return Launch(code, grid, name, "wgmma")


def test_only_the_launches_that_differ_are_listed():
    before = [launch("a"), launch("b"), launch("c"), launch("d")]
    after = [launch("a", name="renamed"), launch("new", name="copy"), launch("b"), launch("c", grid="2"), launch("d")]
    assert differences(before, after) == ["+   1 copy: wgmma", "-   2 matmul: wgmma", "+   3 matmul: wgmma"]


@pytest.mark.slow
def test_machine_code_follows_the_formula_and_not_the_names_or_weights(tmp_path):
    def compiled(operator, name, weight):
        ports = [helper.make_tensor_value_info(f"{name}_{role}", TensorProto.FLOAT, [64]) for role in "xy"]
        weights = numpy_helper.from_array(np.arange(64, dtype=np.float32) * weight, "w")
        node = helper.make_node(operator, [ports[0].name, "w"], [ports[1].name], name=name)
        graph = helper.make_graph([node], name, ports[:1], ports[1:], [weights])
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / f"{name}.onnx")
        return compile_with(ROOT, tmp_path / f"{name}.onnx", ())

    first = compiled("Add", "first", 1)
    assert differences(first, compiled("Add", "second", 2)) == []
    assert len(differences(first, compiled("Mul", "third", 1))) == 2
