"""Weights past the heap's budget live in mapped files."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

from mlcc.building import analyse, write_build
from mlcc.flags import parse_options
from mlcc.ir import DType, residency
from tests.support.backends import BACKEND
from tests.support.commands import normal, save_model


@pytest.fixture
def no_budget(monkeypatch, tmp_path):
    monkeypatch.setattr(residency, "HEAP_BUDGET", 0)
    monkeypatch.setenv("MLCC_CACHE_DIR", str(tmp_path / "cache"))


def resident_bytes(path):
    """Of this process's mapping of the file."""
    return 1024 * int(re.search(rf"(?s){path.name}\n.*?\nRss: +(\d+)", Path("/proc/self/smaps").read_text())[1])


@pytest.mark.parametrize("arrange", [
    lambda x: x,
    lambda x: x.transpose(2, 0, 1),
    lambda x: x[::-1, 1::2],
    lambda x: x.astype(DType.BFLOAT16.numpy),
])  # fmt: skip
def test_a_spilled_array_keeps_its_values_and_is_not_spilled_again(arrange, no_budget, tmp_path):
    array = arrange(normal(30, 50, 70))
    kept = residency.keep(array)
    residency.release_pages()
    assert not np.shares_memory(kept, array)
    assert (kept.dtype, kept.shape, kept.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert np.shares_memory(residency.keep(kept.T), kept)
    assert list((tmp_path / "cache").iterdir()) == []


def test_small_and_repeated_values_stay_where_they_are(no_budget):
    for array in (normal(100), np.broadcast_to(normal(100), (1000, 100))):
        assert residency.keep(array) is array


def test_with_no_scratch_folder_arrays_stay_on_the_heap(no_budget, tmp_path):
    gc.collect()
    (tmp_path / "cache").touch()
    array = normal(300, 300)
    assert residency.keep(array) is array


def test_pages_that_were_read_are_given_back(tmp_path):
    np.ones(1 << 22, np.uint8).tofile(path := tmp_path / "pages.data")
    content = residency.map_file(path)
    assert content.sum() == resident_bytes(path) == 1 << 22
    residency.release_pages()
    assert resident_bytes(path) == 0
    assert content.all()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_spilling_changes_no_byte_of_a_build(precision, tmp_path, request):
    text = """g (int64[4] ids) => (float[4, 512] y) <float half = {0.5}> {
        x = Gather(table, ids)  wide = MatMul(x, weights)  scaled = Mul(wide, half)  hidden = Relu(scaled)
        tied = Transpose(table)  y = MatMul(hidden, tied)
    }"""
    model = save_model(tmp_path / "m.onnx", text, table=normal(512, 256), weights=normal(256, 256))

    def files(folder):
        write_build(analyse(model, "m", parse_options(precision, {}), BACKEND), folder, link=False)
        return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    on_the_heap = files(tmp_path / "first")
    request.getfixturevalue("no_budget")
    assert files(tmp_path / "second") == on_the_heap
