"""The cases that compilers get wrong, from the ONNX file to the executed kernels."""

import onnx
import pytest

from mlcc.building import analyse
from mlcc.options import Options, Precision
from tests.support import tricky_models
from tests.support.execution import backend_for, load_executable, run_model


@pytest.mark.parametrize("level", [0, Options.level], ids=["O0", "default"])
@pytest.mark.parametrize("name", tricky_models.CASES)
def test_expected_values_at_fp32(name, level, tmp_path):
    model, feeds, expected = tricky_models.build(name)
    onnx.save(model, path := tmp_path / "model.onnx")
    analysis = analyse(path, name, Options(Precision.FP32, level), backend_for())
    with load_executable(analysis.program, analysis.backend) as loaded:
        found = run_model(loaded, feeds)
    assert list(found) == list(expected)
    for output, value in expected.items():
        tricky_models.assert_same(found[output], value, output)
