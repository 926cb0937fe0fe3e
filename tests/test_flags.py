"""The spellings of the compile flags."""

import json
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.flags import flags_of, library_name, parse_options
from mlcc.options import DimensionRange, Options, Precision


@pytest.mark.parametrize(
    "given",
    [["x=1x3x8"], ["x=1,3,8"], ["x=1X3X8"], ["x=[1, 3, 8]"], "x=1x3x8", {"x": (1, 3, 8)}, {"x": np.array([1, 3, 8])}],
)
def test_shape_spellings(given):
    assert parse_options(None, {"shapes": given}).shapes == {"x": (1, 3, 8)}


def test_names_may_hold_any_character_and_a_scalar_has_no_sizes():
    options = parse_options(None, {"shapes": ["a=b:0/x=2x0", "scalar="], "dims": ["past + 1=7"]})
    assert options.shapes == {"a=b:0/x": (2, 0), "scalar": ()}
    assert options.dims == {"past + 1": DimensionRange(7, 7, 7)}


@pytest.mark.parametrize("given", [["seq=1:8:64"], {"seq": (1, 8, 64)}, {"seq": "1:8:64"}])
def test_range_spellings(given):
    assert parse_options(None, {"dims": given}).dims == {"seq": DimensionRange(1, 8, 64)}


@pytest.mark.parametrize(
    "text", ["seq", "=3", "seq=", "seq=a", "seq=-1", "seq=1.5", "seq=1:8", "seq=8:4:64", "s=3000000000"]
)
def test_a_bad_dimension_shows_the_right_spelling(text):
    with pytest.raises(InputError, match="--dim seq=1:128:512"):
        parse_options(None, {"dims": [text]})


@pytest.mark.parametrize("text", ["1x3", "x=1xx3", "x=1x-1", "x=Nx3", "x=1x²"])
def test_a_bad_shape_shows_the_right_spelling(text):
    with pytest.raises(InputError, match="1x3x224x224"):
        parse_options(None, {"shapes": [text]})


@pytest.mark.parametrize(
    ("precision", "flags", "words"),
    [
        ("int8", {}, "fp32, tf32, fp16, bf16"),
        (None, {"level": 4}, "0, 1, 2 or 3"),
        (None, {"dim": {}}, "unknown option 'dim'"),
        (None, {"dims": ["seq=1", "seq=2"]}, "two different values"),
    ],
)
def test_other_mistakes(precision, flags, words):
    with pytest.raises(InputError, match=words):
        parse_options(precision, flags)


def test_options_survive_the_manifest():
    options = Options(Precision.BF16, 1, {"seq": DimensionRange(1, 8, 64)}, {"x": (2, 3)}, True, ("*/Add",))
    assert parse_options("bf16", json.loads(json.dumps(flags_of(options)))) == options
    assert parse_options(None, {}) == Options()


@pytest.mark.parametrize(
    ("stem", "name"),
    [("bert", "bert"), ("resnet-50.v2", "resnet_50_v2"), ("3d unet", "model_3d_unet"), ("模型", "model")],
)
def test_any_stem_gives_a_c_identifier(stem, name):
    assert library_name(Path(f"{stem}.onnx"), None) == name


@pytest.mark.parametrize("name", ["", "my-model", "1st", "../up", "line\n"])
def test_a_chosen_name_is_never_altered(name):
    with pytest.raises(InputError, match="cannot prefix C symbols"):
        library_name(Path("model.onnx"), name)
